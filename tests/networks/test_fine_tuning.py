"""Insertion and masking started from BART and GPT-2, and adapters."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from helpers import PAIRS, keys_for, tiny_config, tokens_of, write_pairs

import jaxdiff
from jaxdiff import networks
from jaxdiff.inference import model_spec
from jaxdiff.model import saved_weights
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.ops import vocabulary_head
from jaxdiff.storage.workdir import read_description
from jaxdiff.training.loop import train
from jaxdiff.utils import token_rows

SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
PLAIN = {"model__neighbour_embeddings": False, "model__source_positions": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A BART and a GPT-2 with random weights, as transformers saves them, and a tokenizer for both."""
    folder = tmp_path_factory.mktemp("pretrained")
    model_spec.new_tokenizer(tiny_config("arm", write_pairs(folder / "pairs.jsonl")))._backend.save(
        str(folder / "tokenizer.json")
    )
    torch.manual_seed(0)
    sizes = {"attention_heads": 2, "ffn_dim": 64, "layers": 1}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    bart = transformers.BartConfig(vocab_size=12, d_model=32, init_std=0.15, **sizes)
    gpt2 = transformers.GPT2Config(vocab_size=12, n_embd=32, n_head=2, n_layer=1, initializer_range=0.15)
    transformers.BartForConditionalGeneration(bart).save_pretrained(folder / "bart")
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(folder / "gpt2")
    return folder


def config_for(root, method, network, **changes):
    start = {"model__network": network, "model__pretrained": root / network, "data__tokenizer": root}
    return tiny_config(method, str(root / "pairs.jsonl"), **PLAIN, **start | changes)


@pytest.mark.parametrize("network", ["bart", "gpt2"])
def test_with_its_new_parts_a_network_starts_as_pytorchs_with_a_bidirectional_target(root, network):
    config = config_for(root, "dilm_m", network, train__lora_rank=4)
    spec = model_spec.new_spec(config, model_spec.new_tokenizer(config).vocabulary)
    sources, target = [[1, 2, 3, 4], [5, 6]], np.array([[7, 8, 2], [3, 3, 1]])

    @jax.jit
    def forward(params):
        net = networks.bind(spec, Runtime(), params)
        hidden = net.decode(net.encode(tokens_of(sources, 5)), token_rows.whole(target), jnp.array([0.3, 0.9]))
        return vocabulary_head.logits(hidden, net.head())

    for source, row, ours in zip(sources, target.tolist(), forward(model_spec.new_params(config, spec)), strict=True):
        if network == "bart":
            peer = transformers.BartForConditionalGeneration.from_pretrained(root / network)
            peer.config.is_causal = False
            expected = peer(torch.tensor([source]), decoder_input_ids=torch.tensor([row])).logits
        else:
            hidden = torch.full((len(source) + 3,) * 2, -torch.inf).triu(1)
            hidden[-3:] = 0
            peer = transformers.GPT2LMHeadModel.from_pretrained(root / network)
            expected = peer(torch.tensor([source + row]), attention_mask=hidden[None, None]).logits[:, -3:]
        np.testing.assert_allclose(ours, expected[0].detach(), atol=1e-4)


@pytest.mark.parametrize(
    "spec",
    [
        BartSpec(12, 16, 2, 32, 1, 1, 8, causal=False, lora_rank=2),
        Gpt2Spec(12, 16, 2, 1, 16, lora_rank=2),
        RotarySpec(12, 16, 2, 1, False, False, False, True, False, 0, lora_rank=2),
    ],
)
def test_merging_the_adapters_changes_nothing(spec):
    rng = np.random.default_rng(0)
    params = {name: rng.normal(0, 0.3, x.shape).astype(np.float32) for name, x in networks.param_shapes(spec).items()}

    def hidden(spec, params):
        net = networks.bind(spec, Runtime(), params)
        return net.decode(net.encode(tokens_of([[3, 4]], 2)), tokens_of([[5, 6, 7]], 3))

    plain, merged = networks.merged(spec, params)
    assert merged.keys() == networks.param_shapes(plain).keys()
    assert len(params) - len(merged) == 2 * sum(map(networks.is_layer_matrix, merged)) > 0
    compiled = jax.jit(hidden, static_argnums=0)
    np.testing.assert_allclose(compiled(plain, merged), compiled(spec, params), atol=1e-5)


