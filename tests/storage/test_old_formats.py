"""Workdirs and exports that the first release wrote open, give the same text, and resume."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import read_lines

import jaxdiff
from jaxdiff.config import from_dict

RUNS = ["bart", "bart-lora-ema", "gpt2", "rotary"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "old_formats/runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_workdir_and_its_export_give_the_same_text(expected, name):
    for folder in (name, f"{name}-export"):
        model = jaxdiff.load(folder)
        assert model.generate(expected[name]["sources"]) == expected[name]["texts"]
        assert model.results["step"] == 6
    jaxdiff.load(name).export("again")
    assert jaxdiff.load("again").generate(expected[name]["sources"]) == expected[name]["texts"]


@pytest.mark.parametrize("name", RUNS)
def test_a_workdir_resumes_with_the_losses_of_that_release(expected, name):
    config = from_dict(json.loads(Path(name, "config.json").read_text()))
    assert jaxdiff.fit(config, name, {"train.steps": 8}).step == 8
    losses = [line["loss"] for line in read_lines(Path(name, "metrics.jsonl"))]
    np.testing.assert_allclose(losses, expected[name]["losses"], rtol=1e-4)
    assert jaxdiff.load(name).tokenizer.strips
