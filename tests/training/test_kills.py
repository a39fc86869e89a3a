"""A run that is killed again and again. KILLS=20 makes the long version."""

import os
import random
import signal
import subprocess
import time

from helpers import assert_same_run, command, config_file, read_lines, tiny_settings, write_pairs

from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.training.loop import train

KILLS = int(os.environ.get("KILLS", 2))


def test_a_run_that_is_killed_and_interrupted_ends_like_an_undisturbed_one(
    tmp_path, record_property
):
    steps, rng, folder = 9 * (KILLS + 1), random.Random(0), tmp_path / "disturbed"
    changes = {
        "train__steps": steps,
        "train__checkpoint_every": 3,
        "model__dropout": 0.1,
        "train__ema_decay": 0.9,
    }
    config = tiny_settings("arm", write_pairs(tmp_path / "pairs.jsonl"), **changes)
    train(config, tmp_path / "calm")
    arguments = command(config_file(tmp_path / "config.py", config), f"--workdir={folder}")

    def saving():
        return any(folder.glob("checkpoints/*-tmp*"))

    def stop(number, moment, delay=0.0):
        before = saved_steps(folder)
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and moment != "starting":
                if saved_steps(folder) != before and (moment == "running" or saving()):
                    break
                time.sleep(0.002)
            time.sleep(delay)
            process.send_signal(number)
            return process.communicate()[1], process.returncode

    cut_saves = 0
    for kill in range(KILLS):
        moment, longest = [("saving", 0.0), ("running", 0.3), ("saving", 0.05), ("starting", 6.0)][
            kill % 4
        ]
        assert stop(signal.SIGKILL, moment, rng.uniform(0, longest))[1] == -signal.SIGKILL
        cut_saves += saving()
    record_property("cut_saves", cut_saves)
    assert cut_saves >= max(1, KILLS // 5)  # Otherwise no half-written checkpoint was met.

    message, status = stop(signal.SIGTERM, "saving")
    assert (status, f"Step {saved_steps(folder)[-1]} is saved" in message) == (130, True)
    assert saved_steps(folder)[-1] < steps
    train(config, folder)
    assert_same_run(folder, tmp_path / "calm")
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl")] == list(
        range(1, steps + 1)
    )