def test_gpt2s_dropout_does_not_depend_on_the_padding():
    spec = Gpt2Spec(12, 16, 2, 2, 16, causal=False)

    @jax.jit
    def both():
        params = networks.initial_params(spec, jax.random.key(0))
        net, keys = networks.bind(spec, Runtime(dropout=0.3, attention_dropout=0.3), params), keys_for(1)
        memories = [net.encode(tokens_of([[3, 4]], width), keys) for width in (2, 6)]
        return [net.decode(memory, tokens_of([[5, 6, 7]], 3), None, keys) for memory in memories]

    np.testing.assert_allclose(*both(), atol=1e-5)


@pytest.mark.parametrize(("method", "network"), [("dilm_m", "bart"), ("dilm_s", "gpt2"), ("mdm", "gpt2")])
def test_adapters_learn_the_task_alone_and_the_export_has_them_merged(root, tmp_path, method, network):
    changes = {"train__steps": 500, "train__lora_rank": 8, "method__weight_offset": 0.1, "sample__greedy": True}
    changes |= {"train__validation_examples": 4, "train__optimizer": "muon"} if network == "bart" else {}
    changes |= {"dilm_m": {"sample__steps": 64}, "dilm_s": {"sample__sampler": "jumps"}}.get(
        method, {"method__shifted": True, "sample__sampler": "confidence"}
    )
    config = config_for(root, method, network, eval__batch_size=40, **changes)
    train(config, tmp_path / "run")
    description, model = read_description(tmp_path / "run"), jaxdiff.load(tmp_path / "run")
    before, after = model_spec.new_params(config, description.spec), saved_weights(tmp_path / "run", description)[1]
    for name in before:
        is_frozen = networks.is_layer_matrix(name) or networks.is_embedding(name)
        assert np.array_equal(before[name], after[name]) == is_frozen or name.endswith(".bias"), name
    texts = model.generate(SOURCES)
    assert np.mean(np.array(texts) == np.array(TARGETS)) >= 0.4  # The frozen matrices are random.
    if model.blueprint.method.needs.infills:
        assert all("BLACK" in text.split() for text in model.infill([["BLACK"]] * 40, ["red green"] * 40))

    model.export(tmp_path / "export")
    exported = jaxdiff.load(tmp_path / "export")
    assert exported.description.spec == dataclasses.replace(description.spec, lora_rank=0)
    assert exported.generate(SOURCES) == texts
    with pytest.raises(ValueError, match="jaxdiff"):
        transformers.AutoModel.from_pretrained(tmp_path / "export")

    again = config_for(root, method, network, model__pretrained=tmp_path / "export")
    started = model_spec.new_params(again, model_spec.new_spec(again, model.tokenizer.vocabulary))
    jax.tree.map(np.testing.assert_array_equal, started, model.params)
    with pytest.raises(jaxdiff.UserError, match="another method"):
        other = config_for(root, "ilm", network, model__pretrained=tmp_path / "export")
        model_spec.new_spec(other, model.tokenizer.vocabulary)
    with pytest.raises(jaxdiff.UserError, match=f"set model.network={network}"):
        other = config_for(root, method, "rotary", model__pretrained=tmp_path / "export")
        model_spec.new_spec(other, model.tokenizer.vocabulary)


def test_a_tokenizer_that_is_not_the_pretrained_models_gets_a_warning(root, tmp_path, warnings):
    model = shutil.copytree(root / "gpt2", tmp_path / "gpt2")
    shutil.copy(root / "tokenizer.json", model)
    model_spec.new_tokenizer(config_for(root, "mdm", "gpt2", model__pretrained=model))
    assert warnings == []
    other = tiny_config("arm", write_pairs(tmp_path / "other.jsonl", [("a b", "c")]))
    (tmp_path / "tokenizer.json").write_text(model_spec.new_tokenizer(other).to_json())
    model_spec.new_tokenizer(config_for(root, "mdm", "gpt2", model__pretrained=model, data__tokenizer=tmp_path))
    assert "numbers its tokens unlike" in warnings[0]


def test_gpt2s_positions_must_hold_the_source_and_the_target(root):
    config = config_for(root, "dilm_m", "gpt2", data__max_source_len=1020)
    with pytest.raises(jaxdiff.UserError, match=r"max_source_len \+ data.max_target_len must be at most 1024"):
        model_spec.new_spec(config, model_spec.new_tokenizer(config).vocabulary)


def test_a_network_from_scratch_gets_no_adapters(root, warnings):
    assert tiny_config("arm", str(root / "pairs.jsonl"), train__lora_rank=4).train.lora_rank == 0
    assert "no model.pretrained to adapt" in warnings[0]
