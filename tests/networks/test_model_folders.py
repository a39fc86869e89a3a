"""Hugging Face folders of every family: their configs, shards, adapters and damage."""

import json
import shutil

import jax
import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
from helpers import tokens_of
from stock_models import SIZES, auto_class, disturb, save_any, tiny_config

import jaxdiff
from jaxdiff import UserError, config, networks
from jaxdiff.networks import pretrained
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.vocabulary_head import logits
from jaxdiff.storage import hub, weights
from jaxdiff.training import initialization
from jaxdiff.types import Vocabulary

SOURCE, TARGET = [0, 5, 9, 7, 12, 3, 2], [0, 4, 8, 15, 6]
ABSENT = object()
INDEX = "model.safetensors.index.json"


def edit(path, **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in values.items() if x is not ABSENT}))


def read(folder):
    folder = hub.fetch(str(folder), hub.MODEL_FILES)
    spec = pretrained.read_spec(folder)
    return spec, pretrained.read_params(folder, spec)


def assert_same_logits(peer, spec, params):
    source, target = (SOURCE, TARGET) if spec.has_encoder else ([], SOURCE + TARGET)

    @jax.jit
    def compute(params, source, target):
        net = networks.bind(spec, Runtime(), params)
        return logits(net.decode(net.encode(source), target), net.head())

    ours = compute(params, tokens_of([source], len(source)), tokens_of([target], len(target)))
    inputs = {"decoder_input_ids": torch.tensor([target])} if source else {}
    with torch.no_grad():
        theirs = peer(input_ids=torch.tensor([source or target]), **inputs).logits
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def spec_of(folder, kind, **changes):
    tiny_config(kind).save_pretrained(folder)
    edit(folder / "config.json", **changes)
    return pretrained.read_spec(folder)


def spec_of_a_run(folder):
    written = config.defaults("arm")
    written.model.pretrained = str(folder)
    written.data.update(max_source_len=8, max_target_len=8)
    vocabulary = Vocabulary(16, pad=1, bos=0, eos=2)
    return initialization.new_network_spec(config.freeze(written), vocabulary)


YARN = {"rope_type": "yarn", "rope_theta": 100.0, "original_max_position_embeddings": 8}
YARN |= {"factor": None, "beta_fast": 0, "beta_slow": 0, "mscale": 0, "truncate": None}


@pytest.mark.parametrize(
    ("kind", "made_with", "written"),
    [
        ("gpt2", {"tie_word_embeddings": False}, {"scale_attn_weights": False, "n_inner": None}),
        ("bart", {}, {"scale_embedding": None}),
        ("llama", {"head_dim": 16}, {"rope_parameters": YARN, "rms_norm_eps": 0.0}),
        ("qwen2", {}, {"attention_bias": True, "mlp_bias": True}),  # which Qwen2 does not read
        ("qwen3", {}, {"head_dim": ABSENT}),
        ("t5", {}, {"tie_word_embeddings": None, "scale_decoder_outputs": ABSENT}),
        ("roberta", {}, {"pad_token_id": 1, "layer_norm_eps": 0.0}),
        ("modernbert", {}, {"local_attention": 4, "rope_parameters": None, "layer_types": None}),
    ],
)
def test_keys_that_are_zero_null_false_or_absent_are_read_as_transformers_reads_them(
    tmp_path, kind, made_with, written
):
    save_any(tmp_path, kind, **made_with)
    edit(tmp_path / "config.json", **written)
    assert_same_logits(auto_class(kind).from_pretrained(tmp_path), *read(tmp_path))


@pytest.mark.parametrize(
    ("kind", "changes"), [("mistral", {"sliding_window": len(SOURCE + TARGET)}), ("mt5", {})]
)
def test_mistral_and_mt5_give_pytorchs_logits_and_so_do_their_exports(tmp_path, kind, changes):
    peer = save_any(tmp_path / "base", kind, **changes)
    spec, params = read(tmp_path / "base")
    assert_same_logits(peer, spec, params)
    jaxdiff.load(tmp_path / "base").export(tmp_path / "export")
    again = auto_class(kind).from_pretrained(tmp_path / "export")
    assert type(again) is type(peer)
    torch.testing.assert_close(again.state_dict(), peer.state_dict())
    assert pretrained.read_spec(tmp_path / "export") == spec
    assert jaxdiff.load(tmp_path / "export").loaded.metadata.network_spec == spec


@pytest.mark.parametrize(("window", "positions"), [(None, 9000), (12, 12), (ABSENT, 4096)])
def test_mistrals_positions_end_at_its_window(tmp_path, window, positions):
    spec = spec_of(tmp_path, "mistral", sliding_window=window, max_position_embeddings=9000)
    assert spec.positions == positions


