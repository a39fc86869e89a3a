"""What every method must do, the docs' example of a new one included."""

import dataclasses
import functools
import runpy
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    EXAMPLE,
    METHOD_NAMES,
    PAIRS,
    SAMPLER_EXAMPLE,
    batch_of,
    empty_prompt,
    keys_for,
    random_stub,
    read_lines,
    rows_of,
    sample,
    tiny_settings,
    tokens_of,
    write_pairs,
)

import jaxdiff
from jaxdiff.diffusion import noising, schedules
from jaxdiff.distributed import sharding
from jaxdiff.methods import METHODS
from jaxdiff.samplers import Confidence, Unmask
from jaxdiff.sampling import driver
from jaxdiff.sampling.options import default_options
from jaxdiff.training.loop import train
from jaxdiff.training.microbatches import LengthBucketer, Rows
from jaxdiff.training.step import summed_loss
from jaxdiff.types import Batch, Task, Vocabulary
from jaxdiff.utils import token_rows

runpy.run_path(EXAMPLE)
Margin = runpy.run_path(SAMPLER_EXAMPLE)["Margin"]

SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
CHANGED_OPTIONS = {
    "steps": {"steps": 2},
    "temperature": {"temperature": 0.3},
    "top_k": {"top_k": 2},
    "top_p": {"top_p": 0.4},
    "min_p": {"min_p": 0.6},
    "greedy": {"greedy": True},
    "greedy_gap": {"greedy_gap": True},
    "rate_multiplier": {"rate_multiplier": 0.02},
    "merge_repeats": {"merge_repeats": True},
    "min_count": {"min_count": 0.5},
    "repeat_penalty": {"repeat_penalty": 4.0},
    "neighbour_penalty": {"neighbour_penalty": 4.0},
    "grid_power": {"grid_power": 3.0},
    "beams": {"beams": 3},
    "length_penalty": {"length_penalty": 4.0},
    "sampler": {"sampler": "confidence"},
    "threshold": {"threshold": 0.3},
    "patience": {"patience": 1},
    "lookahead": {"lookahead": 4},
    "tolerance": {"tolerance": 1.0},
    "candidates": {"candidates": 3},
    "min_length": {"min_length": 12},
    "max_length": {"max_length": 5},
    "max_new_tokens": {"max_new_tokens": 3},
    "repetition_penalty": {"repetition_penalty": 9.0},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
}
# They are to keep the text, or need a real network. Each has tests of its own.
OF_SPEED = ("window", "drafts", "quantize", "early_stopping", "exact_stopping")
OF_UNMASK = Unmask.defaults().keys() - Confidence.defaults().keys()
ONE_TEXT = ("arm", "sampler"), ("ilm", "sampler")
# What an option needs before it applies.
PRECONDITIONS = {"length_penalty": {"beams": 3, "length_penalty": 0.0}}
PRECONDITIONS |= {"temperature": {"greedy": False}}
PRECONDITIONS |= {
    option: {"sampler": "confidence"}
    for option in ("threshold", "lookahead", "repeat_penalty", "neighbour_penalty")
}


