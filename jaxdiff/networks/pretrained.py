"""Hugging Face's weights files as this package's weights."""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.networks import Params, Spec, param_shapes, torch_file
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.utils.files import read_json

OWN_TYPE = "jaxdiff"  # the model_type of an export that `transformers` cannot run
_TIED_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")


def bart_spec(folder: Path, causal: bool) -> BartSpec:
    config = _read_config(folder, "bart", activation_function="gelu", tie_word_embeddings=True)
    for size in ("attention_heads", "ffn_dim"):
        require(
            config[f"encoder_{size}"] == config[f"decoder_{size}"],
            f"{folder}: encoder_{size} and decoder_{size} differ, which is not supported.",
        )
    return BartSpec(
        vocabulary=config["vocab_size"],
        width=config["d_model"],
        heads=config["encoder_attention_heads"],
        hidden_width=config["encoder_ffn_dim"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        positions=config["max_position_embeddings"],
        causal=causal,
        scale_embedding=config.get("scale_embedding", False),
    )


def bart_params(folder: Path, spec: BartSpec) -> Params:
    """Those that the file has, and rows for the tokens by which `spec` has a larger vocabulary."""
    stored = bart_spec(folder, spec.causal)
    tensors = {name.removeprefix("model."): tensor for name, tensor in _read_tensors(folder)}
    _drop_tied_copies(folder, tensors, "shared.weight")
    tensors["final_logits_bias"] = tensors.get("final_logits_bias", np.zeros(stored.vocabulary, np.float32)).ravel()
    params, added = _match(folder, tensors, stored, transposed=True), spec.vocabulary - stored.vocabulary
    params["shared.embedding"] = _with_new_tokens(params["shared.embedding"], added)
    params["final_logits_bias"] = np.pad(params["final_logits_bias"], (0, added), mode="mean")
    return params


def _with_new_tokens(table: np.ndarray, count: int) -> np.ndarray:
    """New rows have the mean and covariance of the others, and so logits like theirs.

    At the mean itself a token could never have the largest logit, which matters while the table is frozen.
    """
    mean, some = table.mean(axis=0), table[:: -(-len(table) // 4096)]
    mixture = np.random.RandomState(0).normal(0, len(some) ** -0.5, (count, len(some)))
    return np.concatenate([table, mean + mixture @ (some - mean)], dtype=np.float32)


def model_type(folder: Path) -> str | None:
    require((folder / "config.json").is_file(), f"{folder} has no config.json.")
    return read_json(folder / "config.json").get("model_type")


def read_params(folder: Path, spec: Spec) -> Params:
    if model_type(folder) != OWN_TYPE and not isinstance(spec, RotarySpec):
        return bart_params(folder, spec) if isinstance(spec, BartSpec) else gpt2_params(folder, spec)
    tensors = {stock_name(name): x for name, x in _read_tensors(folder)}
    return _match(folder, tensors, dataclasses.replace(spec, lora_rank=0), transposed=False)


def stock_name(name: str) -> str:
    return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)


def gpt2_spec(folder: Path, causal: bool = True) -> Gpt2Spec:
    supported = {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_by_inverse_layer_idx": False,
    }
    config = _read_config(folder, "gpt2", **supported)
    vocabulary, width, heads, layers = (config[name] for name in ("vocab_size", "n_embd", "n_head", "n_layer"))
    return Gpt2Spec(vocabulary, width, heads, layers, config["n_positions"], causal)


def gpt2_params(folder: Path, spec: Gpt2Spec) -> Params:
    tensors = {
        name.removeprefix("transformer."): tensor
        for name, tensor in _read_tensors(folder)
        if not name.endswith((".attn.bias", ".attn.masked_bias"))  # the causal mask, in older files
    }
    _drop_tied_copies(folder, tensors, "wte.weight")
    stored = gpt2_spec(folder)
    params = _match(folder, tensors, stored, transposed=False)
    params["wte.embedding"] = _with_new_tokens(params["wte.embedding"], spec.vocabulary - stored.vocabulary)
    return params


def _drop_tied_copies(folder: Path, tensors: dict[str, np.ndarray], original: str) -> None:
    for name in _TIED_COPIES:
        if name in tensors:
            copy = tensors.pop(name)
            same = np.array_equal(copy, tensors.setdefault(original, copy))
            require(same, f"{folder}: {name} differs from the embedding that it is tied to.")


def _read_config(folder: Path, wanted: str, **supported: Any) -> dict[str, Any]:
    found = model_type(folder)
    require(found == wanted, f"{folder} holds a model of type {found!r}; a {wanted} model is needed here.")
    config = read_json(folder / "config.json")
    for name, value in supported.items():
        require(config.get(name, value) == value, f"{folder}: only {name}={value} is supported.")
    return config


def _read_tensors(folder: Path) -> Iterable[tuple[str, np.ndarray]]:
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    require(paths, f"{folder} has no model.safetensors or pytorch_model.bin.")
    for path in paths:
        try:
            tensors = _read_safetensors(path) if path.suffix == ".safetensors" else torch_file.read(path).items()
            for name, tensor in tensors:
                yield name, tensor.astype(np.float32, copy=False)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle may raise anything.
            raise UserError(f"{path} is damaged or cannot be read: {first_line(error)}") from error


def _read_safetensors(path: Path) -> Iterable[tuple[str, np.ndarray]]:
    with safe_open(path, framework="numpy") as file:
        for name in file.keys():  # noqa: SIM118 (not iterable)
            yield name, file.get_tensor(name)


def _match(folder: Path, tensors: dict[str, np.ndarray], spec: Spec, transposed: bool) -> dict[str, Any]:
    """Every weight must find exactly one tensor of its shape, and every tensor a weight."""
    shapes = param_shapes(spec)
    stored_name = {name: stock_name(name) for name in shapes}
    wanted = set(stored_name.values())
    for fault, names in (("lacks", wanted - tensors.keys()), ("has unexpected", tensors.keys() - wanted)):
        require(not names, f"{folder} {fault} tensors ({len(names)}): {', '.join(sorted(names)[:5])}.")
    params = {}
    for name, shape in shapes.items():
        tensor = tensors[stored_name[name]]
        params[name] = tensor.T if transposed and name.endswith(".kernel") else tensor
        require(
            params[name].shape == shape.shape,
            f"{folder}: {stored_name[name]} has shape {tensor.shape}, which does not fit config.json.",
        )
    return params
