"""BERT, RoBERTa and ModernBERT against PyTorch, and from their files to an export."""

import jax
import numpy as np
import pytest
import stock_models
import torch
import transformers
from helpers import PAIRS, optimised_jit, tokens_of, write_pairs

import jaxdiff
from jaxdiff import UserError, networks
from jaxdiff.networks import pretrained
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.vocabulary_head import logits
from jaxdiff.storage import hub
from jaxdiff.training.run_settings import settle

KINDS = ["bert", "roberta", "modernbert"]
PUBLISHED = [
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("masked")
    for kind in KINDS:
        stock_models.save_masked_lm(root / kind, kind, sorted({*" ".join(sum(PAIRS, ())).split()}))
    write_pairs(root / "pairs.jsonl")
    return root


def errors(folder, sources, targets, padding):
    """Each position's largest, between our logits for a padded batch and theirs for a row alone."""
    spec = pretrained.read_spec(folder)

    def compute(params, source, target):
        net = networks.bind(spec, Runtime(), params)
        return logits(net.decode(net.encode(source), target), net.head())

    source = tokens_of(sources, 2 * max(map(len, sources)))
    target = tokens_of(targets, max(map(len, targets)) + padding)
    ours = np.asarray(optimised_jit(compute)(pretrained.read_params(folder, spec), source, target))
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    found = []
    for row, (first, second) in enumerate(zip(sources, targets, strict=True)):
        inputs = {"input_ids": torch.tensor([[*first, *second]])}
        if first and spec.kind == "bert":
            inputs["token_type_ids"] = torch.tensor([[0] * len(first) + [1] * len(second)])
        with torch.no_grad():
            theirs = model(**inputs).logits[0, len(first) :]
        found.append(np.abs(ours[row, : len(second)] - theirs.numpy()).max(axis=1))
    return np.concatenate(found)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_models_logits_are_pytorchs(name):
    """The long row fills the batch, and reaches past ModernBERT's window of 128."""
    folder = hub.fetch(name, hub.MODEL_FILES + hub.TOKENIZER_FILES)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    short = f"The capital of France is {tokenizer.mask_token}."
    long = " ".join(f"Room {number} holds {number * 7} books." for number in range(24)) + short
    rows = tokenizer([long, short]).input_ids
    assert len(rows[0]) > 140
    found = errors(folder, [[], []], rows, padding=0)
    assert np.quantile(found, 0.9) < 1e-3
    # At a few positions ModernBERT magnifies float32's rounding a thousandfold: docs/results.md.
    assert found.max() < (2e-2 if "Modern" in name else 1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_padded_source_and_its_target_are_one_sequence(root, kind):
    sources = [[0, 5, 6, 7, 8, 2], [0, 9, 2]]
    targets = [[0, 4, 5, 2], [0, 7, 4, 6, 4, 8, 9, 10, 2]]
    assert errors(root / kind, sources, targets, padding=9).max() < 1e-4


@pytest.mark.parametrize(
    ("kind", "method"),
    [("roberta", "dilm_m"), ("modernbert", "ilm"), ("bert", "two_step")],
)
def test_naming_the_model_is_enough_to_train_adapters_and_export(root, tmp_path, kind, method):
    overrides = {
        "model.pretrained": root / kind,
        "data.train": root / "pairs.jsonl",
        "data.eval": root / "pairs.jsonl",
        **{"data.max_source_len": 8, "data.max_target_len": 6, "train.length_buckets": 1},
        **{"train.steps": 60, "train.learning_rate": 1e-2, "train.microbatch_size": 16},
        **{"train.validation_examples": 0, "eval.max_examples": 4, "eval.replays": 0},
    }
    model = jaxdiff.fit(f"configs/custom.py:{method},small", tmp_path / "run", overrides)
    assert model.settings.train.lora_rank
    assert model.settings.method.needs.gap_slots == (method != "two_step")
    stock = pretrained.read_params(root / kind, model.loaded.metadata.network_spec)
    np.testing.assert_array_equal(model.params["tokens.embedding"], stock["tokens.embedding"])
    assert not np.allclose(model.params["layers.0.up.kernel"], stock["layers.0.up.kernel"])

    model.export(tmp_path / "export")
    exported = jaxdiff.load(tmp_path / "export")
    jax.tree.map(np.testing.assert_array_equal, exported.params, model.params)
    sources = [source for source, _ in PAIRS[-4:]]
    assert exported.generate(sources) == model.generate(sources)


@pytest.mark.parametrize("method", ["dilm_s", "mdm"])
def test_a_preset_from_scratch_gives_way_to_fine_tuning(root, tmp_path, method):
    overrides = {"model.pretrained": root / "bert", "data.train": root / "pairs.jsonl"}
    settings, _ = settle(f"configs/custom.py:{method},small", tmp_path, overrides)
    assert settings.data.tokenizer == str(root / "bert")
    assert settings.train.lora_rank


def test_what_a_masked_model_cannot_do_is_refused(root, tmp_path):
    overrides = {"model.pretrained": root / "bert", "data.train": root / "pairs.jsonl"}
    with pytest.raises(UserError, match="cannot be causal"):
        jaxdiff.fit("configs/custom.py:arm,small", tmp_path / "arm", overrides)
    with pytest.raises(UserError, match="writes no text until it is fine-tuned"):
        jaxdiff.load(root / "bert")
    lengths = {"data.max_source_len": 8, "data.max_target_len": 20}
    with pytest.raises(UserError, match=r"at most 32.*counts twice"):
        jaxdiff.fit("configs/custom.py:dilm_m,small", tmp_path / "long", overrides | lengths)
