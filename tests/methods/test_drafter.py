"""A drafter writes the text of the model that it began from, in fewer passes."""

import numpy as np
import pytest
import stock_models
from helpers import PAIRS, read_lines, tiny_config, write_pairs
from stock_models import SOURCES

import jaxdiff
from jaxdiff.main import main


def train_drafter(base, sources, folder, *flags):
    (folder / "sources.txt").write_text("\n".join(sources))
    settings = {
        "model.pretrained": base,
        "data.train": folder / "sources.txt",
        "data.eval": folder / "sources.txt",
        "train.steps": 150,
        "train.lora_rank": 8,
        "train.learning_rate": 2e-2,
        "train.validation_examples": 0,
        "eval.replays": 0,
    }
    flags = [*(f"--config.{key}={value}" for key, value in settings.items()), *flags]
    return main(["--config=configs/drafter.py:small", f"--workdir={folder}/drafter", *flags])


def written(model, **options):
    texts = model.generate(SOURCES, seed=0, **options)
    return texts, sum(text.passes for text in texts)


@pytest.mark.parametrize("kind", ["bart", "gpt2"])
def test_a_stock_model_learns_to_draft_and_keeps_its_text(tmp_path, kind):
    peer = stock_models.save(tmp_path / kind, kind, max_new_tokens=10)
    lengths = "--config.data.max_source_len=16", "--config.data.max_target_len=16"
    assert train_drafter(tmp_path / kind, SOURCES, tmp_path, *lengths) == 0
    base, model = jaxdiff.load(tmp_path / kind), jaxdiff.load(tmp_path / "drafter")
    for name, weight in base.params.items():
        np.testing.assert_array_equal(model.params[name], weight)

    texts, passes = written(model, drafts="own")
    assert texts == stock_models.generate(peer, tmp_path / kind)
    assert passes < 0.6 * written(base, sampler="plain")[1]
    if kind == "bart":
        drawn = {"greedy": False, "temperature": 1.5}
        assert written(model, drafts="own", **drawn)[0] == written(base, **drawn)[0]
        model.export(tmp_path / "export")
        assert written(jaxdiff.load(tmp_path / "export"), drafts="own") == (texts, passes)


def test_it_reads_sources_as_the_run_that_it_began_from_did(tmp_path):
    config = tiny_config("arm", write_pairs(tmp_path / "pairs.jsonl"), sample__greedy=True)
    base = jaxdiff.fit(config, tmp_path / "arm")
    sources = [source for source, _ in PAIRS]
    flags = "--config.train.steps=2", "--config.sample.min_length=6"
    assert train_drafter(tmp_path / "arm", sources, tmp_path, *flags) == 0
    rows = read_lines(tmp_path / "drafter/predictions.jsonl")
    assert all(row["prediction"] == row["reference"] for row in rows)
    model = jaxdiff.load(tmp_path / "drafter")
    assert model.settings.data.max_target_len == config.data.max_target_len
    assert model.generate(sources, drafts="own,lookup,phrases") == base.generate(
        sources, min_length=6
    )


def test_it_needs_a_model_and_lengths_that_the_model_has_positions_for(tmp_path, capsys):
    assert train_drafter("", SOURCES, tmp_path) != 0
    assert "--config.model.pretrained" in capsys.readouterr().err
    stock_models.save(tmp_path / "bart", "bart")
    assert train_drafter(tmp_path / "bart", SOURCES, tmp_path, "--config.data.max_source_len=99")
    assert "must be at most 32" in capsys.readouterr().err
