"""The launch scripts, with a stand-in for Python that prints what it was asked to run."""

import os
import subprocess
from pathlib import Path

import pytest

from jaxdiff import commands, config
from jaxdiff.main import main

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
            settings, _ = config.load_file(args.config)
            config.override(settings, overrides)
            config.check(settings)
            assert settings.seed == 7
            assert name.startswith("insertion") or settings.data.max_target_len == 128

    monkeypatch.setattr(commands, "run", check)
    script, environment = (
        Path(__file__).parents[1] / f"launch/{name}.sh",
        os.environ | {"PYTHON": "echo", "SMALL": small},
    )
    for line in subprocess.check_output([script, "--config.seed=7"], env=environment, text=True).splitlines():
        assert main(line.split()[2:]) == 0
    assert len(folders) == RUNS[name]
