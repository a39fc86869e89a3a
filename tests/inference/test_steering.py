"""Prefixes, lengths, several texts and streams, under every sampler. The weights are random."""

import dataclasses
import functools
import itertools
import pickle
import re
import runpy
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import stock_models
import torch
from helpers import (
    EXAMPLE,
    PAIRS,
    empty_prompt,
    keys_for,
    random_params,
    random_stub,
    tiny_settings,
    write_pairs,
)

import jaxdiff
from jaxdiff import UserError, samplers
from jaxdiff.config import resolution, sampler_for
from jaxdiff.inference import generation
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.requests import Request
from jaxdiff.inference.runner import Runner
from jaxdiff.methods import METHODS
from jaxdiff.networks.bart import Bart
from jaxdiff.sampling import driver
from jaxdiff.sampling.base import traced_options
from jaxdiff.training.loop import prepare
from jaxdiff.types import Task, Vocabulary

runpy.run_path(EXAMPLE)
SOURCES = [source for source, _ in PAIRS[::5]]
# A repeat, a last space, none, a word that the tokenizer lacks, and what marks a gap in a draft.
PREFIXES = ["RED RED", "BLUE ", "", "Zoë <s>", "___", "GREEN BLACK BLUE", "RED", " "]
PLAIN = {"method__objective": "cross_entropy"}
SHIFTED = {"method__shifted": True, "model__causal_decoder": True}
BLOCKS = {
    "method__block_size": 3,
    "model__neighbour_embeddings": False,
    "model__encode_source_once": True,
}
CASES = {
    "ctc": ("two_step", {}),
    "two_step ddim": ("two_step", PLAIN),
    "two_step confidence": ("two_step", PLAIN | SHIFTED | {"sample__sampler": "confidence"}),
    "two_step verified": (
        "two_step",
        PLAIN | SHIFTED | {"sample__sampler": "verified", "sample__steps": 200},
    ),
    "mdm paper": ("mdm", {}),
    "mdm candidates": ("mdm", {"sample__sampler": "confidence", "sample__candidates": 3}),
    "mdm blocks": ("mdm", BLOCKS),
    "mdm verified": ("mdm", SHIFTED | {"sample__sampler": "verified", "sample__steps": 1024}),
    "arm plain": ("arm", {}),
    "arm beams": ("arm", {"sample__beams": 2}),
    "ilm": ("ilm", {}),
    "dilm_s jumps": ("dilm_s", {"sample__sampler": "jumps"}),
    "dilm_m paper": ("dilm_m", {}),
    "mask_predict": ("mask_predict", {}),
}
BUILT_IN = list(CASES)[:-1]
ON_A_CANVAS = ["two_step ddim", "two_step verified", "mdm paper", "mdm blocks"]


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    pairs = write_pairs(folder / "pairs.jsonl")

    @functools.cache
    def build(case, end_bias=0.0):
        method, changes = CASES[case]
        settings = tiny_settings(method, pairs, data__max_target_len=12, **changes)
        metadata, _ = prepare(settings, folder)
        params = random_params(metadata.network_spec)
        params |= {name: np.ones_like(x) for name, x in params.items() if name.endswith(".scale")}
        if "scalar_out.bias" in params:  # Or an insertion model might add nothing.
            params["scalar_out.bias"][:] = 3
            params["scalar_out.kernel"][:] = 0
        [bias] = [x for name, x in params.items() if x.shape == (metadata.task.vocabulary.size,)]
        bias[metadata.task.vocabulary.eos] += end_bias
        bias[metadata.tokenizer.unknown] = -99  # It is spelt with two words.
        return jaxdiff.Model(LoadedModel.of(metadata, jax.device_put(params)))

    return build


def lengths_of(texts):
    return {len(text.split()) for text in texts}


