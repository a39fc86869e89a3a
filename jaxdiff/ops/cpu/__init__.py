"""Kernels in C++ for a CPU, which XLA calls from inside its compiled programs.

Each `.inc` file has its call in a Python file beside it. The build is optional.
"""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import jax

from jaxdiff.distributed import sharding

log = logging.getLogger(__name__)

# It lies outside the package, so that a checkout's own folder finds an installed one.
LIBRARY = "_jaxdiff_kernels"
INSTRUCTION_SETS = ("avx512_vnni", "avx512", "avx2", "plain")
_HANDLERS = (
    "project",
    "round_matrix",
    "multiply_rounded",
    "multiply_transposed",
    "attend",
    "attend_backward",
    "normalize",
    "rotate",
    "interrupts",
)
TARGETS = tuple(f"jaxdiff_{handler}" for handler in _HANDLERS)  # as XLA calls them
_MOST_THREADS = 32


def is_built() -> bool:
    """Returns whether there are kernels. The first call loads them, or says that there are none."""
    return library() is not None


def multiplies_int16() -> bool:
    """Returns whether the kernels are built, and this processor has instructions for `int16`."""
    return use() not in (None, "plain")


def use(instruction_set: str = "") -> str | None:
    """Switches to one of INSTRUCTION_SETS or the fastest, and names it, if the CPU has it."""
    loaded = library()
    return None if loaded is None else _start(loaded, instruction_set)


@functools.cache
def library() -> ctypes.CDLL | None:
    """Returns the built library, with its handlers known to XLA."""
    found = importlib.util.find_spec(LIBRARY)
    try:
        if found is None:
            raise OSError("they were not built")
        loaded = ctypes.CDLL(found.origin)
    except OSError as error:
        log.warning(
            "Running on the slower plain path, without the CPU kernels: %s. "
            "Install a C++20 compiler, and then jaxdiff again.",
            error,
        )
        return None
    _start(loaded, "")
    for name in TARGETS:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(loaded, name)), platform="cpu")
    return loaded


def _start(loaded: ctypes.CDLL, instruction_set: str) -> str | None:
    loaded.jaxdiff_start.restype = ctypes.c_char_p
    name = loaded.jaxdiff_start(instruction_set.encode(), _threads())
    return name and name.decode()


def _threads() -> int:
    """Returns the cores that may be used. More threads would spin away a container's quota."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    limits = [int(asked) if asked.isdigit() else _MOST_THREADS, sharding.cpu_cores()]
    return max(1, min(*limits, *cpu_quotas()))


def cpu_quotas(root: Path = Path("/")) -> Iterator[int]:
    """Yields the cores that each of this process's cgroups allows, in version 1 or 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for each in (group, *group.parents):  # A parent's quota holds too.
            folder = root / "sys/fs/cgroup" / controllers / each
            with contextlib.suppress(OSError, ValueError):  # There is none, or it is "max".
                words = " ".join((folder / file).read_text() for file in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota // period
