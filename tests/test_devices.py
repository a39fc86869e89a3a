"""Four simulated devices against one, for every method. The four live in a process of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import PAIRS, read_lines, tiny_config, write_pairs

import jaxdiff
from jaxdiff.methods import METHODS
from jaxdiff.train import train

SOURCES = [source for source, _ in PAIRS[-7:]]


def config_for(name, folder, **changes):
    """One device takes the batch in four microbatches, and each of four devices in one."""
    settings = {"train__steps": 4, "train__checkpoint_every": 2, "train__microbatch_size": 4, "model__dropout": 0.1}
    return tiny_config(name, str(folder / "pairs.jsonl"), **settings | changes)


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    write_pairs(folder / "pairs.jsonl")
    subprocess.run([sys.executable, __file__, folder], check=True, timeout=900)
    return folder


@pytest.mark.parametrize("name", METHODS)
def test_a_run_on_four_devices_continues_alike_on_one(four, name, tmp_path):
    assert jaxdiff.load(four / name).generate(SOURCES) == json.loads((four / f"{name}.json").read_text())
    folder = shutil.copytree(four / name, tmp_path / name)
    shutil.rmtree(folder / "checkpoints/4")
    train(config_for(name, four), folder)
    for ours, theirs in zip(
        read_lines(folder / "metrics.jsonl"), read_lines(four / name / "metrics.jsonl"), strict=True
    ):
        np.testing.assert_allclose([ours[key] for key in theirs], list(theirs.values()), rtol=1e-3)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    root = Path(sys.argv[1])
    with pytest.raises(jaxdiff.UserError, match="does not divide among 4 devices"):
        train(config_for("arm", root, train__batch_size=6), root / "uneven")
    for method in METHODS:
        train(config_for(method, root), root / method)
        (root / f"{method}.json").write_text(json.dumps(jaxdiff.load(root / method).generate(SOURCES)))
