"""One device, four, four with split weights, and two processes.

Each layout but the first lives in processes of its own, which run this file. To save compiling,
dilm_m stands for the methods in every layout, with two_step on split weights and arm in the tests
that stop processes, unless EVERY_LAYOUT=1.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    METHOD_NAMES,
    PAIRS,
    command,
    config_file,
    new_params,
    read_lines,
    tiny_settings,
    write_pairs,
)

import jaxdiff
from jaxdiff.config.resolution import changed
from jaxdiff.distributed import hosts
from jaxdiff.inference.results import Result
from jaxdiff.planning import programs
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.service import Service
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.training.loop import prepare, train
from jaxdiff.training.step import TrainStep, training_mesh
from jaxdiff.utils.files import read_log

SOURCES = [source for source, _ in PAIRS[-7:]]
WORDS = [f"w{number}" for number in range(80)]
PROMPTS = [" ".join(WORDS[start : start + 70]) for start in range(7)]
DRAWS = {"max_new_tokens": 6, "min_length": 99, "temperature": 1.0, "seed": 1, "sampler": "plain"}
WITH_HELPERS = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
}
EVERY_LAYOUT = bool(os.environ.get("EVERY_LAYOUT"))
MOST = METHOD_NAMES if EVERY_LAYOUT else ["dilm_m", "two_step"]
SOME = METHOD_NAMES if EVERY_LAYOUT else ["dilm_m"]


def config_for(name, root, **changes):
    """One device takes the batch in four microbatches, and each of four devices in one."""
    settings = {
        "train__steps": 4,
        "train__checkpoint_every": 2,
        "train__microbatch_size": 4,
        "model__dropout": 0.1,
    }
    return tiny_settings(name, str(root / "pairs.jsonl"), **settings | changes)


def rewound(folder, copy):
    if hosts.is_writer():
        shutil.copytree(folder, copy)
        shutil.rmtree(copy / "checkpoints/4")
    hosts.wait()
    return copy


def assert_same_losses(folder, other):
    for ours, theirs in zip(
        read_lines(folder / "metrics.jsonl"), read_lines(other / "metrics.jsonl"), strict=True
    ):
        np.testing.assert_allclose([ours[key] for key in theirs], list(theirs.values()), rtol=1e-3)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None
        time.sleep(0.01)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    from stock_models import save_language_model  # The other processes need no PyTorch.

    folder = tmp_path_factory.mktemp("devices")
    write_pairs(folder / "pairs.jsonl")
    save_language_model(folder / "gpt2", "gpt2", WORDS, max_position_embeddings=128)
    for name in MOST:
        train(config_for(name, folder), folder / "one" / name)
    return folder


@pytest.fixture(scope="module")
def four(root):
    subprocess.run([sys.executable, __file__, root], env=WITH_HELPERS, check=True, timeout=900)


@pytest.fixture(scope="module")
def two(root):
    port = str(free_port())
    processes = [
        subprocess.Popen([sys.executable, __file__, root, port, index], env=WITH_HELPERS)
        for index in "01"
    ]
    assert [process.wait(900) for process in processes] == [0, 0]


@pytest.mark.parametrize("name", SOME)
def test_a_run_on_one_device_continues_alike_on_four(root, four, name):
    assert_same_losses(root / "data" / name, root / "one" / name)


@pytest.mark.parametrize("name", MOST)
def test_split_weights_give_the_losses_and_texts_of_one_device(root, four, name):
    assert_same_losses(root / "fsdp" / name, root / "one" / name)
    assert jaxdiff.load(root / "fsdp" / name).generate(SOURCES, seed=0) == json.loads(
        (root / f"{name}.json").read_text()
    )


@pytest.mark.parametrize("name", SOME)
def test_a_run_with_split_weights_continues_alike_on_one_device(root, four, name, tmp_path):
    train(config_for(name, root), rewound(root / "fsdp" / name, tmp_path / name))
    assert_same_losses(tmp_path / name, root / "one" / name)


def test_four_devices_serve_and_generate_the_texts_of_one(root, four):
    expected = plain_decoder(root).generate(PROMPTS, **DRAWS)
    on_four = json.loads((root / "served.json").read_text())
    assert on_four["generated"] == on_four["served"] == expected
    assert len(set(expected)) == len(PROMPTS)
    assert on_four["devices"] == [0, 1, 2, 3]
    assert on_four["cached"] == 1 + 70 + 5  # the start token, and all but the last one written


def test_a_device_holds_a_quarter_of_the_weights_and_the_optimiser(root, four, record_property):
    shares = json.loads((root / "shares.json").read_text())
    record_property("shares", shares)
    assert len(shares) == 2 * len(SOME)
    assert all(0.25 <= share < 0.26 for share in shares)


def test_the_gradient_is_summed_over_devices_once_a_step(root, four):
    exchanged = json.loads((root / "exchanged.json").read_text())
    assert exchanged["in_loops"] == 0
    assert 1 <= exchanged["share_of_the_weights"] < 1.2


@pytest.mark.parametrize("name", SOME)
def test_two_processes_give_the_losses_of_one(root, two, name):
    assert_same_losses(root / "two" / name, root / "one" / name)


def test_two_processes_stop_together_and_pass_over_a_damaged_checkpoint(root, tmp_path):
    """Through the launch script, with a stand-in for ssh that runs its command here."""
    changes = {
        "train__steps": 9999,
        "train__checkpoint_every": 3,
        "mesh__fsdp": 0,
        "train__validation_examples": 5,
    }
    config, folder = config_for("arm", root, **changes), tmp_path / "a $run's folder"
    (ssh := tmp_path / "ssh").write_text('#!/bin/sh\nbash -c "$2"; exit $?')
    ssh.chmod(0o755)
    environment = {"HOSTS": "127.0.0.1 127.0.0.1", "SSH": str(ssh), "PYTHON": sys.executable}
    environment["JAX_COMPILATION_CACHE_DIR"] = str(tmp_path / "compiled")
    script = Path(__file__).parents[2] / "launch/several_hosts.sh"

    @contextlib.contextmanager
    def launch(*flags):
        arguments = [
            script,
            config_file(tmp_path / "config.py", config),
            f"--workdir={folder}",
            *flags,
        ]
        settings = os.environ | environment | {"PORT": str(free_port())}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(arguments, env=settings, start_new_session=True, **pipes) as process:
            try:
                yield process
            finally:  # After a timeout, leaving the block would wait for ever.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    with launch() as process:
        wait_until(lambda: len(read_log(folder / "metrics.jsonl")) > 3, process)
        process.send_signal(signal.SIGTERM)
        output, step = process.communicate(timeout=120)[0], saved_steps(folder)[-1]
    assert (process.returncode, output.count(f"Step {step} is saved")) == (130, 2), output
    # With a cached program, resuming hangs on jax 0.12.1.
    assert not list(tmp_path.glob("compiled/*"))

    second_share = folder / f"checkpoints/{step}/params/ocdbt.process_1/d"
    for path in second_share.iterdir():
        path.write_bytes(b"")
    with launch(f"--config.train.steps={step}") as process:
        output = process.communicate(timeout=300)[0]
    assert (process.returncode, f"step {step} is damaged" in output, output.count("Wrote")) == (
        0,
        True,
        1,
    ), output
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == list(
        range(1, step + 1)
    )
    assert [line["step"] for line in read_lines(folder / "validation.jsonl")] == [
        *range(3, step, 3),
        step,
    ]
    predictions = [row["prediction"] for row in read_lines(folder / "predictions.jsonl")]
    assert predictions == jaxdiff.load(folder).generate([source for source, _ in PAIRS])


@pytest.mark.parametrize("victim", [0, 1] if EVERY_LAYOUT else [1])
def test_killing_one_of_two_processes_ends_the_other(root, tmp_path, victim):
    config = config_for("arm", root, train__steps=10**6, train__checkpoint_every=10**6)
    flags = [
        config_file(tmp_path / "config.py", config),
        f"--workdir={tmp_path}",
        "--num_processes=2",
    ]
    flags.append(f"--coordinator=127.0.0.1:{free_port()}")
    processes = [subprocess.Popen(command(*flags, f"--process_id={index}")) for index in (0, 1)]
    try:
        wait_until(
            lambda: any(path.stat().st_size for path in tmp_path.glob("metrics.jsonl")),
            processes[0],
        )
        processes[victim].kill()
        assert processes[1 - victim].wait(90) != 0
    finally:
        for process in processes:
            process.kill()
            process.wait()


def step_and_inputs(config):
    metadata, corpus = prepare(config, Path(config.data.train).parent / "unused")
    mesh = training_mesh(config.mesh.fsdp, config.train.batch_size)
    step = TrainStep.of(config, metadata.task, metadata.network_spec, mesh)
    return step, step.inputs(step.batcher(corpus), 0)


def share_on_a_device(config):
    step, inputs = step_and_inputs(config)
    params = step.place(new_params(config, step.model_spec.network_spec))
    state, _ = step.jitted(step.start(params), *inputs)
    items = [jax.tree.leaves(state[item]) for item in ("params", "optimizer")]
    return [
        sum(x.addressable_shards[0].data.nbytes for x in item) / sum(x.nbytes for x in item)
        for item in items
    ]


def exchanged_in_a_step(config):
    step, inputs = step_and_inputs(config)
    program = step.jitted.lower(step.abstract_state, *inputs).compile().as_text()
    exchanges = programs.collectives(programs.instructions(program))
    weights = sum(4 * x.size for x in step.abstract_state["params"].values())
    return {
        "in_loops": sum(exchange.in_loop for exchange in exchanges),
        "share_of_the_weights": sum(exchange.size for exchange in exchanges) / weights,
    }


def plain_decoder(root):
    """Without the kernels, `generate` uses no pages."""
    loaded = jaxdiff.load(root / "gpt2").loaded
    return jaxdiff.Model(loaded.with_settings(changed(loaded.settings, {"model.kernels": "none"})))


def served_and_generated(root):
    """Six rows on four devices, and then a next turn for a prompt that was not on the first."""
    model = jaxdiff.load(root / "gpt2")
    options = {key: x for key, x in DRAWS.items() if key != "seed"}
    with contextlib.closing(Service(model.loaded, Limits(7, max_output_tokens=8))) as service:

        def answers(prompts):
            jobs = list(map(service.job_for, prompts))
            call = service.start(jobs, options, lambda: None, seed=DRAWS["seed"])
            while not call.is_finished:
                time.sleep(0.01)
                call.take()
            return [call.finished[number] for number in range(len(prompts))]

        served = answers(PROMPTS)
        devices = sorted({each.device for each in service.engine.cache._conversations})
        [next_turn] = answers([[*served[3].request.source, *served[3].ids, 5]])
    return {
        "served": [Result.of(model.tokenizer, answer) for answer in served],
        "generated": model.generate(PROMPTS, batch_size=4, **DRAWS),
        "devices": devices,
        "cached": next_turn.cached_tokens,
    }


def on_four_devices(root):
    jax.config.update("jax_num_cpu_devices", 4)
    (root / "served.json").write_text(json.dumps(served_and_generated(root)))
    with pytest.raises(
        jaxdiff.UserError, match=r"does not divide among 4 devices\. Make it a multiple of 4"
    ):
        train(config_for("arm", root, train__batch_size=6), root / "uneven")
    for name in SOME:
        train(config_for(name, root), rewound(root / "one" / name, root / "data" / name))
    for name in MOST:
        train(config_for(name, root, mesh__fsdp=4), root / "fsdp" / name)
        (root / f"{name}.json").write_text(
            json.dumps(jaxdiff.load(root / "fsdp" / name).generate(SOURCES, seed=0))
        )
    shares = [
        share for name in SOME for share in share_on_a_device(config_for(name, root, mesh__fsdp=4))
    ]
    (root / "shares.json").write_text(json.dumps(shares))
    exchanged = exchanged_in_a_step(config_for("arm", root, train__microbatch_size=1))
    (root / "exchanged.json").write_text(json.dumps(exchanged))


def in_two_processes(root, port, index):
    hosts.connect(f"127.0.0.1:{port}", 2, int(index))
    for number, name in enumerate(SOME):
        train(config_for(name, root, mesh__fsdp=2 - number % 2), root / "two" / name)
    with pytest.raises(jaxdiff.UserError, match="The hosts differ"):
        train(config_for("arm", root, seed=index), root / "unequal")
    hosts._SHARING_SECONDS = 0.5
    with pytest.raises(jaxdiff.UserError, match="The hosts do not share"):
        train(config_for("arm", root), root / f"disk {index}")


if __name__ == "__main__":
    (in_two_processes if sys.argv[2:] else on_four_devices)(Path(sys.argv[1]), *sys.argv[2:])