@pytest.fixture(scope="module", params=[*METHOD_NAMES, "mask_predict"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp(name)
    steps = 600 if METHODS[name]().needs.infills else 300
    changes = {
        "train__steps": steps,
        "train__checkpoint_every": steps - 7,
        "train__log_every": 10,
        "eval__batch_size": 40,
    }
    if name in ("dilm_s", "dilm_m", "mdm", "edit"):
        changes |= {"method__weight_offset": 0.1, "sample__steps": 64}
    config = tiny_settings(name, write_pairs(folder / "pairs.jsonl"), **changes)
    train(config, folder)
    return config, folder


@pytest.fixture(scope="module")
def model(run):
    return jaxdiff.load(run[1])


def stub_setup(name, room=12):
    method = METHODS[name](**({"objective": "cross_entropy"} if name == "two_step" else {}))
    return method, Task(Vocabulary(9, 0, 1, 2, mask=3), room, room, room / 2)


def test_it_learns_to_reverse_words(model):
    assert np.mean(np.array(model.generate(SOURCES)) == np.array(TARGETS)) >= 0.8


def test_resuming_gives_the_same_weights_log_and_text(run, model, tmp_path):
    """The last seven steps cross the ends of epochs. The copy also shows that a workdir can be
    moved.
    """
    config, folder = run[0], shutil.copytree(run[1], tmp_path / "copy")
    shutil.rmtree(folder / "checkpoints" / str(model.step))
    assert jaxdiff.load(folder).step == model.step - 7
    train(config, folder)
    resumed = jaxdiff.load(folder)
    jax.tree.map(np.testing.assert_array_equal, resumed.params, model.params)
    assert read_lines(folder / "metrics.jsonl") == read_lines(run[1] / "metrics.jsonl")
    assert resumed.generate(SOURCES) == model.generate(SOURCES)


def test_any_number_of_inputs_gives_the_same_texts_in_order_at_any_batch_size(model):
    # The model never saw such sources, so its samples are uncertain; the long one widens its batch.
    sources = ["red red", "", "black blue black blue", "<pad> {x} <b>"]
    together = model.generate([*sources, " ".join(["blue green"] * 12), *SOURCES[:35]])[:4]
    assert model.generate(sources, batch_size=3) == together
    assert model.generate([]) == []


def test_an_export_gives_the_same_text(model, tmp_path):
    model.export(tmp_path)
    exported = jaxdiff.load(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, exported.params, model.params)
    assert exported.generate(["red red", *SOURCES[1:]], seed=3) == model.generate(
        ["red red", *SOURCES[1:]], seed=3
    )


def test_training_starts_from_an_export(name, run, model, tmp_path):
    model.export(tmp_path / "export")
    other = write_pairs(tmp_path / "other.jsonl", PAIRS[::-2])
    train(
        tiny_settings(name, other, train__steps=0, model__pretrained=tmp_path / "export"),
        tmp_path / "run",
    )
    started = jaxdiff.load(tmp_path / "run")
    jax.tree.map(np.testing.assert_array_equal, started.params, model.params)
    assert started.tokenizer.encode(TARGETS) == model.tokenizer.encode(TARGETS)


def test_padding_changes_neither_the_hidden_states_nor_the_loss(model):
    method, task, runtime = (
        model.loaded.model_spec.method,
        model.loaded.model_spec.task,
        model.loaded.model_spec.runtime,
    )
    model_spec = dataclasses.replace(
        model.loaded.model_spec,
        runtime=dataclasses.replace(runtime, dropout=0.2, attention_dropout=0.2),
    )

    @jax.jit
    def first_row(batch):
        net, rows = model_spec.network(model.params), len(batch.source.ids)
        hidden = net.decode(
            net.encode(batch.source),
            batch.target,
            jnp.full(rows, 0.5) if method.needs.timed else None,
        )
        return hidden[0, :3], method.loss(task, net, batch, keys_for(rows, seed=1), 0.5).total[0]

    sources, targets = [[9, 1, 2, 10], [9, *[3] * 18, 10]], [[5, 6, 7], [8] * 6]
    alone = Batch(
        tokens_of(sources[:1], 4),
        tokens_of(targets[:1], task.room if method.needs.full_canvas else 3),
    )
    beside = Batch(tokens_of(sources, 24, pad=4), tokens_of(targets, task.room, pad=6))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        first_row(alone),
        first_row(beside),
    )


def test_loss_and_gradient_are_finite_at_the_edges_in_bfloat16(model, monkeypatch):
    """Rows at the least and the most noise, with empty and full targets."""
    model_spec = dataclasses.replace(
        model.loaded.model_spec,
        runtime=dataclasses.replace(model.loaded.model_spec.runtime, dtype="bfloat16"),
    )
    quiet = jnp.array([True, True, False, False])
    times = jnp.where(quiet, schedules.SMALLEST_TIME, 1.0)
    monkeypatch.setattr(schedules, "training_time", lambda keys, *shape: times.reshape(4, *shape))
    monkeypatch.setattr(
        noising, "survivors", lambda keys, probability, width: jnp.tile(quiet[:, None], (1, width))
    )
    batch = Batch(tokens_of([[9, 1, 10]] * 4, 4), batch_of([[], [5] * 6] * 2, 6).target)

    def total(params):
        return model_spec.method.loss(
            model_spec.task, model_spec.network(params), batch, keys_for(4), 1.0
        ).total.sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(model.params)
    assert all(np.isfinite(leaf).all() for leaf in [value, *gradient.values()])
    assert any(np.any(leaf) for leaf in gradient.values())


def test_microbatches_and_buckets_do_not_change_the_loss(name):
    """Without a source, rows are grouped by how much of the target the network reads."""
    (method, task), rng, mesh = (
        stub_setup(name, room=30),
        np.random.default_rng(0),
        sharding.make_mesh(),
    )
    batch = batch_of(
        [rng.integers(4, 9, size=length).tolist() for length in rng.permutation(31)[:14]], 30
    )
    widths = () if method.needs.full_canvas else (8, 16)

    def loss(progress, task, rows):
        return summed_loss(method, random_stub(9), task, rows, progress)

    @jax.jit
    def total():
        # 14 rows make five microbatches of 3, with a filler row.
        bucketers = (
            LengthBucketer(method, task, mesh, 14),
            LengthBucketer(method, task, mesh, 3, widths),
        )
        return [
            bucketer.total(loss, 0.5, Rows(batch, keys_for(14), jnp.ones(14, bool)))
            for bucketer in bucketers
        ]

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), *total())


