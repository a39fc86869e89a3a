"""Merges a LoRA adapter that the PEFT library saved into its base model's tensors.

A matrix W becomes W + (α/r)·BA, or under rsLoRA (Kalajdzievski, 2023) W + (α/√r)·BA. The adapter's
other tensors, such as those of `modules_to_save`, replace the base's.
"""

import re
from pathlib import Path

import numpy as np
import regex

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.networks import config_values, weight_files
from jaxdiff.networks.base import NetworkSpec, Tensors
from jaxdiff.networks.config_values import Config
from jaxdiff.utils import model_files

_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
_TABLE = re.compile(
    r"\b(embed_tokens|shared|wte|word_embeddings|tok_embeddings|lm_head|decoder)\.(weight|lora_)"
)
_BODY = re.compile(r"^(model|transformer|bert|roberta)\.")  # Some files lack this prefix.
_WRAPPER = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save)(?=\.)")
_PATTERN_SECONDS = 1


def adapted_spec(spec: NetworkSpec, folder: Path) -> NetworkSpec:
    """Returns the spec after the merge. An adapter may untie the head, and add tokens."""
    tensors = _read_tensors(folder)
    changed = {found[1] for found in map(_TABLE.search, tensors) if found}
    if not changed:
        return spec
    rows = [
        len(x)
        for name, x in tensors.items()
        if x.ndim == 2 and _TABLE.search(name) and not _FACTOR.fullmatch(name)
    ]
    untied = spec.untied(changed, max(rows, default=spec.vocabulary))
    if untied is None:
        raise UserError(
            f"The adapter {folder} changes {' and '.join(sorted(changed))}, which is not "
            f"supported for this {spec.kind} model, whose embeddings are shared."
        )
    return untied


def merge(base: Tensors, spec: NetworkSpec, folder: Path) -> Tensors:
    """Returns `base` with the adapter in `folder`. Both are under Hugging Face's names."""
    config = model_files.read_object(folder / model_files.ADAPTER_CONFIG)
    adapter = _read_tensors(folder)
    weight_files.require_finite(folder, adapter)
    merged = dict(base)
    if any(map(_TABLE.search, adapter)):  # A tied table is stored once, under either name.
        stored = [x for name, x in base.items() if _TABLE.search(name)]
        merged = {name: stored[0] for name in spec.table_names if stored} | merged
    names = {_BODY.sub("", name): name for name in merged}

    def in_base(name: str) -> str:
        return names.get(_BODY.sub("", name), name)

    modules = sorted({found[1] for found in map(_FACTOR.fullmatch, adapter) if found})
    merged |= {in_base(name): x for name, x in adapter.items() if not _FACTOR.fullmatch(name)}
    for module in modules:
        name = in_base(f"{module}.weight")
        require(name in merged, f"{folder} adapts {module}, which its base model lacks.")
        try:
            merged[name] = _with_update(merged[name], module, adapter, config, spec)
        except UserError as error:
            raise UserError(f"{folder}: {error}") from error
    return merged


def _read_tensors(folder: Path) -> Tensors:
    """Returns the adapter's tensors, without the names of PEFT's wrappers."""
    return {
        _WRAPPER.sub("", name): tensor
        for name, tensor in weight_files.read(folder, model_files.ADAPTER_WEIGHTS).items()
        if ".original_module." not in name  # what a module of `modules_to_save` replaced
    }


def _with_update(
    weight: np.ndarray, module: str, adapter: Tensors, config: Config, spec: NetworkSpec
) -> np.ndarray:
    is_table = f"{module}.lora_embedding_A" in adapter
    names = [
        f"{module}.lora_embedding_{x}" if is_table else f"{module}.lora_{x}.weight" for x in "AB"
    ]
    require(set(names) <= adapter.keys(), f"it must have both {' and '.join(names)}.")
    a, b = (np.asarray(adapter[name], np.float32) for name in names)
    # As in PEFT, the kind of layer decides, whatever the config's fan_in_fan_out says.
    is_transposed = is_table or (spec.stores_inputs_first and module != "lm_head")
    shape = weight.shape[::-1] if is_transposed else weight.shape
    rank = _setting(config, "r", "rank_pattern", module)
    require(
        rank and (b.shape, a.shape) == ((*shape[:1], rank), (rank, *shape[1:])),
        f"the factors of {module} have shapes {b.shape} and {a.shape}, which do not fit the rank "
        f"r={rank} and the base model's {shape}.",
    )
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (rank**0.5 if config_values.flag(config, "use_rslora") else rank)
    update = (scale * b) @ a
    return np.asarray(weight, np.float32) + (update.T if is_transposed else update)


def _setting(config: Config, key: str, patterns_key: str, module: str) -> float:
    """Returns the value of the first pattern that ends the module's name, or else of `key`."""
    patterns = config_values.section(config, patterns_key)
    for pattern in patterns:
        try:
            is_match = regex.match(rf"(.*\.)?({pattern})$", module, timeout=_PATTERN_SECONDS)
        except (regex.error, TimeoutError) as error:
            raise UserError(f"{patterns_key} has {pattern!r}: {first_line(error)}.") from error
        if is_match:
            return config_values.number(patterns, pattern)
    return config_values.number(config, key, 8)
