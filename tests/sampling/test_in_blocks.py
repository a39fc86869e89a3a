"""A user's own rule on models that are read in blocks, against a plain loop and `unmask`."""

import json
import runpy
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from helpers import SAMPLER_EXAMPLE, read_lines
from published_models import FAMILIES, FOLDER, opened
from servers import serving, untrained

import jaxdiff
from jaxdiff import research
from jaxdiff.inference import generation
from jaxdiff.inference.requests import Request
from jaxdiff.main import main
from jaxdiff.samplers import Confidence

Margin = runpy.run_path(SAMPLER_EXAMPLE)["Margin"]
PROMPTS = [[5, 9, 200, 31, 7, 77, 120, 64, 18, 250, 3], [40, 41], [99, 12, 180, 33, 8, 21]]


@dataclass(frozen=True)
class FromTheLeft(research.CanvasSampler):
    """Its state is not the canvas, it has a traced option, and it reads twice in a step."""

    greedy: bool = True
    count: int = research.traced(1)

    def init(self, model):
        return {"canvas": model.given}

    def preview(self, model, state):
        return super().preview(model, state["canvas"])

    def finish(self, model, state):
        return super().finish(model, state["canvas"])

    def step(self, model, state, index, keys):
        canvas = state["canvas"]
        for _ in range(2):
            masked = canvas == model.mask
            first = masked & (masked.cumsum(axis=1) <= self.count)
            canvas = jnp.where(first, model.choose(self, keys, first, model.read(canvas)), canvas)
        return {"canvas": canvas}

    def done(self, model, state):
        return (state["canvas"] != model.mask).all(axis=1)


def in_batches(model, **options):
    config = model.loaded.configure(1, 2, options)
    requests = [Request(ids, config.sampler, 1, number) for number, ids in enumerate(PROMPTS)]
    return [answer.ids for answer in generation.answers(model.loaded, requests, config)]


def by_margin(model, prompt, new, size, steps):
    """The example's rule on raw logits, with no cache."""
    task, method = model.loaded.metadata.task, model.settings.method
    mask = task.vocabulary.mask
    shared = len(prompt) % size if method.block_size else 0
    whole_blocks = new + (-(shared + new) % size if method.block_size else 0)
    ids = np.array(prompt + [mask] * whole_blocks)
    for begin in range(len(prompt) - shared, len(ids), size):
        for step in range(steps):
            masks = begin + np.flatnonzero(ids[begin : begin + size] == mask)
            logits = np.roll(model.logits(ids), method.shifted, axis=0)[masks]
            logits[:, mask] = -np.inf
            second, first = np.sort(scipy.special.softmax(logits, axis=1))[:, -2:].T
            chosen = np.argsort(second - first)[: -(-len(masks) // (steps - step))]
            ids[masks[chosen]] = logits.argmax(axis=1)[chosen]
    text = ids[len(prompt) :][:new].tolist()
    return text[: next((i for i, token in enumerate(text) if token in task.ends), new)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_example_follows_its_rule_on_every_family(family):
    model = opened(family)
    size = model.settings.method.block_size or 6
    expected = [by_margin(model, prompt, 13, size, steps=2) for prompt in PROMPTS]
    blocks = {} if model.settings.method.block_size else {"block_size": size}
    assert in_batches(model, sampler=Margin(steps=2), max_new_tokens=13, **blocks) == expected
    assert max(map(len, expected)) > size


def test_it_takes_the_models_own_length_and_blocks():
    model = opened("llada")
    own = model.settings.sample
    expected = by_margin(model, PROMPTS[1], own["max_new_tokens"], own["block_size"], steps=4)
    assert model.generate_ids(PROMPTS[1], sampler=Margin(steps=4)) == expected
    assert len(model.generate_ids(PROMPTS[1], sampler=Margin(steps=4, max_length=7))) == 5


@pytest.mark.parametrize(
    ("family", "options"),
    [("dream", {"cache": "dual", "block_size": 4, "guidance": 1.0}), ("sdar", {"min_length": 20})],
)
def test_a_rule_with_its_own_state_gets_the_cache_and_guidance(family, options):
    model = opened(family)
    plain = {"order": "left_to_right", "schedule": "even", "steps": 4, "greedy": True}
    options = options | {"max_new_tokens": 10}
    expected = in_batches(model, **plain, **options)
    if family == "sdar":  # An approximate cache is refreshed by a step, and so here twice.
        assert in_batches(model, sampler=FromTheLeft(), **options) == expected
    assert in_batches(model, sampler=FromTheLeft(count=4), **options) == in_batches(
        model, **plain | {"steps": 1}, **options
    )


def test_our_own_block_model_takes_a_rule_and_a_built_in_canvas_sampler(tmp_path):
    cacheless = {"model__neighbour_embeddings": False, "model__encode_source_once": True}
    model = untrained(tmp_path, "mdm", method__block_size=2, **cacheless)
    sources = ["red green", "blue", "black red blue"]
    expected = model.generate(sources, sampler="unmask", steps=1, greedy=True)
    assert all(expected)
    assert model.generate(sources, sampler=Margin(steps=1)) == expected
    assert model.generate(sources, sampler=Confidence(steps=1, greedy=True)) == expected

    @dataclass(frozen=True)
    class Whole(Margin):
        def prepare(self, model):
            return super().prepare(model)

    with pytest.raises(jaxdiff.UserError, match="is read a block at a time"):
        model.generate(sources, sampler=Whole())


def test_the_command_line_and_the_server_run_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = opened("sdar")
    expected = model.generate("why", sampler=Margin(steps=2), max_new_tokens=9)
    assert expected.sampler == "margin"
    Path("in.jsonl").write_text(json.dumps({"source": "why"}))
    flags = [f"--config={SAMPLER_EXAMPLE}", f"--model={FOLDER / 'sdar'}", "--sampler=margin"]
    flags += ["--steps=2", "--max_new_tokens=9"]
    assert main(["--mode=generate", "--input=in.jsonl", "--output=out.jsonl", *flags]) == 0
    assert read_lines(Path("out.jsonl"))[0]["prediction"] == expected != ""

    served = []
    monkeypatch.setattr("jaxdiff.cli.serve.chat", lambda args, loaded: served.append(loaded))
    assert main(["--mode=chat", *flags]) == 0
    with serving(jaxdiff.Model(served[0]), max_prompt_tokens=64, max_output_tokens=16) as server:
        body = {"messages": [{"role": "user", "content": "why"}]}
        for named in ({}, {"sampler": "margin", "steps": 2, "max_tokens": 9}):
            _, reply = server.ask("/v1/chat/completions", body | named)
            assert reply["choices"][0]["message"]["content"] == expected
