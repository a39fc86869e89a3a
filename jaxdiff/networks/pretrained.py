"""Reads Hugging Face folders. Each network's file says how their tensors map to its weights."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxdiff.errors import UserError, require
from jaxdiff.networks import (
    config_values,
    param_shapes,
    peft,
    weight_files,
    weight_roles,
    with_markov_head,
)
from jaxdiff.networks.base import NETWORKS, NetworkSpec, Tensors
from jaxdiff.utils import model_files
from jaxdiff.utils.limits import MAX_ADDED_TOKENS, NETWORK_SIZES

OWN_TYPE = "jaxdiff"  # the model_type of an export that `transformers` cannot run
DFLASH_TYPE = "dflash"
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")


def model_type(folder: Path) -> str | None:
    """Returns the type in the folder's config.json. A DFlash drafter's names its target there."""
    config = model_files.read_object(folder / "config.json")
    if config.get("architectures") == ["DFlashDraftModel"]:
        return DFLASH_TYPE
    found = config.get("model_type")
    require(isinstance(found, str | None), f"{folder}: model_type is {found!r}, which is no name.")
    return found


def read_spec(folder: Path) -> NetworkSpec:
    """Returns the spec of a model that `transformers` saved, by the network of its type."""
    base, adapter = _parts(folder)
    if adapter:
        return peft.adapted_spec(read_spec(base), adapter)
    readers = {kind.model_type: kind for kind in NETWORKS.values() if kind.model_type}
    found = model_type(folder) or ""
    config = model_files.read_object(folder / "config.json")
    if quantized := config.get("quantization_config"):
        method = quantized.get("quant_method", "") if isinstance(quantized, dict) else ""
        raise UserError(
            f"{folder} holds weights that were quantized{f' by {method}' * bool(method)}, which is "
            "not supported. Name the model that they were made from, and pass quantize=int8."
        )
    for key in _EXPERTS:
        require(not config.get(key), f"{folder} sets {key}, and experts are not supported.")
    require(
        found in readers,
        f"{folder} holds a model of type {found!r}. "
        f"The supported types are: {', '.join(sorted(readers))}.",
    )
    with _naming(folder):
        try:
            spec = readers[found].from_hugging_face(config)
        except KeyError as error:
            raise UserError(f"config.json lacks the key {error}.") from error
        spec.check_sizes(spec.size_keys)
    return spec


def check_depth(folder: Path, spec: NetworkSpec) -> None:
    """Refuses a spec with more layers than the folder's weights, if those are there yet."""
    if names := weight_files.listed(_parts(folder)[0]):
        with _naming(folder):
            _check_depth(spec, names, spec.size_keys)


def read_params(folder: Path, spec: NetworkSpec) -> dict[str, Any]:
    """Returns `mapped_params`, all in memory and in float32."""
    return {name: np.array(x, np.float32) for name, x in mapped_params(folder, spec).items()}


def mapped_params(folder: Path, spec: NetworkSpec, adds_tokens: bool = True) -> dict[str, Any]:
    """Returns the folder's weights, and if it `adds_tokens` rows for the further ones of `spec`.

    They are views of the files, in the files' types, and take no memory until they are copied.
    Only the matrices that a PEFT adapter changes are in memory, and in float32.
    """
    base, adapter = _parts(folder)
    tensors = weight_files.read(base)
    if model_type(folder) == OWN_TYPE:
        config = {"lora_rank": 0} | model_files.read_object(folder / "config.json")
        with _naming(folder):
            rank = config_values.size(config, "lora_rank", "lora_rank")  # Only a drafter has any.
            _check_depth(spec, tensors, {})
        stored = with_markov_head(dataclasses.replace(spec, lora_rank=rank), False)
        named = with_hugging_face_names(tensors)
    else:
        stored = read_spec(folder)
        if adapter:
            tensors = peft.merge(tensors, stored, adapter)
        with _naming(adapter or folder):
            _check_depth(stored, tensors, stored.size_keys)
            _check_same_sizes(spec, stored)
            named = stored.read_hugging_face(dict(tensors))
    params = _match(adapter or folder, named, stored)
    # GPT-2's files may hold the score of a masked key, which is no weight.
    weights = {name: x for name, x in tensors.items() if not name.endswith(".masked_bias")}
    weight_files.require_finite(base, weights)
    if spec.markov_head and (folder / model_files.MARKOV_HEAD).exists():
        params |= _read_markov_head(folder, spec)
    added = spec.vocabulary - stored.vocabulary
    return stored.with_new_tokens(params, added) if added and adds_tokens else params