@pytest.mark.parametrize("case", BUILT_IN)
def test_a_text_begins_with_its_prefix_and_keeps_its_lengths(case, model_for):
    endless, curt = (model_for(case, end_bias) for end_bias in (-99.0, 99.0))
    limits = {"max_length": 7} | ({} if case == "ctc" else {"min_length": 6})
    inserts = endless.settings.method.needs.infills
    if inserts:
        with pytest.raises(UserError, match=r"max_length does not apply.*infill takes"):
            endless.generate(SOURCES, **limits)
        limits = {}
    texts = endless.generate(SOURCES, prefix=PREFIXES, **limits)
    # An insertion model that never stops fills its room.
    assert max(lengths_of(texts)) == (10 if inserts else 5)
    if "min_length" in limits:
        assert lengths_of(curt.generate(SOURCES, prefix=PREFIXES, **limits)) == {4}
    # The text would begin with its prefix even if the sampler had not kept those tokens.
    for text, prefix in zip(texts, PREFIXES, strict=True):
        [given] = endless.tokenizer.encode([prefix.removesuffix(" ")])
        assert text.tokens[: len(given)] == given
    assert all(map(str.startswith, texts, PREFIXES))
    assert any(len(text) > len(prefix) > 0 for text, prefix in zip(texts, PREFIXES, strict=True))


@pytest.mark.parametrize("case", ["two_step verified", "arm plain"])
def test_the_start_of_a_text_as_its_prefix_gives_that_text_again(case, model_for):
    model = model_for(case, -99.0)
    limits = {"min_length": 6, "max_length": 7}
    texts = model.generate(SOURCES, **limits)
    starts = [" ".join(text.split()[: row % 4]) for row, text in enumerate(texts)]
    assert model.generate(SOURCES, prefix=starts, **limits) == texts


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_a_prefix_is_what_transformers_makes_of_a_decoders_prompt(kind, tmp_path):
    peer = stock_models.save(tmp_path, kind)
    model = jaxdiff.load(tmp_path)
    for source in stock_models.SOURCES[:4]:
        [ids], [prefix] = (
            model.loaded.encoder().sources([source]),
            model.tokenizer.encode(["w3 w4"]),
        )
        if kind == "bart":
            read = torch.tensor([[*model.loaded.metadata.task.opening, *prefix]])
            written = peer.generate(torch.tensor([ids]), decoder_input_ids=read, max_new_tokens=5)
        else:
            written = peer.generate(torch.tensor([ids + prefix]), max_new_tokens=5)[:, len(ids) :]
        expected = re.findall(r"w\d+", model.tokenizer.decode(written[0].tolist()))
        assert model.generate(source, prefix="w3 w4", max_new_tokens=5).split() == expected


@pytest.mark.parametrize("case", CASES)
def test_a_stream_ends_with_the_text_and_never_takes_back_what_is_settled(case, model_for):
    model = model_for(case, -1.0)
    steering = {} if case == "mask_predict" else {"prefix": "BLUE "}
    updates = list(model.stream("red green", seed=5, **steering))
    assert updates[-1] == updates[-1].settled == model.generate("red green", seed=5, **steering)
    assert len(set(updates)) > 1
    for earlier, later in itertools.pairwise(updates):
        assert earlier.startswith(earlier.settled) and later.settled.startswith(earlier.settled)
    if case in ("two_step verified", "mdm blocks", "mdm verified", "arm plain"):
        assert len({update.settled for update in updates}) > 2


@pytest.mark.parametrize("case", ON_A_CANVAS)
def test_a_canvas_fills_gaps_of_given_lengths(case, model_for):
    model = model_for(case, 99.0)
    for tokens, before, after in (([2, 3], 2, 3), (3, 2, 1), ([0, 1], 0, 1)):
        words = model.infill("___ Zoë ___ RED", "red", tokens=tokens).split()
        assert (words.index("Zoë"), len(words), words[-1]) == (before, before + after + 2, "RED")


def test_what_a_method_cannot_do_is_refused_with_what_it_can(model_for):
    for case, call, message in [
        ("ctc", lambda m: m.generate("red", min_length=5), "max_length but not min_length"),
        ("ctc", lambda m: m.infill("___", "red", tokens=2), "It takes a prefix"),
        ("mdm paper", lambda m: m.infill("___", "red"), "fills gaps whose lengths tokens gives"),
        ("mdm paper", lambda m: m.infill("___", "red", tokens=[1, 1]), "has 1 gaps"),
        ("mdm paper", lambda m: m.infill("___", "red", tokens=10**12), "room for 10"),
        ("mdm paper", lambda m: m.generate("red", min_length=13), "at most data.max_target_len"),
        ("ilm", lambda m: m.infill("RED ___", "red", tokens=[1]), "as one number"),
        ("arm plain", lambda m: m.generate("red", prefix="RED RED", max_length=4), "room for 2"),
        ("arm plain", lambda m: m.generate(SOURCES, prefix=["RED"]), "one for each"),
        ("arm plain", lambda m: m.generate("red", prefix=[3]), "Prefix 1: a string is needed"),
        ("arm plain", lambda m: m.generate("", num_return_sequences=2, greedy=True), "draws its"),
        ("arm plain", lambda m: m.generate("", num_return_sequences=0), "at least 1"),
        ("arm plain", lambda m: m.stream(SOURCES), "one source"),
        ("mask_predict", lambda m: m.generate("red", prefix="RED"), "takes no prefix"),
    ]:
        with pytest.raises(UserError, match=message):
            call(model_for(case))


