"""Reads a state dictionary that `torch.save` wrote, without PyTorch.

Some models are published in no other form. The file is a pickle, so only the few names that a state
dictionary needs are looked up, and none of them runs code.
"""

import collections
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _View(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Gives a _View for each tensor."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # of the storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _View(*arguments[:4])
        if module == "torch" and name in _DTYPES:
            return name
        raise pickle.UnpicklingError(f"it holds a {module}.{name}, and only tensors are read")

    def persistent_load(self, storage: tuple[Any, ...]) -> str:
        _, kind, key, *_ = storage
        self.dtypes[key] = np.dtype(_DTYPES[kind])
        return key


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors by name, from either of PyTorch's forms of file."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        views, storages = _read_archive(file) if is_archive else _read_stream(file)
    return {name: _tensor(view, storages[view.storage]) for name, view in views.items()}


def _read_archive(file: IO[bytes]) -> tuple[dict[str, _View], dict[str, np.ndarray]]:
    """Reads the form since PyTorch 1.6: a zip file with a member for each storage."""
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"))
        views = unpickler.load()
        storages = {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
            for key, dtype in unpickler.dtypes.items()
        }
        return views, storages


def _read_stream(file: IO[bytes]) -> tuple[dict[str, _View], dict[str, np.ndarray]]:
    """Reads the older form: five pickles, and then each storage after its length."""
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    views = unpickler.load()
    storages = {}
    for key in _Unpickler(file).load():
        length = int.from_bytes(file.read(8), "little")
        dtype = unpickler.dtypes[key]
        storages[key] = np.frombuffer(file.read(length * dtype.itemsize), dtype)
    return views, storages


def _tensor(view: _View, storage: np.ndarray) -> np.ndarray:
    """Returns the view as an array. NumPy refuses one that reaches past its storage."""
    strides = [stride * storage.itemsize for stride in view.strides]
    return np.ndarray(
        view.shape,
        storage.dtype,
        storage.view(np.uint8).data,
        view.offset * storage.itemsize,
        strides,
    )
