"""What the package computes from its code and a model's description, kept for later processes.

A value serves only the same source files and libraries, and never depends on any weights.
`JAX_ENABLE_COMPILATION_CACHE=false` turns this off, as it does JAX's own cache.
"""

import contextlib
import dataclasses
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax

from jaxdiff.utils.files import atomic, private_cache
from jaxdiff.utils.locks import locked

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "optax")


def is_on() -> bool:
    """Returns whether anything is kept. Of several processes, only one would find its values."""
    flags = jax.config.values
    is_wanted = flags["jax_enable_compilation_cache"] and flags["jax_compilation_cache_dir"]
    return bool(is_wanted) and not (flags["jax_disable_jit"] or jax.distributed.is_initialized())


def described(value: Any) -> str | None:
    """Returns a text that only equal values share, or None if it may hold code that is not ours."""
    if value is None or type(value) in (bool, int, float, str, bytes):
        return repr(value)
    kind = type(value)
    if kind is not tuple and not kind.__module__.startswith("jaxdiff."):
        return None
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, x.name) for x in dataclasses.fields(value) if x.compare)
    parts: list[Any] = list(map(described, value)) if isinstance(value, tuple) else [None]
    return None if None in parts else f"{kind.__module__}.{kind.__qualname__}({', '.join(parts)})"


def kept(key: str, compute: Callable[[], T]) -> T:
    """Returns `compute()`, which must pickle, or what an earlier process got under this key."""
    try:
        name = hashlib.sha256(f"{_PACKAGE} {key}".encode()).hexdigest()[:32]
        path = private_cache("programs") / name
    except OSError:
        return compute()
    # A file that is missing, damaged or of other code is made again, and so replaced.
    with contextlib.suppress(Exception), path.open("rb") as file:
        if pickle.load(file) == _code_version():
            return pickle.load(file)
    value = compute()
    lock = locked(path.parent / ".lock", wait=True)
    with contextlib.suppress(OSError), lock, atomic(path, "wb") as file:
        pickle.dump(_code_version(), file)
        pickle.dump(value, file)
    return value


def memoized(function: Callable[..., T]) -> Callable[..., T]:
    """Decorates a pure function of specs, whose results then outlast the process."""

    @functools.lru_cache(maxsize=32)
    @functools.wraps(function)
    def find(*arguments: Any) -> T:
        key = described((function.__module__, function.__qualname__, *arguments))
        compute = functools.partial(function, *arguments)
        return kept(key, compute) if key and is_on() else compute()

    return find


def _source_stamps() -> list[tuple[str, int, int]]:
    stats = {str(path): path.stat() for path in _PACKAGE.rglob("*.py")}
    return sorted((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items())


_SOURCE = _source_stamps()  # as it was imported, and not as an editor may leave it later


@functools.cache
def _code_version() -> str:
    """Returns a hash that changes with the package's source, and with its libraries."""
    facts = _SOURCE, sys.version, list(map(version, _LIBRARIES))
    return hashlib.sha256(repr(facts).encode()).hexdigest()