def test_a_temperature_and_greedy_turn_each_other_off(model_for):
    def chosen(settings, **given):
        return sampler_for(settings, given).sampler

    for case in ("ctc", "two_step verified", "arm beams"):
        drawing = chosen(model_for(case).settings, temperature=0.7)
        assert not drawing.greedy and not hasattr(drawing, "beams")
    cold = model_for("two_step confidence").settings
    warm = resolution.changed(cold, {"sample.temperature": 2})
    assert chosen(warm, greedy=True) == chosen(cold, top_k=0) == chosen(cold)
    assert not chosen(warm, sampler="ddim").greedy


def test_a_samplers_name_and_its_object_write_the_same(model_for):
    for case, name, sampler in [
        ("arm plain", "beam", samplers.BeamSearch(max_length=7)),
        ("mdm verified", "verified", samplers.Verified(max_length=7)),
    ]:
        model = model_for(case, -99.0)
        texts = model.generate(SOURCES, sampler=name, max_length=7)
        assert model.generate(SOURCES, sampler=sampler) == texts


@pytest.mark.parametrize("case", BUILT_IN)
def test_a_row_that_takes_anothers_place_keeps_its_own_seed_temperature_and_limit(case, model_for):
    loaded = model_for(case, -1.0).loaded
    rng = np.random.default_rng(0)

    def request(number):
        options = {} if case == "arm beams" else {"temperature": rng.uniform(0.5, 2)}
        if loaded.settings.method.needs.infills:
            options["steps"] = rng.integers(1, 12)
        else:
            options["max_length"] = rng.integers(3, 12)
        [source] = loaded.encoder().sources([rng.choice(SOURCES)])
        return Request(source, loaded.configure(options=options).sampler, rng.integers(99), number)

    def outcome(answer):
        return tuple(answer.ids), answer.passes, answer.finish_reason

    requests = list(map(request, range(11)))
    config = loaded.configure(batch_size=3)
    together = list(map(outcome, generation.answers(loaded, requests, config)))
    # Among its own copies a request starts with its batch, and sees no other options.
    for each, expected in zip(requests, together, strict=True):
        [alone] = generation.answers(loaded, [each] * 3, config)
        assert outcome(alone) == expected
    assert len(set(together)) > 5


def test_a_finished_rows_place_goes_to_the_next_request(model_for):
    loaded = model_for("arm plain", -99.0).loaded
    limits = [10, *[2] * 5]
    requests = [
        Request([9, 1, 10], loaded.configure(options={"max_new_tokens": limit}).sampler, 0, number)
        for number, limit in enumerate(limits)
    ]
    offline = generation._offline(loaded, loaded.configure(), 2)
    # Whole batches would keep all but one of the short texts waiting for the long one.
    assert [answer.request.number for answer in offline.run(requests)][:4] == [1, 2, 3, 4]


def test_no_row_is_idle_while_requests_wait_and_one_group_at_most_waits(model_for, monkeypatch):
    loaded = model_for("arm plain", -99.0).loaded
    limits = [2, 3, 3, 3, 2, 2, 5, 3, 2, 2, 4, 4, 2, 3]
    requests = [
        Request([9, 1, 10], loaded.configure(options={"max_new_tokens": limit}).sampler, 0, number)
        for number, limit in enumerate(limits)
    ]
    answers, advance = [], Runner._advance

    def checked(runner, batch, *limits):
        assert len(runner._encoded) <= 1
        assert len(batch.texts) == min(2, len(requests) - len(answers))
        return advance(runner, batch, *limits)

    monkeypatch.setattr(Runner, "_advance", checked)
    answers.extend(generation._offline(loaded, loaded.configure(), 2).run(requests))
    assert sorted(answer.request.number for answer in answers) == list(range(len(limits)))


