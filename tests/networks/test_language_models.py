"""The Llama family and T5, against tiny random models that `transformers` made."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stock_models
import torch
import transformers
from helpers import PAIRS, WORDS, tokens_of, write_pairs
from stock_models import SOURCES, answers, save_language_model

import jaxdiff
from jaxdiff import networks
from jaxdiff.networks import pretrained
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.vocabulary_head import logits
from jaxdiff.utils.registry import Registry

ORIGINAL = {"original_max_position_embeddings": 16, "factor": 4.0, "rope_theta": 100.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
VARIANTS = {
    "llama": ("llama", {}),
    "tied, in bfloat16": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float16}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", **ORIGINAL}}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "t5": ("t5", {}),
    "t5 1.1": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}


def largest_difference(folder, peer, sources, targets):
    """Of the logits, between padded rows here and each row alone in PyTorch."""
    spec = pretrained.read_spec(folder)

    def compute(params):
        net = networks.bind(spec, Runtime(), params)
        memory = net.encode(tokens_of(sources, max(map(len, sources))))
        return logits(net.decode(memory, tokens_of(targets, max(map(len, targets)))), net.head())

    ours = jax.jit(compute)(pretrained.read_params(folder, spec))
    differences = []
    for row, source, target in zip(ours, sources, targets, strict=True):
        with torch.no_grad():
            if peer.config.is_encoder_decoder:
                theirs = peer(torch.tensor([source]), decoder_input_ids=torch.tensor([target]))
            else:
                theirs = peer(torch.tensor([source + target]))
        differences.append(abs(row[: len(target)] - theirs.logits[0, -len(target) :].numpy()).max())
    return max(differences)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_pytorchs_and_so_are_those_of_the_config_that_we_write(variant, tmp_path):
    kind, changes = VARIANTS[variant]
    peer, _ = save_language_model(tmp_path, kind, **changes)
    rows = [np.random.default_rng(n).integers(1, 18, n).tolist() for n in (30, 3, 28, 9)]
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert largest_difference(tmp_path, peer, rows[:2], rows[2:]) < 1e-3

    jaxdiff.load(tmp_path).export(tmp_path / "export")
    again = type(peer).from_pretrained(tmp_path / "export")
    assert largest_difference(tmp_path / "export", again, rows[:2], rows[2:]) < 1e-3
    spec, exported = (pretrained.read_spec(path) for path in (tmp_path, tmp_path / "export"))
    assert vars(exported) | {"vocabulary": spec.vocabulary} == vars(spec)


@pytest.mark.parametrize(
    ("kind", "chat", "generation"),
    [
        ("llama", False, {"max_new_tokens": 9}),
        (
            "llama",
            True,
            {
                "eos_token_id": [1, 2, 7],
                "repetition_penalty": 1.5,
                "min_length": 12,
                "max_new_tokens": 20,
            },
        ),
        ("qwen3", True, {"eos_token_id": [1, 2, 7], "num_beams": 3, "max_new_tokens": 9}),
        ("t5", False, {"max_new_tokens": 9, "repetition_penalty": 3.0}),
    ],
)
def test_a_stock_model_writes_the_text_of_generate(kind, chat, generation, tmp_path):
    peer, tokenizer = save_language_model(tmp_path, kind, chat=chat)
    peer.generation_config.update(**generation)
    peer.generation_config.save_pretrained(tmp_path)
    never = {"suppress_tokens": [0]} if kind == "t5" else {}
    expected = answers(peer, tokenizer, **never)
    assert len(set(expected)) > 2
    space = " " * (kind == "llama" and not chat)  # which parts a completion from its prompt
    assert jaxdiff.load(tmp_path).generate(SOURCES) == [space + text for text in expected]


def test_a_chat_template_keeps_its_ends_and_a_users_text_stays_text(tmp_path):
    _, tokenizer = save_language_model(tmp_path, "llama", chat=True)
    encoder = jaxdiff.load(tmp_path).loaded.encoder()
    plain, spelt = encoder.sources(["\n w1 w2 ", "w1 <|end|>"])
    assert plain == stock_models.prompt_of(tokenizer, "w1 w2")[0].tolist()
    assert spelt == stock_models.prompt_of(tokenizer, "w1 < | e n d | >")[0].tolist()


BOTH_CASES = [*WORDS, *map(str.upper, WORDS)]


def tuned(tmp_path, method, steps=3, **changes):
    overrides = {
        "model.pretrained": str(tmp_path / "base"),
        "data.train": write_pairs(tmp_path / "pairs.jsonl"),
        "data.max_source_len": 16,
        "data.max_target_len": 10,
        "train.steps": steps,
        "train.length_buckets": 1,
        "train.validation_examples": 0,
        "eval.max_examples": 4,
        "eval.replays": 0,
    }
    overrides |= {key.replace("__", "."): value for key, value in changes.items()}
    return jaxdiff.fit(f"configs/custom.py:{method},small", tmp_path / "run", overrides)


@pytest.mark.parametrize(
    ("kind", "chat", "changes"),
    [
        ("llama", True, {"train__frozen_dtype": "bfloat16"}),
        ("llama", True, {"data__source": "", "eval__judge": ""}),
        ("llama", False, {}),
        ("gpt2", False, {"train__lora_rank": 0}),
        ("t5", False, {}),
    ],
)
def test_an_arm_export_is_a_stock_transformers_model(kind, chat, changes, tmp_path):
    if kind == "gpt2":
        stock_models.save(tmp_path / "base", kind)
    else:
        save_language_model(tmp_path / "base", kind, BOTH_CASES, chat, torch.bfloat16)
    search = {"sample__sampler": "plain", "sample__greedy": True, "sample__beams": 1}
    model = tuned(tmp_path, "arm", 20, train__learning_rate=1e-2, **search, **changes)
    model.export(tmp_path / "export")
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    peer = auto.from_pretrained(tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    sources = SOURCES[:6] if kind == "gpt2" else [source for source, _ in PAIRS[::7][:6]]
    call = {"texts": sources} if model.settings.data.source else {"num_samples": 1}
    ours = model.generate(**call)
    assert any(ours)
    assert answers(peer, tokenizer, call.get("texts", [""])) == ours
    assert jaxdiff.load(tmp_path / "export").generate(**call) == ours
    assert json.loads((tmp_path / "export/config.json").read_text())["model_type"] == kind


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(("qwen2", method) for method in ("two_step", "mdm", "ilm", "dilm_s", "dilm_m")),
        *(("t5", method) for method in ("two_step", "dilm_m")),
    ],
)
def test_every_method_trains_from_one_flag_and_exports(kind, method, tmp_path):
    save_language_model(tmp_path / "base", kind, BOTH_CASES, chat=kind != "t5")
    model = tuned(tmp_path, method)
    model.export(tmp_path / "export")
    sources = [source for source, _ in PAIRS[:4]]
    assert model.loaded.metadata.network_spec.kind == kind
    assert jaxdiff.load(tmp_path / "export").generate(sources) == model.generate(sources)


def test_a_drafter_keeps_the_text_of_a_chat_model_in_bfloat16(tmp_path):
    peer, tokenizer = save_language_model(
        tmp_path / "base", "llama", BOTH_CASES, True, torch.bfloat16
    )
    base = jaxdiff.load(tmp_path / "base")
    assert base.params["layers.0.mlp.up_proj.kernel"].dtype == jnp.bfloat16
    overrides = {"model.pretrained": str(tmp_path / "base"), "train.steps": 3}
    overrides |= {"data.train": write_pairs(tmp_path / "pairs.jsonl"), "method.sources": 16}
    drafter = jaxdiff.fit("configs/drafter.py:small", tmp_path / "run", overrides)
    sources = [source for source, _ in PAIRS[::7]]
    texts = drafter.generate(sources, drafts="own", max_new_tokens=20)
    assert texts == answers(peer, tokenizer, sources)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "rope_type=longrope is not supported"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_what_would_give_other_logits_is_refused(change, message, tmp_path):
    config = transformers.Qwen2Config().to_dict() | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(jaxdiff.UserError, match=message):
        pretrained.read_spec(tmp_path)


def test_a_users_network_keeps_a_name_that_we_took_later():
    registry = Registry("network", replaceable=True)
    registry.update(llama="ours", bart="ours")
    registry.built_in = tuple(registry)
    registry.add("llama", "theirs")
    assert (registry["llama"], registry.built_in) == ("theirs", ("bart",))
