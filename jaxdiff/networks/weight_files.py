"""Reads the tensors of a Hugging Face folder, from the files that `transformers` reads."""

import json
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import safe_open

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.networks import torch_file
from jaxdiff.networks.base import Tensors
from jaxdiff.utils import model_files

_CHUNK = 2**20  # values that are checked at a time
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16},
    **{"I64": np.int64, "I32": np.int32, "U8": np.uint8, "BOOL": np.bool_},
}


def read(folder: Path, names: tuple[str, ...] = model_files.WEIGHTS) -> Tensors:
    """Returns the folder's tensors. Of shards, it takes only what their index names."""
    path = model_files.find(folder, names)
    if path is None:
        raise UserError(f"{folder} has no {' or '.join(names)}.")
    if not model_files.is_index(path):
        return _read_file(path)
    index = model_files.read_index(path)
    files = {}
    for shard in sorted(set(index.values())):
        require((folder / shard).is_file(), f"{path} names {shard}, which is missing.")
        files[shard] = _read_file(folder / shard)
    for name, shard in index.items():
        require(name in files[shard], f"{folder / shard} lacks {name}, which its index puts there.")
    return {name: files[shard][name] for name, shard in index.items()}


def listed(folder: Path) -> list[str]:
    """Returns the names of the folder's tensors, or none if only reading them all would tell."""
    path = model_files.find(folder)
    if path is None or path.suffix == ".bin":
        return []
    return list(model_files.read_index(path) if model_files.is_index(path) else _read_file(path))


def require_finite(folder: Path, tensors: Mapping[str, Any]) -> None:
    """Refuses a tensor that in float32 holds a NaN or an infinity, which would spoil every text."""
    for name, tensor in tensors.items():
        values = np.asarray(tensor).ravel("K")
        for start in range(0, values.size, _CHUNK):
            with np.errstate(over="ignore"):
                chunk = values[start : start + _CHUNK].astype(np.float32, copy=False)
            require(np.isfinite(chunk).all(), f"{folder}: {name} holds a NaN or an infinite value.")
        release(values)


def is_mapped(tensor: Any) -> bool:
    """Returns whether it is a view of a file."""
    return _file_of(tensor) is not None


def release(tensor: np.ndarray) -> None:
    """Gives back the memory that reading a mapped tensor took. It can still be read."""
    mapped = _file_of(tensor)
    if mapped is not None and isinstance(mapped.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        mapped.base.madvise(mmap.MADV_DONTNEED)


def stamps(tensors: Iterable[np.ndarray]) -> dict[str, os.stat_result]:
    """Returns the state of each file that the tensors are mapped from."""
    paths = {str(mapped.filename) for mapped in map(_file_of, tensors) if mapped is not None}
    return {path: os.stat(path) for path in paths}


def require_unchanged(files: Mapping[str, os.stat_result]) -> None:
    """Refuses a file that was written over. A local disk keeps one that was deleted or replaced."""
    for path, before in files.items():
        now = os.stat(path) if os.path.exists(path) else before
        require(
            not os.path.samestat(now, before)
            or (now.st_size, now.st_mtime_ns) == (before.st_size, before.st_mtime_ns),
            f"{path} was written over after the model was opened. Open the model again.",
        )


def _file_of(tensor: Any) -> np.memmap | None:
    while isinstance(tensor, np.ndarray) and not isinstance(tensor.base, mmap.mmap):
        tensor = tensor.base
    return tensor if isinstance(tensor, np.memmap) else None


def _read_file(path: Path) -> Tensors:
    try:
        return dict(_mapped(path)) if path.suffix == ".safetensors" else torch_file.read(path)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle may raise anything.
        raise UserError(f"{path} is damaged or cannot be read: {first_line(error)}") from error


def _mapped(path: Path) -> Iterable[tuple[str, np.ndarray]]:
    """Yields views of the file's tensors. `safetensors` checks it, but would copy each."""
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
