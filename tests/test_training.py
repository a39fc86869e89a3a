"""The trainer: resuming, devices and checkpoints."""

import json
import shutil
import signal
import subprocess
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import PAIRS, command, config_file, read_lines, tiny_config, write_pairs

import jaxdiff
from jaxdiff import blueprint, workdir
from jaxdiff.checkpoint import saved_steps
from jaxdiff.optimizer import learning_rate
from jaxdiff.train import train

SETTINGS = {"model__dropout": 0.1, "train__checkpoint_every": 5, "train__log_every": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("data") / "pairs.jsonl")


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(tiny_config("two_step", data, **SETTINGS), folder)
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def assert_same_run(folder, other):
    jax.tree.map(np.testing.assert_array_equal, jaxdiff.load(folder).params, jaxdiff.load(other).params)
    assert read_lines(folder / "metrics.jsonl") == read_lines(other / "metrics.jsonl")


def test_p_k_grows_to_one_and_the_rate_warms_up_then_falls(data, finished):
    lines = read_lines(finished / "metrics.jsonl")
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10]
    np.testing.assert_allclose([line["p_k"] for line in lines], [0.15, 0.35, 0.55, 0.75, 0.95], rtol=1e-5)
    rate = learning_rate(tiny_config("two_step", data, train__steps=100).train)
    np.testing.assert_allclose([rate(step) for step in (0, 10, 55, 100)], [0.01 / 11, 0.01, 0.005, 0], atol=1e-8)


def test_a_half_written_checkpoint_is_passed_over(data, finished, copy):
    (copy / "checkpoints/10").rename(copy / "checkpoints/10.orbax-checkpoint-tmp")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12, "lo')
    assert jaxdiff.load(copy).step == 5
    train(tiny_config("two_step", data, **SETTINGS), copy)
    assert_same_run(copy, finished)


@pytest.mark.parametrize("item", ["params", "optimizer", "notes"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(data, finished, copy, item, warnings):
    for path in (copy / "checkpoints/10" / item).rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-9])
    train(tiny_config("two_step", data, **SETTINGS), copy)
    assert "The checkpoint of step 10 is damaged" in warnings[0]
    assert jaxdiff.load(copy).step == 10
    assert_same_run(copy, finished)


def test_changed_settings_or_data_are_refused_and_nothing_is_lost(data, finished, copy, tmp_path):
    with pytest.raises(jaxdiff.UserError, match=r"model\.width \(32 -> 16\), seed \(0 -> 1\)"):
        train(tiny_config("two_step", data, seed=1, model__width=16, **SETTINGS), copy)
    with pytest.raises(jaxdiff.UserError, match=r"data\.train has other rows"):
        train(tiny_config("two_step", write_pairs(tmp_path / "other.jsonl", PAIRS[1:]), **SETTINGS), copy)
    with pytest.raises(jaxdiff.UserError, match=r"at step 10, past train\.steps=8"):
        train(tiny_config("two_step", data, train__steps=8, **SETTINGS), copy)
    assert (copy / "config.json").read_text() == (finished / "config.json").read_text()
    assert_same_run(copy, finished)


def test_a_finished_run_can_be_extended_from_moved_data(copy, tmp_path):
    train(tiny_config("two_step", write_pairs(tmp_path / "moved.jsonl"), train__steps=12, **SETTINGS), copy)
    assert saved_steps(copy) == [10, 12]
    assert [line["step"] for line in read_lines(copy / "metrics.jsonl")] == [2, 4, 6, 8, 10, 12]


def test_zero_steps_save_the_initial_weights_and_frozen_embeddings_keep_them(data, tmp_path):
    for steps in (0, 2):
        train(tiny_config("two_step", data, train__steps=steps, train__freeze_embeddings=True), tmp_path / str(steps))
    start, trained = (jaxdiff.load(tmp_path / steps) for steps in "02")
    initial = blueprint.new_params(start.config, start.blueprint.spec)
    jax.tree.map(np.testing.assert_array_equal, start.params, initial)
    unchanged = {name for name in initial if np.array_equal(initial[name], trained.params[name])}
    positions = {f"{side}.embed_positions.embedding" for side in ("encoder", "decoder")}
    assert {name for name in unchanged if "k_proj.bias" not in name} == {
        "shared.embedding",
        "final_logits_bias",
    } | positions


def test_a_loss_that_is_not_finite_is_never_saved(data, tmp_path):
    with pytest.raises(jaxdiff.UserError, match="not finite at step 2"):
        train(tiny_config("arm", data, train__learning_rate=1e30, train__checkpoint_every=1), tmp_path)
    assert saved_steps(tmp_path) == [1]


def test_two_runs_cannot_write_one_workdir(tmp_path):
    with (
        workdir.exclusive(tmp_path),
        pytest.raises(jaxdiff.UserError, match="Another run"),
        workdir.exclusive(tmp_path),
    ):
        pass


def test_a_newer_format_is_refused(copy):
    description = json.loads((copy / "model.json").read_text())
    (copy / "model.json").write_text(json.dumps(description | {"format_version": 99}))
    with pytest.raises(jaxdiff.UserError, match="format version 99"):
        jaxdiff.load(copy)


def test_a_run_that_is_killed_and_interrupted_ends_like_an_undisturbed_one(data, tmp_path):
    config = tiny_config("two_step", data, train__steps=60, train__checkpoint_every=3, model__dropout=0.1)
    train(config, tmp_path / "calm")
    folder = tmp_path / "disturbed"
    arguments = command(config_file(tmp_path / "config.py", config), f"--workdir={folder}")

    def stop_during_a_save(number):
        before = saved_steps(folder)
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and (saved_steps(folder) == before or not any(folder.glob("*/*-tmp*"))):
                time.sleep(0.002)
            process.send_signal(number)
            return process.communicate()[1], process.returncode

    assert stop_during_a_save(signal.SIGKILL)[1] == -signal.SIGKILL
    message, status = stop_during_a_save(signal.SIGTERM)
    assert (status, f"Step {saved_steps(folder)[-1]} is saved" in message) == (130, True)
    assert saved_steps(folder)[-1] < 60
    train(config, folder)
    assert_same_run(folder, tmp_path / "calm")


def test_format_1_keeps_its_names(finished):
    """These are on users' disks: a change here needs a new format version and a migration."""
    description = json.loads((finished / "model.json").read_text())
    assert description.keys() == {"format_version", "network", "targets", "data_digest"}
    sizes = {"width": 32, "heads": 2, "hidden_width": 128, "encoder_layers": 1, "decoder_layers": 1, "positions": 32}
    assert (
        description["network"] == {"kind": "bart", "vocabulary": 14, "causal": True, "scale_embedding": False} | sizes
    )
    with ocp.StandardCheckpointer() as reader:
        names = reader.metadata(finished / "checkpoints/10/optimizer").item_metadata.tree.keys()
    moments = {f"1.0.{moment}.{name}" for moment in ("mu", "nu") for name in jaxdiff.load(finished).params}
    assert names == moments | {"1.0.count", "1.2.count"}