def with_hugging_face_names(params: Mapping[str, Any]) -> Tensors:
    """Returns the weights with a matrix, a norm's scale and a table all called `weight`."""
    return {_hugging_face_name(name): array for name, array in params.items()}


def of_markov_head(params: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the weights that an export keeps in a file of their own."""
    return {name: x for name, x in params.items() if name.startswith("markov_head.")}


def config_of(spec: NetworkSpec, architecture: str) -> dict[str, Any]:
    """Returns the part of a config.json that names the network and gives its sizes."""
    sizes = {key: getattr(spec, field) for field, key in spec.size_keys.items()}
    return {"model_type": spec.model_type, "architectures": [architecture], **sizes}


def require_supported(config: Mapping[str, Any], **supported: Any) -> None:
    """Refuses a config.json that gives one of these keys another value. Null counts as false."""
    for name, value in supported.items():
        given = config.get(name, value)
        is_off = value is False and given is None
        require(given == value or is_off, f"only {name}={value} is supported.")


def renamed(tensors: Tensors, names: Mapping[str, str], unused: str | None = None) -> Tensors:
    """Replaces each pattern of `names` in turn, and drops the tensors that match `unused`."""

    def rename(name: str) -> str:
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        return name

    kept = (name for name in tensors if not (unused and re.search(unused, name)))
    return {rename(name): tensors[name] for name in kept}


def transposed(spec: NetworkSpec, tensors: Tensors) -> Tensors:
    """Returns the layers' matrices transposed, since PyTorch has them as [outputs, inputs]."""
    matrices = set(map(_hugging_face_name, weight_roles(spec).layer_matrices))
    return {name: x.T if name in matrices else x for name, x in tensors.items()}


def drop_tied_copies(tensors: Tensors, original: str, copies: Iterable[str]) -> None:
    """Keeps one tensor of those that share their values, under the name `original`."""
    for name in copies:
        if name in tensors:
            copy = tensors.pop(name)
            kept = tensors.setdefault(original, copy)
            # The slower comparison leaves a NaN to be reported as one.
            is_same = np.array_equal(copy, kept) or np.array_equal(copy, kept, equal_nan=True)
            require(is_same, f"{name} differs from the embedding that it is tied to.")


def _hugging_face_name(name: str) -> str:
    return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)


@contextlib.contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{folder}: {error}") from error


def _parts(folder: Path) -> tuple[Path, Path | None]:
    """Returns the folder of the model's own weights, and that of any adapter on them."""
    base, adapter = folder / model_files.BASE_LINK, folder / model_files.ADAPTER_LINK
    return (base.resolve(), adapter.resolve()) if adapter.is_symlink() else (folder, None)


def _check_depth(spec: NetworkSpec, names: Iterable[str], keys: Mapping[str, str]) -> None:
    """Refuses layers that the files lack, which would take long to build only to be missed."""
    if spec.kind not in NETWORKS.built_in:
        return
    numbers = {found[1] for name in names if (found := re.search(r"\.(\d+)\.", name))}
    for field in ("layers", "encoder_layers", "decoder_layers"):
        depth = getattr(spec, field, 0)
        require(
            depth <= len(numbers),
            f"{keys.get(field, field)} is {depth}, but it lacks tensors for more than "
            f"{len(numbers)} layers.",
        )


def _check_same_sizes(spec: NetworkSpec, stored: NetworkSpec) -> None:
    """Refuses an export whose spec differs from its config.json, which the tensors match."""
    for field in sorted(NETWORK_SIZES.keys() - {"vocabulary", "lora_rank", "edit_head"}):
        wanted, found = getattr(spec, field, None), getattr(stored, field, None)
        require(wanted == found, f"the network has {field}={wanted}, but config.json has {found}.")
    require(
        0 <= spec.vocabulary - stored.vocabulary <= MAX_ADDED_TOKENS,
        f"the network has vocabulary={spec.vocabulary}, but config.json has {stored.vocabulary}, "
        f"to which at most {MAX_ADDED_TOKENS:,} tokens can be added.",
    )


def _read_markov_head(folder: Path, spec: NetworkSpec) -> Tensors:
    tensors = weight_files.read(folder, (model_files.MARKOV_HEAD,))
    wanted = {name: x.shape for name, x in of_markov_head(param_shapes(spec)).items()}
    require(
        {name: x.shape for name, x in tensors.items()} == wanted,
        f"{folder / model_files.MARKOV_HEAD} does not hold this network's Markov head.",
    )
    weight_files.require_finite(folder, tensors)
    return tensors


def _match(folder: Path, tensors: Tensors, spec: NetworkSpec) -> Tensors:
    """Returns the one tensor of its shape that each weight must have. None may be left over."""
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