def test_recording_the_drafts_leaves_the_output_as_it_is(name):
    (method, task), net = stub_setup(name), random_stub(9)

    @jax.jit
    def both():
        sampler = method.sampler(task, net, empty_prompt(16, task.room), method.options(steps=7))
        return driver.run(sampler, keys_for(16)), *driver.run_recorded(sampler, keys_for(16))

    plain, recorded, drafts = both()
    jax.tree.map(np.testing.assert_array_equal, plain, recorded)
    texts = token_rows.is_text(drafts.ids, task.vocabulary) & (
        np.arange(drafts.ids.shape[2]) < drafts.length[..., None]
    )
    assert 0 == texts[0].sum() < texts[2].sum() < texts[6].sum()


@pytest.mark.parametrize("steps", [1, 40])
def test_no_control_token_is_left_in_the_output(name, steps):
    output = sample(*stub_setup(name), random_stub(9), rows=16, steps=steps)
    assert output.tokens.length.any()
    assert (output.tokens.ids[token_rows.in_use(output.tokens)] > 3).all()


def test_every_option_changes_the_output(name):
    @functools.cache
    def text(**options):
        return rows_of(
            sample(
                *stub_setup(name), random_stub(9, seed=1), rows=16, **{"steps": 12} | options
            ).tokens
        )

    for option in default_options(METHODS[name]()):
        # `tolerance` needs a network that reads branches, which test_jacobi.py has.
        if (
            option in (*OF_SPEED, *OF_UNMASK - {"max_new_tokens"}, "tolerance")
            or (name, option) in ONE_TEXT
        ):
            continue
        base = PRECONDITIONS.get(option, {})
        change = (
            {"sampler": "jumps"}
            if (name, option) == ("dilm_s", "sampler")
            else CHANGED_OPTIONS[option]
        )
        if (name, option) == ("two_step", "greedy"):
            base, change = {"sampler": "confidence"}, {"greedy": False}
        if (name, option) in (("dilm_m", "greedy_gap"), ("dilm_s", "min_count")):
            base = {"sampler": "confidence"}
        # This network's guess never settles; test_confidence.py has one that does.
        # The cut-offs are applied with the temperature, so one method stands for all.
        if option != "patience" and (name == "arm" or option not in ("top_k", "top_p", "min_p")):
            assert text(**base | change) != text(**base), option


def test_a_result_names_its_algorithm_which_that_name_chooses_again(name, model):
    papers = {"mdm": "random_order", "ilm": "until_stop", "dilm_s": "one_insertion"}
    papers |= {"two_step": "ddim", "dilm_m": "every_gap", "edit": "every_edit"}
    if name not in papers:
        assert model.generate(SOURCES)[0].sampler == {"arm": "plain", "mask_predict": "own"}[name]
        return
    by_word = model.loaded.configure(options={"sampler": "paper"}).sampler
    assert by_word.algorithm == papers[name]
    assert model.loaded.configure(options={"sampler": papers[name]}).sampler == by_word


def test_an_option_that_does_not_apply_is_refused(model):
    for option in CHANGED_OPTIONS.keys() - set(model.settings.sample):
        with pytest.raises(jaxdiff.UserError, match=f"{option} does not apply"):
            model.generate([], **CHANGED_OPTIONS[option])


def test_infilling_keeps_the_draft_or_is_refused(model):
    drafts, sources = (
        ["BLUE ___", "___ GREEN ___", ["BLUE", "RED"], "RED RED ___"],
        ["red green blue"] * 4,
    )
    needs = model.loaded.model_spec.method.needs
    if needs.infills and not needs.edits:  # With pairs, `edit` starts from the source.
        texts = model.infill(drafts * 10, sources * 10)
        assert all(text.startswith("RED RED") for text in texts[3::4])
        assert all(texts[row::4].count("BLUE GREEN RED") >= 5 for row in range(3))
    else:
        with pytest.raises(jaxdiff.UserError, match="needs an insertion model"):
            model.infill(drafts, sources)


def test_a_sampler_of_ones_own_runs_on_any_canvas_and_is_refused_elsewhere(name, model):
    if name not in ("two_step", "mdm"):
        with pytest.raises(jaxdiff.UserError, match="needs a two_step or an mdm model"):
            model.generate(SOURCES, sampler=Margin())
        return
    texts = model.generate(SOURCES, sampler=Margin(steps=4))
    assert np.mean(np.array(texts) == np.array(TARGETS)) >= 0.8
    assert {text.passes for text in texts} == {4}
    assert model.generate(SOURCES, sampler="margin", steps=4, batch_size=3) == texts
    assert model.evaluate(PAIRS, sampler=Margin(steps=4))["passes"] == 4
    *_, last = updates = list(model.stream(SOURCES[-1], sampler=Margin(steps=4)))
    replay = model.replay(SOURCES[-1], sampler=Margin(steps=4))
    assert (len(updates), last, replay.text) == (4, texts[-1], texts[-1])
    masks = [sum(piece.kind == "mask" for piece in frame.pieces) for frame in replay.frames]
    assert masks == sorted(set(masks), reverse=True) and len(masks) == 5
