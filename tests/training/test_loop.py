"""The trainer: resuming, devices and checkpoints."""

import json
import logging
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import (
    PAIRS,
    assert_same_run,
    new_params,
    read_lines,
    tiny_settings,
    tokens_of,
    write_pairs,
)

import jaxdiff
from jaxdiff import networks
from jaxdiff.distributed import sharding
from jaxdiff.networks import param_shapes
from jaxdiff.storage import workdir
from jaxdiff.storage.checkpoint import best_step, restore, saved_steps
from jaxdiff.training import validation
from jaxdiff.training.loop import prepare, train
from jaxdiff.training.optimizer import learning_rate, rate_at
from jaxdiff.training.step import TrainStep

SETTINGS = {"model__dropout": 0.1, "train__checkpoint_every": 5, "train__log_every": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(tiny_settings("two_step", data, **SETTINGS), folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_p_k_grows_to_one_and_the_rate_warms_up_then_falls(data, finished):
    lines = read_lines(finished / "metrics.jsonl")
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10]
    np.testing.assert_allclose(
        [line["p_k"] for line in lines], [0.15, 0.35, 0.55, 0.75, 0.95], rtol=1e-5
    )
    rate = learning_rate(tiny_settings("two_step", data, train__steps=100).train)
    assert rate_at(tiny_settings("arm", data, train__steps=10_000).train, 5500) == pytest.approx(
        0.005
    )
    np.testing.assert_allclose(
        [rate(step) for step in (0, 10, 55, 100)], [0.01 / 11, 0.01, 0.005, 0], atol=1e-8
    )


def test_a_half_written_checkpoint_is_passed_over(data, finished, copy):
    (copy / "checkpoints/10").rename(copy / "checkpoints/10.orbax-checkpoint-tmp")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12, "lo')
    assert jaxdiff.load(copy).step == 5
    train(tiny_settings("two_step", data, **SETTINGS), copy)
    assert_same_run(copy, finished)


@pytest.mark.parametrize("item", ["params", "optimizer", "notes"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(
    data, finished, copy, item, warnings
):
    for path in (copy / "checkpoints/10" / item).rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-9])
    train(tiny_settings("two_step", data, **SETTINGS), copy)
    assert "The checkpoint of step 10 is damaged" in warnings[0]
    assert jaxdiff.load(copy).step == 10
    assert_same_run(copy, finished)


def test_changed_settings_or_data_are_refused_and_nothing_is_lost(data, finished, copy, tmp_path):
    with pytest.raises(jaxdiff.UserError, match=r"model\.width \(32 -> 16\), seed \(0 -> 1\)"):
        train(tiny_settings("two_step", data, seed=1, model__width=16, **SETTINGS), copy)
    with pytest.raises(jaxdiff.UserError, match=r"data\.train has other rows"):
        train(
            tiny_settings("two_step", write_pairs(tmp_path / "other.jsonl", PAIRS[1:]), **SETTINGS),
            copy,
        )
    with pytest.raises(jaxdiff.UserError, match=r"at step 10, past train\.steps=8"):
        train(tiny_settings("two_step", data, train__steps=8, **SETTINGS), copy)
    assert (copy / "config.json").read_text() == (finished / "config.json").read_text()
    assert_same_run(copy, finished)


def test_a_finished_run_can_be_extended_from_moved_data(copy, tmp_path):
    train(
        tiny_settings(
            "two_step", write_pairs(tmp_path / "moved.jsonl"), train__steps=12, **SETTINGS
        ),
        copy,
    )
    assert saved_steps(copy) == [10, 12]
    assert [line["step"] for line in read_lines(copy / "metrics.jsonl")] == [2, 4, 6, 8, 10, 12]


def test_zero_steps_save_the_initial_weights_and_frozen_embeddings_keep_them(data, tmp_path):
    for steps in (0, 2):
        train(
            tiny_settings("two_step", data, train__steps=steps, train__freeze_embeddings=True),
            tmp_path / str(steps),
        )
    start, trained = (jaxdiff.load(tmp_path / steps) for steps in "02")
    initial = new_params(start.settings, start.loaded.model_spec.network_spec)
    jax.tree.map(np.testing.assert_array_equal, start.params, initial)
    unchanged = {name for name in initial if np.array_equal(initial[name], trained.params[name])}
    positions = {f"{side}.embed_positions.embedding" for side in ("encoder", "decoder")}
    assert {name for name in unchanged if "k_proj.bias" not in name} == {
        "shared.embedding",
        "final_logits_bias",
    } | positions


def test_zero_steps_make_no_optimiser_and_the_run_can_go_on_from_there(data, finished, tmp_path):
    train(tiny_settings("two_step", data, train__steps=0, **SETTINGS), tmp_path)
    assert not (tmp_path / "checkpoints/0/optimizer").exists()
    train(tiny_settings("two_step", data, **SETTINGS), tmp_path)
    assert_same_run(tmp_path, finished)


@pytest.mark.parametrize(
    ("steps", "batch", "asked", "rows"),
    [(4, 2, -1, 1), (100, 8, -1, 25), (10**5, 512, -1, 256), (4, 2, 9, 9)],
)
def test_validation_takes_a_small_share_of_the_rows_trained_on_unless_told(
    data, steps, batch, asked, rows
):
    changes = {
        "train__steps": steps,
        "train__batch_size": batch,
        "train__validation_examples": asked,
    }
    assert validation.row_count(tiny_settings("arm", data, **changes).train) == rows


def test_validation_shows_progress_and_does_not_depend_on_its_batches(
    data, tmp_path, capsys, caplog
):
    caplog.set_level(logging.INFO, "jaxdiff")
    for size in (16, 3):
        changes = {"train__microbatch_size": size, "train__validation_examples": 7}
        train(
            tiny_settings("arm", data, train__steps=1, train__learning_rate=1e-9, **changes),
            tmp_path / str(size),
        )
    whole, in_parts = (read_lines(tmp_path / f"{size}/validation.jsonl")[0] for size in (16, 3))
    assert in_parts == pytest.approx(whole, rel=1e-5)
    assert "Validating" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_is_never_saved(data, tmp_path):
    with pytest.raises(jaxdiff.UserError, match="not finite at step 2"):
        train(
            tiny_settings("arm", data, train__learning_rate=1e18, train__checkpoint_every=1),
            tmp_path,
        )
    assert saved_steps(tmp_path) == [1]


def test_uneven_microbatches_buckets_and_rematerialisation_do_not_change_the_loss(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxdiff.training.step._MICROBATCHES_TO_REPAY_A_WIDTH", 1)
    pairs = [
        (" ".join([source] * (1 + row % 9)), target) for row, (source, target) in enumerate(PAIRS)
    ]
    data, logs = write_pairs(tmp_path / "pairs.jsonl", pairs), []
    for size in (14, 4):  # 14 rows make four microbatches of 4, with two filler rows
        changes = {
            "train__batch_size": 14,
            "train__microbatch_size": size,
            "train__rematerialize": size == 4,
        }
        config = tiny_settings(
            "arm", data, train__steps=3, train__length_buckets=2, model__dropout=0.1, **changes
        )
        train(config, tmp_path / str(size))
        logs.append(
            [
                [line["loss"], line["gradient_norm"]]
                for line in read_lines(tmp_path / f"{size}/metrics.jsonl")
            ]
        )
    np.testing.assert_allclose(*logs, rtol=1e-3)


@pytest.mark.parametrize("name", ["two_step", "arm"])
def test_rematerialisation_keeps_less_for_the_backward_pass(name, data, tmp_path):
    def kept(on):
        config = tiny_settings(name, data, train__rematerialize=on, model__layers=2)
        metadata = prepare(config, tmp_path)[0]
        plan, tokens = (
            TrainStep.of(
                config, metadata.task, metadata.network_spec, sharding.make_mesh()
            ).model_spec,
            tokens_of([[3] * 32] * 64, 32),
        )

        def forward(params):
            return plan.network(params).decode(plan.network(params).encode(tokens), tokens)

        saved = jax.eval_shape(
            lambda params: jax.vjp(forward, params)[1], param_shapes(metadata.network_spec)
        )
        return sum(leaf.size for leaf in jax.tree.leaves(saved))

    assert kept(True) < kept(False) / 4


def test_the_best_checkpoint_is_kept_and_the_averaged_weights_are_used(data, tmp_path):
    # Training on reversed words makes the same words in their order ever less likely.
    held_out = write_pairs(tmp_path / "other.jsonl", [(source, source) for source, _ in PAIRS])
    changes = {
        "train__checkpoint_every": 1,
        "train__validation_examples": 7,
        "train__ema_decay": 0.2,
    }
    config, folder = (
        tiny_settings("arm", data, train__steps=12, data__eval=held_out, **changes),
        tmp_path / "run",
    )
    train(config, folder)
    losses = {line["step"]: line["loss"] for line in read_lines(folder / "validation.jsonl")}
    best = min(losses, key=losses.get)
    assert (list(losses), saved_steps(folder), best < 11) == (
        list(range(1, 13)),
        [best, 11, 12],
        True,
    )
    assert jaxdiff.load(folder, "best").step == best
    with pytest.raises(jaxdiff.UserError, match=f"one of: best, {best}, 11, 12"):
        jaxdiff.load(folder, 13)

    before, after = jaxdiff.load(folder, 11).params, jaxdiff.load(folder).params
    newest = restore(folder, lambda _: {"params": after})[1]["params"]
    for name in after:
        np.testing.assert_allclose(after[name], 0.2 * before[name] + 0.8 * newest[name], atol=1e-6)
    assert not np.allclose(after["logits_bias"], newest["logits_bias"], atol=1e-6)

    shutil.rmtree(folder / "checkpoints/12")
    train(config, folder)
    assert {
        line["step"]: line["loss"] for line in read_lines(folder / "validation.jsonl")
    } == losses
    assert saved_steps(folder) == [best, 11, 12]


def test_losses_on_other_rows_or_not_finite_are_never_the_best():
    lines = [
        {"step": step, "loss": loss, "rows_hash": step > 1}
        for step, loss in enumerate([1, 2, np.nan, 4, 3, 5])
    ]
    assert [best_step(lines, steps) for steps in (range(6), [0, 2, 3, 5], [0, 2])] == [4, 3, None]


def test_a_full_disk_is_named_and_the_last_checkpoint_stays(data, finished, copy, monkeypatch):
    async def fail(*_, **__):  # as TensorStore words it
        raise ValueError(
            "RESOURCE_EXHAUSTED: Error writing local file "
            "[OS error 28: ENOSPC No space left on device]"
        )

    with (
        monkeypatch.context() as patch,
        pytest.raises(jaxdiff.UserError, match=r"disk is full.*free some space"),
    ):
        patch.setattr(ocp.type_handlers.ArrayHandler, "serialize", fail)
        train(tiny_settings("two_step", data, train__steps=12, **SETTINGS), copy)
    jax.tree.map(
        np.testing.assert_array_equal, jaxdiff.load(copy).params, jaxdiff.load(finished).params
    )


def test_two_runs_cannot_write_one_workdir(tmp_path):
    with (
        workdir.exclusive(tmp_path),
        pytest.raises(jaxdiff.UserError, match="Another run"),
        workdir.exclusive(tmp_path),
    ):
        pass


def test_a_newer_format_is_refused(copy):
    metadata = json.loads((copy / "model.json").read_text())
    (copy / "model.json").write_text(json.dumps(metadata | {"format_version": 99}))
    with pytest.raises(jaxdiff.UserError, match="format version 99"):
        jaxdiff.load(copy)


def test_the_format_keeps_its_names(finished):
    """These are on users' disks: a change here needs a new format version and a migration."""
    metadata = json.loads((finished / "model.json").read_text())
    assert metadata.keys() == {
        "format_version",
        "network",
        "targets",
        "data_digest",
        "text_rules",
        "edit_table",
        "strips_source",
        "conventions",
        "cuts",
        "stock",
    }
    sizes = {
        "width": 32,
        "heads": 2,
        "hidden_width": 128,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "positions": 32,
    }
    first = {"kind": "bart", "vocabulary": 14, "causal": True, "scale_embedding": False} | sizes
    later = {"timed": False, "scalar_head": False, "lora_rank": 0, "edit_head": False}
    later |= {"markov_head": False}
    assert metadata["network"] == first | later
    assert networks.spec_from_json(first) == networks.spec_from_json(metadata["network"])
    with ocp.StandardCheckpointer() as reader:
        names = reader.metadata(finished / "checkpoints/10/optimizer").item_metadata.tree.keys()
    moments = {
        f"1.0.{moment}.{name}" for moment in ("mu", "nu") for name in jaxdiff.load(finished).params
    }
    assert names == moments | {"1.0.count", "1.2.count"}
