"""Reads Hugging Face folders. Each network's file says how their tensors map to its weights."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.networks import param_shapes, torch_file, weight_roles
from jaxdiff.networks.base import NETWORKS, NetworkSpec, Tensors
from jaxdiff.utils.files import read_json

OWN_TYPE = "jaxdiff"  # the model_type of an export that `transformers` cannot run
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16},
    **{"I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": np.bool_},
}


def model_type(folder: Path) -> str | None:
    """As the folder's config.json gives it."""
    require((folder / "config.json").is_file(), f"{folder} has no config.json.")
    return read_json(folder / "config.json").get("model_type")


def read_spec(folder: Path) -> NetworkSpec:
    """The spec of a model that `transformers` saved, from the network that reads its type."""
    readers = {kind.model_type: kind for kind in NETWORKS.values() if kind.model_type}
    found = model_type(folder) or ""
    require(
        found in readers,
        f"{folder} holds a model of type {found!r}. "
        f"The supported types are: {', '.join(sorted(readers))}.",
    )
    config = read_json(folder / "config.json")
    with _naming(folder):
        try:
            return readers[found].from_hugging_face(config)
        except KeyError as error:
            raise UserError(f"config.json lacks the key {error}.") from error


def read_params(folder: Path, spec: NetworkSpec) -> dict[str, Any]:
    """`mapped_params`, all in memory and in float32."""
    return {name: np.array(x, np.float32) for name, x in mapped_params(folder, spec).items()}


def mapped_params(folder: Path, spec: NetworkSpec) -> dict[str, Any]:
    """The weights that the folder has, with rows for any tokens that `spec` has beyond those.

    They are views of the files, in the files' types, and take no memory until they are copied.
    """
    tensors = dict(_read_tensors(folder))
    if model_type(folder) == OWN_TYPE:
        rank = read_json(folder / "config.json").get("lora_rank", 0)  # Only a drafter has any.
        with_its_adapters = dataclasses.replace(spec, lora_rank=rank)
        return _match(folder, with_hugging_face_names(tensors), with_its_adapters)
    stored = read_spec(folder)
    with _naming(folder):
        tensors = stored.read_hugging_face(tensors)
    params = _match(folder, tensors, stored)
    added = spec.vocabulary - stored.vocabulary
    return stored.with_new_tokens(params, added) if added else params


def with_hugging_face_names(params: Mapping[str, Any]) -> Tensors:
    """PyTorch calls a matrix, a norm's scale and a table all `weight`."""
    return {_hugging_face_name(name): array for name, array in params.items()}


def require_supported(config: Mapping[str, Any], **supported: Any) -> None:
    """Refuses a config.json that gives one of these keys another value."""
    for name, value in supported.items():
        require(config.get(name, value) == value, f"only {name}={value} is supported.")


def renamed(tensors: Tensors, names: Mapping[str, str], unused: str | None = None) -> Tensors:
    """Replaces each pattern of `names` in turn, and drops the tensors that match `unused`."""

    def rename(name: str) -> str:
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        return name

    kept = (name for name in tensors if not (unused and re.search(unused, name)))
    return {rename(name): tensors[name] for name in kept}


def transposed(spec: NetworkSpec, tensors: Tensors) -> Tensors:
    """PyTorch stores a layer's matrix as [outputs, inputs]."""
    matrices = set(map(_hugging_face_name, weight_roles(spec).layer_matrices))
    return {name: x.T if name in matrices else x for name, x in tensors.items()}


def drop_tied_copies(tensors: Tensors, original: str, copies: Iterable[str]) -> None:
    """Keeps one tensor of those that share their values, under the name `original`."""
    for name in copies:
        if name in tensors:
            copy = tensors.pop(name)
            is_same = np.array_equal(copy, tensors.setdefault(original, copy))
            require(is_same, f"{name} differs from the embedding that it is tied to.")


def with_new_rows(table: np.ndarray, count: int) -> np.ndarray:
    """New rows have the mean and covariance of the others, and so logits like theirs.

    At the mean itself a token could never have the largest logit while the table is frozen.
    """
    table = np.asarray(table, np.float32)
    mean = table.mean(axis=0)
    some = table[:: -(-len(table) // 4096)]
    mixture = np.random.RandomState(0).normal(0, len(some) ** -0.5, (count, len(some)))
    return np.concatenate([table, mean + mixture @ (some - mean)], dtype=np.float32)


def with_new_biases(biases: np.ndarray, count: int) -> np.ndarray:
    """The logits' biases, with their mean for each new token."""
    return np.pad(np.asarray(biases, np.float32), (0, count), mode="mean")


def _hugging_face_name(name: str) -> str:
    return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{folder}: {error}") from error


def _read_tensors(folder: Path) -> Iterable[tuple[str, np.ndarray]]:
    paths = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    require(paths, f"{folder} has no model.safetensors or pytorch_model.bin.")
    for path in paths:
        try:
            yield from torch_file.read(path).items() if path.suffix == ".bin" else _mapped(path)
        except MemoryError:
            raise
        except Exception as error:  # A damaged pickle may raise anything.
            raise UserError(f"{path} is damaged or cannot be read: {first_line(error)}") from error


def _mapped(path: Path) -> Iterable[tuple[str, np.ndarray]]:
    """`safetensors` checks the file, but would copy each tensor that it gave."""
    with safe_open(path, framework="numpy") as file:
        names = file.keys()
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:start].tobytes())
    for name in names:
        entry = header[name]
        require(entry["dtype"] in _SAFETENSORS_TYPES, f"{name} is of type {entry['dtype']}.")
        data = content[start:][slice(*entry["data_offsets"])]
        yield name, data.view(_SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])


def _match(folder: Path, tensors: Tensors, spec: NetworkSpec) -> Tensors:
    """Every weight must find exactly one tensor of its shape, and every tensor a weight."""
    shapes = param_shapes(spec)
    wanted = set(map(_hugging_face_name, shapes))
    faults = {"lacks": wanted - tensors.keys(), "has unexpected": tensors.keys() - wanted}
    for fault, names in faults.items():
        listed = ", ".join(sorted(names)[:5])
        require(not names, f"{folder} {fault} tensors ({len(names)}): {listed}.")
    params = {name: tensors[_hugging_face_name(name)] for name in shapes}
    for name, tensor in params.items():
        require(
            tensor.shape == shapes[name].shape,
            f"{folder}: {_hugging_face_name(name)} is read as {tensor.shape}, but by config.json "
            f"it must be {shapes[name].shape}.",
        )
    return params
