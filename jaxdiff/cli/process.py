"""Settings that reach past this package.

The command line makes them. Python gets the cache alone.
"""

import atexit
import ctypes
import gc
import os
import platform

from jaxdiff.distributed import hardware

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def tune_process() -> None:
    """Keeps freed memory for reuse, and gives JAX a compilation cache unless it has one."""
    _reuse_freed_memory()
    _collect_garbage_seldom()
    hardware.use_compilation_cache()
    # Without PyTorch, importing transformers says that no model will work.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def share_freed_memory() -> None:
    """Gives all threads one heap.

    With one each, a server would keep each thread's peak. And such a heap is too small for a
    training step's scratch space, which would be mapped and faulted in anew at each step.
    """
    _set_malloc_option(_M_ARENA_MAX, 1)


def _collect_garbage_seldom() -> None:
    """Makes collections rare, since each walks all the lasting objects that tracing made."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _reuse_freed_memory() -> None:
    """Stops glibc from handing large blocks straight back to the kernel.

    XLA's CPU runtime allocates its scratch space anew for each call, so every step would fault all
    of it in again.
    """
    _set_malloc_option(_M_TOP_PAD, 128 << 20)
    _set_malloc_option(_M_MMAP_MAX, 0)
    _set_malloc_option(_M_TRIM_THRESHOLD, -1)


def _set_malloc_option(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