@pytest.mark.parametrize(
    ("case", "end_bias", "options", "reason", "passes"),
    [
        ("arm plain", 99.0, {}, "end", 1),
        ("arm plain", -99.0, {"max_new_tokens": 4}, "length", 3),
        ("two_step ddim", 99.0, {"steps": 3}, "end", 3),
        ("two_step ddim", -99.0, {"steps": 3}, "length", 3),
        ("two_step confidence", -99.0, {"sampler": "jacobi", "steps": 2}, "steps", 2),
        ("ilm", 0.0, {"steps": 2}, "steps", 2),
    ],
)
def test_a_result_has_its_tokens_its_passes_and_why_it_ended(
    case, end_bias, options, reason, passes, model_for
):
    model = model_for(case, end_bias)
    text = model.generate("red green", **options)
    assert (text.finish_reason, text.passes) == (reason, passes)
    assert model.tokenizer.decode(text.tokens) == text
    assert vars(pickle.loads(pickle.dumps(text))) == vars(text)


def test_several_texts_differ_repeat_by_seed_and_share_one_encoding(model_for, monkeypatch):
    rows, encode = [], Bart.encode
    monkeypatch.setattr(
        Bart, "encode", lambda net, x, *_: rows.append(len(x.ids)) or encode(net, x)
    )
    model = model_for("two_step verified", -99.0)
    texts = model.generate(SOURCES, num_return_sequences=4, batch_size=32)
    assert rows == [len(SOURCES)]
    assert len(texts) == len(SOURCES) and all(len(own) == 4 and len(set(own)) >= 3 for own in texts)
    assert model.generate(SOURCES, num_return_sequences=4, batch_size=32) == texts
    assert model.generate(SOURCES, num_return_sequences=4, batch_size=32, seed=1) != texts
    assert model.generate(SOURCES, temperature=1.0) == [first for first, *_ in texts]


def test_a_lazy_call_answers_before_it_reads_on(model_for):
    model = model_for("arm plain")
    sources = iter(SOURCES)
    texts = model.generate(sources, lazy=True, batch_size=1)
    first = next(texts)
    assert list(sources) == SOURCES[1:]
    assert [first] == model.generate(iter(SOURCES[:1]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("two_step", {"steps": 5, "temperature": 2.0, "top_p": 0.9, "greedy": False}),
        ("mdm", {"sampler": "confidence", "threshold": 0.4, "lookahead": 2, "patience": 2}),
        ("arm", {"steps": 9, "max_new_tokens": 7, "min_length": 5, "repetition_penalty": 2.0}),
        ("dilm_s", {"steps": 9, "rate_multiplier": 0.5}),
        ("dilm_m", {"steps": 4, "sampler": "confidence", "min_count": 0.5, "repeat_penalty": 2.0}),
    ],
)
def test_numbers_as_arguments_give_the_text_that_constants_give(name, options):
    method = METHODS[name]()
    task = Task(Vocabulary(9, 0, 1, 2, mask=3), 12, 12, 6.0)
    whole = method.options(**options)
    columns = {name: np.full((16, 1), x) for name, x in traced_options(whole).items()}

    def run(options):
        sampler = method.sampler(task, random_stub(9), empty_prompt(16, 12), options)
        return driver.run(sampler, keys_for(16))

    both = jax.jit(lambda values: (run(whole), run(dataclasses.replace(whole, **values))))(columns)
    jax.tree.map(np.testing.assert_array_equal, *both)


def test_after_warming_up_nothing_compiles_and_threads_get_what_they_get_in_turn(
    model_for, compilations
):
    jax.clear_caches()
    model = model_for("two_step verified", 0.5)
    model.warm_up()
    assert compilations.count("jit(advance)") == 4 * 2  # samplers and widths
    compilations.clear()
    rng = np.random.default_rng(0)

    def arguments():
        choices = {
            "temperature": rng.uniform(0.5, 2),
            "threshold": rng.uniform(),
            "steps": rng.integers(1, 40),
            "max_length": rng.integers(6, 14),
            "prefix": rng.choice(PREFIXES),
            "seed": rng.integers(2**32),
        }
        sources = [" ".join(["red"] * rng.integers(40)) for _ in range(rng.integers(1, 4))]
        return {"texts": sources} | {name: x for name, x in choices.items() if rng.uniform() < 0.4}

    calls = [arguments() for _ in range(50)]
    in_turn = [model.generate(**call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: model.generate(**call), calls)) == in_turn
    assert compilations == []
    assert len({tuple(texts) for texts in in_turn}) > 25