@pytest.mark.parametrize("kind", SIZES)
def test_every_size_is_checked_in_a_config_and_in_a_stored_spec(tmp_path, kind):
    spec = spec_of(tmp_path, kind)
    stored = json.loads(json.dumps(networks.spec_to_json(spec)))
    assert networks.spec_from_json(stored) == spec
    written = json.loads((tmp_path / "config.json").read_text())
    assert len(spec.size_keys) >= 5
    for field, key in spec.size_keys.items():
        for value in ("two", -16, 0, 10**9, 2.5, True, [2]):
            (tmp_path / "config.json").write_text(json.dumps(written | {key: value}))
            with pytest.raises(UserError, match=f": {key} is .* a whole number"):
                pretrained.read_spec(tmp_path)
            with pytest.raises(UserError, match=f"^{field} is .* a whole number"):
                networks.spec_from_json(stored | {field: value})


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("gpt2", "n_layer", 1_000_000),
        ("gpt2", "n_head", 3),
        ("gpt2", "n_inner", 0),
        ("gpt2", "model_type", ["gpt2"]),
        ("bart", "d_model", 15),
        ("bert", "num_attention_heads", 3),
        ("bert", "layer_norm_eps", float("nan")),
        ("roberta", "pad_token_id", None),
        ("roberta", "pad_token_id", 31),
        ("llama", "num_key_value_heads", 3),
        ("llama", "head_dim", 3),
        ("llama", "rms_norm_eps", "1e-6"),
        ("llama", "tie_word_embeddings", "false"),
        ("llama", "rope_scaling", "linear"),
        ("llama", "is_causal", False),
        ("mistral", "sliding_window", 0),
        ("t5", "relative_attention_max_distance", 4),
        ("modernbert", "num_attention_heads", 16),
        ("modernbert", "layer_types", ["full_attention"]),
    ],
)
def test_a_value_that_cannot_be_is_refused_by_its_key(tmp_path_factory, kind, key, value):
    with pytest.raises(UserError, match=key):
        spec_of(tmp_path_factory.mktemp("model"), kind, **{key: value})


@pytest.mark.parametrize(
    ("rope", "message"),
    [({"rope_theta": 0}, "rope_theta is 0"), ({"rope_type": "linear"}, "needs the key factor")],
)
def test_rotary_settings_are_checked(tmp_path, rope, message):
    with pytest.raises(UserError, match=message):
        spec_of(tmp_path, "llama", rope_parameters=rope)


@pytest.mark.parametrize("text", ["[]", "null", '"gpt2"'])
def test_a_config_must_be_an_object(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=r"config\.json must hold a JSON object"):
        jaxdiff.load(tmp_path)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    save_any(root / "gpt2", "gpt2")
    save_any(root / "shards", "gpt2", "4kB")
    jaxdiff.load(root / "gpt2").export(root / "export")
    return root


@pytest.fixture
def root(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def test_layers_that_the_weights_lack_are_refused_before_they_are_built(root):
    edit(root / "gpt2/config.json", n_layer=512)
    with pytest.raises(UserError, match="n_layer is 512, but it lacks tensors for more than 1 "):
        jaxdiff.load(root / "gpt2")
    with pytest.raises(UserError, match="n_layer is 512"):
        spec_of_a_run(root / "gpt2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 1_000_000}, "layers is 1000000"),
        ({"layers": 512}, "layers=512, but config.json has 1"),
        ({"vocabulary": 4_000_000}, "vocabulary=4000000"),
        ({"heads": 3}, "width is 16, but must be a multiple of heads"),
        ({"causal": "no"}, "causal is 'no'"),
        ({"depth": 2}, "unknown keys: depth"),
    ],
)
def test_an_exports_stored_network_is_checked(root, change, message):
    marker = root / "export" / hub.EXPORT_MARKER
    edit(marker, network=json.loads(marker.read_text())["network"] | change)
    with pytest.raises(UserError, match=message):
        jaxdiff.load(root / "export")


@pytest.mark.parametrize(("name", "value"), [("gpt2", np.nan), ("export", -np.inf)])
def test_a_weight_that_is_not_finite_is_named(root, name, value):
    path = root / name / "model.safetensors"
    tensors = {key: x.copy() for key, x in safetensors.numpy.load_file(path).items()}
    tensors["transformer.h.0.mlp.c_fc.weight"][-1, -1] = value
    safetensors.numpy.save_file(tensors, path)
    with pytest.raises(UserError, match=r"transformer\.h\.0\.mlp\.c_fc\.weight holds a NaN or an"):
        jaxdiff.load(root / name)


