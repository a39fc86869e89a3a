"""The launch scripts, with a stand-in for Python that prints what it was asked to run."""

import os
import subprocess
from pathlib import Path

import pytest

from jaxdiff.cli import commands
from jaxdiff.config import resolution
from jaxdiff.config.files import load_file
from jaxdiff.main import main
from jaxdiff.report import comparison

LAUNCH = Path(__file__).parents[2] / "launch"
RUNS = {
    "two_step_tables_1_2": 8,
    "two_step_table_3": 12,
    "two_step_table_5": 8,
    "insertion_stars": 15,
    "insertion_text": 7,
}


@pytest.mark.parametrize("small", ["", "1"])
@pytest.mark.parametrize("name", RUNS)
def test_every_run_has_a_valid_config_and_a_folder_of_its_own(name, small, monkeypatch):
    folders = set()

    def check(args, overrides, options):
        folders.add(args.workdir or args.output)
        if args.mode == "train":
            settings = resolution.resolve(load_file(args.config)[0], overrides, needs_data=False)
            assert settings.seed == 7
            if name.startswith("two_step"):  # SQuAD's own training set holds the paper's test rows.
                assert settings.data.train == settings.data.test.replace("test.src", "train.src")
            if name.startswith("two_step") and not small:
                assert (settings.data.max_target_len, settings.model.attention_dropout) == (
                    128,
                    0.1,
                )
            if settings.method_name == "two_step":
                method = settings.method
                assert (method.shifted, method.replace_probability, settings.sample.sampler) == (
                    False,
                    0.1,
                    "ddim",
                )

    monkeypatch.setattr(commands, "run", check)
    monkeypatch.setattr(comparison, "compare", lambda runs, output: None)
    script, environment = (
        LAUNCH / f"{name}.sh",
        os.environ | {"PYTHON": "echo", "SMALL": small},
    )
    for line in subprocess.check_output(
        [script, "--config.seed=7"], env=environment, text=True
    ).splitlines():
        assert main(line.split()[2:]) == 0
    assert len(folders) == RUNS[name]


def test_one_machine_passes_its_mesh_and_its_arguments_on():
    environment = os.environ | {"PYTHON": "echo", "FSDP": "0"}
    line = subprocess.check_output(
        [LAUNCH / "one_machine.sh", "--config=x.py"], env=environment, text=True
    )
    assert line == "-m jaxdiff.main --config.mesh.fsdp=0 --config=x.py\n"


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (130, True), (143, True)])
def test_slurm_requeues_only_a_run_that_was_stopped(tmp_path, status, requeued):
    for name, ending in (("srun", f"exit {status}"), ("scontrol", "")):
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho {name} "$@" cpus=$SRUN_CPUS_PER_TASK\n{ending}'
        )
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "8",
    }
    done = subprocess.run(
        [LAUNCH / "slurm.sbatch", "--config=x.py"], env=environment, capture_output=True, text=True
    )
    assert "jaxdiff.main --coordinator=auto --config=x.py cpus=8" in done.stdout
    assert (done.returncode, "scontrol requeue 7" in done.stdout) == (status, requeued)
