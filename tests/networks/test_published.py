"""Published diffusion models and drafters, against what their authors' code gives."""

import json
import shutil

import numpy as np
import pytest
from published_models import FAMILIES, FOLDER, expected, opened, options_for

import jaxdiff
from jaxdiff import networks
from jaxdiff.data.conversations import Conversation
from jaxdiff.data.encoding import pad_rows
from jaxdiff.inference import generation
from jaxdiff.inference.requests import Request
from jaxdiff.networks import dflash
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import vocabulary_head


@pytest.mark.parametrize("family", [*FAMILIES, "dflash"])
def test_the_tokens_are_the_authors(family):
    model, facts = opened(family), expected(family)
    texts = facts["tokenizer"]
    assert model.tokenizer.encode([texts["text"]]) == [texts["ids"]]
    assert model.tokenizer.text(texts["ids"]) == texts["text"]
    assert model.tokenizer.vocabulary.eos == facts["eos_token_id"]
    if family != "dflash":
        assert model.tokenizer.vocabulary.mask == facts["mask_token_id"]
    if "messages" in texts:
        chat = Conversation.of(texts["messages"])
        assert model.loaded.encoder().sources([chat]) == [texts["chat_ids"]]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_the_authors(family):
    for case in expected(family)["forward"]:
        size = case.get("block_size") if family == "a2d-qwen3" else None
        logits = opened(family).logits(case["input_ids"], size)
        np.testing.assert_allclose(logits[case["positions"]], case["logits"], atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_the_samples_are_the_authors(family):
    for sample in expected(family)["samples"]:
        prompt = sample["prompt_ids"]
        ids = prompt + opened(family).generate_ids(prompt, **options_for(sample))
        padding = -len(prompt) % 8 if sample["output_ids"][0] != prompt[0] else 0
        assert ids == sample["output_ids"][padding:]


@pytest.mark.parametrize("family", FAMILIES[4:])
def test_a_random_sampler_replays_the_authors_order(family):
    model, mask = opened(family), expected(family)["mask_token_id"]
    for sample in expected(family)["samples"]:
        steps = np.array(sample["reveal_step"])
        ids = np.where(steps < 0, sample["output_ids"], mask)
        for step in np.unique(steps[steps >= 0]):
            ids = np.where(steps == step, model.logits(ids)[:, :mask].argmax(axis=1), ids)
        assert ids.tolist() == sample["output_ids"]


def test_the_drafter_has_the_authors_logits():
    loaded = opened("dflash").loaded
    [case] = expected("dflash")["forward"]
    last = opened("dflash").logits(case["context_ids"])[-1]
    np.testing.assert_allclose(last, np.ravel(case["target_last_logits"]), atol=2e-4)

    target = networks.bind(loaded.metadata.network_spec, Runtime(), loaded.params)
    spec, weights = loaded.drafter
    net = dflash.with_drafter(target, networks.bind(spec, Runtime(), dict(weights)))
    memory = net.encode(pad_rows([case["context_ids"]], 16, 0))
    anchor = np.array([case["input_ids"][:1]])
    hidden, _ = net.draft(memory, net.start_cache(memory, 8), anchor, np.zeros((1, 1), int), 7)
    logits = vocabulary_head.logits(hidden[0], net.head())
    np.testing.assert_allclose(logits, case["logits"], atol=2e-4)


def test_the_drafter_has_the_authors_accepted_lengths():
    loaded = opened("dflash").loaded
    for sample in expected("dflash")["samples"]:
        prompt, lengths = sample["prompt_ids"], sample["acceptance_lengths"]
        window = sample["settings"]["block_size"] - 1
        config = loaded.configure(options={"max_new_tokens": 40, "window": window})
        request = Request(prompt, config.sampler)
        passes = list(generation._offline(loaded, config, 1).run([request], every_pass=True))
        assert (prompt + passes[-1].ids)[: len(sample["output_ids"])] == sample["output_ids"]
        assert np.diff([each.settled for each in passes[1:]])[: len(lengths)].tolist() == lengths
        drafts = [each.ids[each.settled :] for each in passes[1:]]
        assert drafts[: len(lengths)] == sample["drafts"]


def test_a_drafter_changes_no_text_in_a_batch():
    model = opened("dflash")
    prompts = ["The mill", "Where is the baker's ship?", "a"]
    options = {"max_new_tokens": 20, "temperature": 0.7, "seed": 3, "batch_size": 2}
    assert model.generate(prompts, **options) == model.generate(prompts, sampler="plain", **options)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llada", "num_experts", 64),
        ("llada", "alibi", True),
        ("llada", "block_type", "sequential"),
        ("llada", "n_layers", -1),
        ("dream", "use_mrope", True),
        ("sdar", "use_sliding_window", True),
        ("a2d-qwen3", "layer_types", ["sliding_attention", "full_attention"]),
        ("mdlm", "time_conditioning", True),
        ("bd3lm", "adaln", False),
    ],
)
def test_a_variant_is_refused_by_its_key_with_no_weights_read(family, key, value, tmp_path):
    config = json.loads((FOLDER / family / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(jaxdiff.UserError, match=key):
        jaxdiff.load(tmp_path)


def test_a_drafter_is_refused_alone_and_for_another_model(tmp_path):
    with pytest.raises(jaxdiff.UserError, match="is a drafter"):
        jaxdiff.load(FOLDER / "dflash")
    with pytest.raises(jaxdiff.UserError, match="not a DFlash drafter"):
        jaxdiff.load(FOLDER / "dflash/target", drafter=FOLDER / "sdar")
    config = json.loads((FOLDER / "dflash/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_target_layers": 36}))
    with pytest.raises(jaxdiff.UserError, match="drafts for another model"):
        jaxdiff.load(FOLDER / "dflash/target", drafter=tmp_path)


def test_only_its_name_makes_an_a2d_model_block_causal(tmp_path):
    folder = shutil.copytree(FOLDER / "a2d-qwen3", tmp_path / "models--a--bd3lm-v0.1/snapshots/0")
    assert jaxdiff.load(folder).settings.method.block_size == 32
    assert opened("a2d-qwen3").settings.method.block_size == 0
