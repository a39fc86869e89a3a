"""Workdirs and exports that earlier releases wrote open, give the same text, and resume."""

import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import read_lines

import jaxdiff
from jaxdiff.config import from_dict
from jaxdiff.training.loop import train
from jaxdiff.training.run_settings import settle

RUNS = [(1, "bart"), (1, "bart-lora-ema"), (1, "gpt2"), (1, "rotary"), (2, "bart-lora-ema")]
RUNS += [(3, "gpt2"), (4, "bart"), (4, "chat"), (5, "drafts"), (6, "edit")]
pytestmark = pytest.mark.parametrize(("version", "name"), RUNS)


@pytest.fixture
def expected(version, name, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / f"old_formats/format_{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert json.loads(Path(name, "model.json").read_text())["format_version"] == version
    return json.loads(Path("expected.json").read_text())[name]


def test_a_workdir_and_its_export_give_the_same_text(expected, name):
    assert len(set(expected["texts"])) > 1
    for folder in (name, f"{name}-export"):
        model = jaxdiff.load(folder)
        assert model.generate(expected["sources"], seed=0) == expected["texts"]
        assert model.results["step"] == 40
    jaxdiff.load(name).export("again")
    assert jaxdiff.load("again").generate(expected["sources"], seed=0) == expected["texts"]


def test_a_workdir_resumes_with_the_losses_of_that_release(expected, version, name):
    before = jaxdiff.load(name).params
    config = from_dict(json.loads(Path(name, "config.json").read_text()))
    train(*settle(config, name, {"train.steps": 42}))
    model = jaxdiff.load(name)
    losses = [line["loss"] for line in read_lines(Path(name, "metrics.jsonl"))]
    same = 40 if name == "drafts" else 42  # The loss of `draft_masks` has changed since.
    np.testing.assert_allclose(losses[:same], expected["losses"][:same], rtol=1e-4)
    np.testing.assert_allclose(losses[same:], expected["losses"][same:], rtol=0.6)
    assert (model.step, model.tokenizer.rules.strips) == (42, version == 1)

    # The old checkpoint still opens beside the new one, and any average has gone on from it.
    jax.tree.map(np.testing.assert_array_equal, jaxdiff.load(name, 40).params, before)
    drift = max(np.abs(model.params[key] - x).max() for key, x in before.items())
    assert 0 < drift < 0.02
