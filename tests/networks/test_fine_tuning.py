"""Insertion and masking started from BART and GPT-2, and adapters."""

import dataclasses
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from helpers import (
    PAIRS,
    keys_for,
    new_params,
    random_params,
    tiny_settings,
    tokens_of,
    write_pairs,
)

import jaxdiff
from jaxdiff import networks
from jaxdiff.config import thaw
from jaxdiff.networks import lora
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.ops import vocabulary_head
from jaxdiff.storage.weights import read_trained
from jaxdiff.storage.workdir import read_metadata
from jaxdiff.training import initialization
from jaxdiff.training.loop import train
from jaxdiff.training.run_settings import settle
from jaxdiff.utils import token_rows

SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
PLAIN = {"model__neighbour_embeddings": False, "model__source_positions": False}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A random BART and GPT-2, as transformers saves them, and a tokenizer for both."""
    folder = tmp_path_factory.mktemp("pretrained")
    initialization.new_tokenizer(
        tiny_settings("arm", write_pairs(folder / "pairs.jsonl"))
    )._backend.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"attention_heads": 2, "ffn_dim": 64, "layers": 1}
    sizes = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()
    }
    bart = transformers.BartConfig(vocab_size=12, d_model=32, init_std=0.15, **sizes)
    gpt2 = transformers.GPT2Config(
        vocab_size=12, n_embd=32, n_head=2, n_layer=1, initializer_range=0.15
    )
    transformers.BartForConditionalGeneration(bart).save_pretrained(folder / "bart")
    transformers.GPT2LMHeadModel(gpt2).save_pretrained(folder / "gpt2")
    return folder


def is_layer_matrix(name):
    return bool(re.search(r"\b(layers|h)\.\d+\..*\.kernel$", name))


def config_for(root, method, network, **changes):
    start = {
        "model__network": network,
        "model__pretrained": root / network,
        "data__tokenizer": root,
    }
    return tiny_settings(method, str(root / "pairs.jsonl"), **PLAIN, **start | changes)


@pytest.mark.parametrize("network", ["bart", "gpt2"])
def test_with_its_new_parts_a_network_starts_as_pytorchs_with_a_bidirectional_target(root, network):
    config = config_for(root, "dilm_m", network, train__lora_rank=4)
    spec = initialization.new_network_spec(config, initialization.new_tokenizer(config).vocabulary)
    sources, target = [[1, 2, 3, 4], [5, 6]], np.array([[7, 8, 2], [3, 3, 1]])

    @jax.jit
    def forward(params):
        net = networks.bind(spec, Runtime(), params)
        hidden = net.decode(
            net.encode(tokens_of(sources, 5)), token_rows.whole(target), jnp.array([0.3, 0.9])
        )
        return vocabulary_head.logits(hidden, net.head())

    for source, row, ours in zip(
        sources, target.tolist(), forward(new_params(config, spec)), strict=True
    ):
        if network == "bart":
            peer = transformers.BartForConditionalGeneration.from_pretrained(root / network)
            peer.config.is_causal = False
            expected = peer(torch.tensor([source]), decoder_input_ids=torch.tensor([row])).logits
        else:
            hidden = torch.full((len(source) + 3,) * 2, -torch.inf).triu(1)
            hidden[-3:] = 0
            peer = transformers.GPT2LMHeadModel.from_pretrained(root / network)
            expected = peer(torch.tensor([source + row]), attention_mask=hidden[None, None]).logits[
                :, -3:
            ]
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
    params = random_params(spec)

    def hidden(spec, params):
        net = networks.bind(spec, Runtime(), params)
        return net.decode(net.encode(tokens_of([[3, 4]], 2)), tokens_of([[5, 6, 7]], 3))

    plain, merged = networks.without_adapters(spec), lora.merge(params)
    assert merged.keys() == networks.param_shapes(plain).keys()
    assert len(params) - len(merged) == 2 * sum(map(is_layer_matrix, merged)) > 0
    compiled = jax.jit(hidden, static_argnums=0)
    np.testing.assert_allclose(compiled(plain, merged), compiled(spec, params), atol=1e-5)


def test_gpt2s_dropout_does_not_depend_on_the_padding():
    spec = Gpt2Spec(12, 16, 2, 2, 16, causal=False)

    @jax.jit
    def both():
        params = networks.initial_params(spec, jax.random.key(0))
        net, keys = (
            networks.bind(spec, Runtime(dropout=0.3, attention_dropout=0.3), params),
            keys_for(1),
        )
        memories = [net.encode(tokens_of([[3, 4]], width), keys) for width in (2, 6)]
        return [net.decode(memory, tokens_of([[5, 6, 7]], 3), None, keys) for memory in memories]

    np.testing.assert_allclose(*both(), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "network"), [("dilm_m", "bart"), ("dilm_s", "gpt2"), ("mdm", "gpt2")]
)
def test_adapters_learn_the_task_alone_and_the_export_has_them_merged(
    root, tmp_path, method, network
):
    changes = {
        "train__steps": 500,
        "train__log_every": 100,
        "train__lora_rank": 8,
        "method__weight_offset": 0.1,
        "sample__greedy": True,
    }
    changes |= (
        {"train__validation_examples": 4, "train__optimizer": "muon"} if network == "bart" else {}
    )
    changes |= {"dilm_m": {"sample__steps": 64}, "dilm_s": {"sample__sampler": "jumps"}}.get(
        method, {"method__shifted": True, "sample__sampler": "confidence"}
    )
    config = config_for(root, method, network, eval__batch_size=40, **changes)
    train(config, tmp_path / "run")
    metadata, model = read_metadata(tmp_path / "run"), jaxdiff.load(tmp_path / "run")
    before, after = (
        new_params(config, metadata.network_spec),
        read_trained(tmp_path / "run", metadata.network_spec)[1],
    )
    frozen = {
        name
        for name in before
        if is_layer_matrix(name) or name.endswith((".embedding", "logits_bias"))
    }
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    # A bias on the keys shifts all of a query's scores alike, so only rounding can move it.
    assert {name for name in unchanged if not name.endswith("k_proj.bias")} == frozen
    texts = model.generate(SOURCES)
    assert np.mean(np.array(texts) == np.array(TARGETS)) >= 0.4  # The frozen matrices are random.
    if model.loaded.model_spec.method.needs.infills:
        assert all(
            "BLACK" in text.split() for text in model.infill([["BLACK"]] * 40, ["red green"] * 40)
        )

    model.export(tmp_path / "export")
    exported = jaxdiff.load(tmp_path / "export")
    assert exported.loaded.metadata.network_spec == dataclasses.replace(
        metadata.network_spec, lora_rank=0
    )
    assert exported.generate(SOURCES) == texts
    with pytest.raises(ValueError, match="jaxdiff"):
        transformers.AutoModel.from_pretrained(tmp_path / "export")

    again = config_for(root, method, network, model__pretrained=tmp_path / "export")
    started = new_params(again, initialization.new_network_spec(again, model.tokenizer.vocabulary))
    jax.tree.map(np.testing.assert_array_equal, started, model.params)
    with pytest.raises(jaxdiff.UserError, match="another method"):
        other = config_for(root, "ilm", network, model__pretrained=tmp_path / "export")
        initialization.new_network_spec(other, model.tokenizer.vocabulary)


@pytest.mark.parametrize("network", ["bart", "gpt2"])
def test_model_pretrained_alone_chooses_the_network(root, tmp_path, network):
    """The preset is of a rotary network, with sizes, features and a tokenizer of its own."""
    model = shutil.copytree(root / network, tmp_path / "model")
    shutil.copy(root / "tokenizer.json", model)
    changes = {"model.pretrained": model, "data.train": root / "pairs.jsonl"}
    settings, _ = settle("configs/custom.py:dilm_m,small", tmp_path, changes)
    tokenizer = initialization.new_tokenizer(settings)
    spec = initialization.new_network_spec(settings, tokenizer.vocabulary)
    assert (spec.kind, spec.width, spec.timed, spec.causal) == (network, 32, True, False)
    with pytest.raises(jaxdiff.UserError, match=f"would do nothing.* is a {network} model"):
        settle("configs/custom.py:dilm_m,small", tmp_path, changes | {"model.network": "rotary"})
    with pytest.raises(jaxdiff.UserError, match=r"cannot use data\.tokenizer=words"):
        settle("configs/custom.py:dilm_m,small", tmp_path, changes | {"data.tokenizer": "words"})


def test_a_pretrained_run_resumes_with_no_other_size_or_network(root, tmp_path):
    settings = config_for(root, "arm", "gpt2", train__steps=0)
    train(settings, tmp_path)
    for key, value in (("layers", 2), ("network", "bart"), ("source_positions", True)):
        with pytest.raises(jaxdiff.UserError, match=f"model.{key}"):
            train(*settle(thaw(settings), tmp_path, {f"model.{key}": value}))


def test_the_average_is_of_the_merged_matrices_and_holds_nothing_frozen(root, tmp_path):
    changes = {"train__lora_rank": 2, "train__ema_decay": 0.2, "train__learning_rate": 0.1}
    changes |= {"train__steps": 4, "train__checkpoint_every": 1, "train__keep_checkpoints": 4}
    config = config_for(root, "arm", "gpt2", train__validation_examples=2, **changes)
    train(config, tmp_path)
    spec = read_metadata(tmp_path).network_spec
    expected = lora.merge(new_params(config, spec))
    for step, decay in enumerate([0.1, 2 / 11, 0.2, 0.2], 1):
        merged = lora.merge(read_trained(tmp_path, spec, step)[1])
        expected = {name: decay * x + (1 - decay) * merged[name] for name, x in expected.items()}
    for name, ours in jaxdiff.load(tmp_path).params.items():
        np.testing.assert_allclose(ours, expected[name], atol=1e-6)
    with ocp.StandardCheckpointer() as reader:
        stored = reader.metadata(tmp_path / "checkpoints/4/ema").item_metadata.tree
    assert not any(name.endswith((".kernel", ".embedding", "lora_a", "lora_b")) for name in stored)


def test_a_tokenizer_that_is_not_the_pretrained_models_is_refused(root, tmp_path):
    model = shutil.copytree(root / "gpt2", tmp_path / "gpt2")
    shutil.copy(root / "tokenizer.json", model)
    initialization.new_tokenizer(config_for(root, "mdm", "gpt2", model__pretrained=model))
    other = tiny_settings("arm", write_pairs(tmp_path / "other.jsonl", [("a b", "c")]))
    (tmp_path / "tokenizer.json").write_text(initialization.new_tokenizer(other).to_json())
    config = config_for(root, "mdm", "gpt2", model__pretrained=model, data__tokenizer=tmp_path)
    with pytest.raises(jaxdiff.UserError, match="numbers its tokens unlike"):
        initialization.new_tokenizer(config)


def test_gpt2s_positions_must_hold_the_source_and_the_target(root):
    config = config_for(root, "dilm_m", "gpt2", data__max_source_len=1020)
    with pytest.raises(
        jaxdiff.UserError, match=r"max_source_len \+ data.max_target_len must be at most 1024"
    ):
        initialization.new_network_spec(config, initialization.new_tokenizer(config).vocabulary)


def test_a_network_from_scratch_gets_no_adapters(root, warnings):
    assert tiny_settings("arm", str(root / "pairs.jsonl"), train__lora_rank=4).train.lora_rank == 0
    assert "no model.pretrained to adapt" in warnings[0]