def test_a_checkpoints_weight_that_is_not_finite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "saved_steps", lambda folder: [1])
    monkeypatch.setattr(weights, "read_trained", lambda *_: (1, {"norm.scale": np.array([np.nan])}))
    written = config.defaults("arm")
    written.train.ema_decay = 0.0
    with pytest.raises(UserError, match=r"norm\.scale holds a NaN"):
        weights.read_final(tmp_path, None, config.freeze(written).train)


def test_only_what_an_index_names_is_read(root):
    folder = root / "shards"
    stale = {"transformer.ln_f.bias": np.zeros(16, np.float32)}
    for name in ("model-00009-of-00009", "model.fp16", "adapter_model"):
        safetensors.numpy.save_file(stale, folder / f"{name}.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    jax.tree.map(np.testing.assert_array_equal, read(folder)[1], read(root / "gpt2")[1])


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../gpt2/model.safetensors", "not the name of a file in its own folder"),
        ("{root}/gpt2/model.safetensors", "not the name of a file in its own folder"),
        ("gone.safetensors", "names gone.safetensors, which is missing"),
    ],
)
def test_an_index_must_name_files_of_its_own_folder(root, shard, message):
    path = root / "shards" / INDEX
    names = json.loads(path.read_text())["weight_map"]
    edit(path, weight_map=dict.fromkeys(names, shard.format(root=root)))
    with pytest.raises(UserError, match=message):
        read(root / "shards")


def save_adapter(root, kind, tokens=0, **options):
    """Returns PEFT's model, with the adapter unmerged."""
    base = save_any(root / "base", kind, **({"tie_word_embeddings": True} if tokens else {}))
    base.name_or_path = base.config.name_or_path = str(root / "base")
    if tokens:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=3, **options)).eval()
    disturb(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(root / "adapter")
    return model


PATTERNS = {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"0\.mlp\.(up|gate)_proj": 1}}
TABLES = ["embed_tokens", "lm_head"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("llama", {"tokens": 18, "target_modules": ["q_proj"], "modules_to_save": TABLES}),
        ("gpt2", {"target_modules": ["c_proj", "wte", "lm_head"], "modules_to_save": ["ln_f"]}),
        ("bart", {"target_modules": ["q_proj", "fc1"], "bias": "all"}),
    ],
)
def test_an_adapter_gives_pefts_logits(tmp_path, kind, options):
    peer = save_adapter(tmp_path, kind, **options)
    assert_same_logits(peer, *read(tmp_path / "adapter"))


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapted")
    model = save_adapter(root, "gpt2", fan_in_fan_out=True)
    model.merge_and_unload().save_pretrained(root / "merged")
    return root


def test_an_adapter_opens_and_starts_a_run_as_its_merged_model(adapted):
    _, merged = read(adapted / "merged")
    name = str(adapted / "adapter")
    spec = spec_of_a_run(name)
    for params in (jaxdiff.load(name).params, initialization.new_params(spec, name, 0)):
        for key, expected in merged.items():
            np.testing.assert_allclose(params[key], expected, atol=1e-6)


def test_an_adapters_own_tokenizer_replaces_its_bases(adapted, tmp_path):
    adapter = shutil.copytree(adapted / "adapter", tmp_path / "adapter")
    for name in ("spiece.model", "chat_template.jinja"):
        (adapter / name).write_text("own")
    folder = hub.fetch(str(adapter), hub.TOKENIZER_FILES)
    assert (folder / "chat_template.jinja").read_text() == "own"
    assert hub.has_tokenizer(folder) and not (folder / "tokenizer.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"use_dora": True}, "use_dora=True, which is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"r": 3}, "do not fit the rank r=3"),
        ({"lora_alpha": "8"}, "lora_alpha is '8'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern has"),
        ({"base_model_name_or_path": None}, "must name its base model"),
        ({"base_model_name_or_path": "./no/such/base"}, "which is not a folder here"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(adapted, tmp_path, change, message):
    adapter = shutil.copytree(adapted / "adapter", tmp_path / "adapter")
    edit(adapter / "adapter_config.json", **change)
    with pytest.raises(UserError, match=message):
        read(adapter)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_cannot_change_one_use_of_a_shared_table(tmp_path):
    save_adapter(tmp_path, "bart", target_modules=["q_proj"], modules_to_save=["lm_head"])
    with pytest.raises(UserError, match="changes lm_head, which is not supported"):
        read(tmp_path / "adapter")
