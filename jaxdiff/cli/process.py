"""Settings that reach past this package.

The command line makes them, and the Python interface leaves them alone.
"""

import ctypes
import platform

import jax

from jaxdiff.utils.files import cache_folder

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def tune_process() -> None:
    """Keeps freed memory for reuse, and gives JAX a compilation cache unless it has one."""
    _reuse_freed_memory()
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))


def _reuse_freed_memory() -> None:
    """Stops glibc from handing large blocks straight back to the kernel.

    XLA's CPU runtime allocates its scratch space anew for each call, so every step would fault all
    of it in again.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TOP_PAD, 128 << 20), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
