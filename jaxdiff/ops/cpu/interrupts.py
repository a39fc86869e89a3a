"""A count that any thread may raise, and that a compiled loop reads between its steps.

So a loop can run long, and still return soon when there is other work. A Python callback could do
the same, but slows a small model's step, and keeps the loop out of the compilation cache.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, UInt32

from jaxdiff.distributed import sharding
from jaxdiff.ops import cpu


def interrupt(mesh: Mesh) -> None:
    """Raises the count, if these devices can read it."""
    _add(mesh, 1)


def count(mesh: Mesh) -> np.uint32 | None:
    """Returns the count, or None if these devices cannot read it. That takes the CPU kernels."""
    return _add(mesh, 0)


def count_after(step: Array) -> UInt32[Array, ""]:
    """Returns the count within a loop. It takes the step only so that it is read at each one."""
    return jax.ffi.ffi_call("jaxdiff_interrupts", jax.ShapeDtypeStruct((), jnp.uint32))(step)


def _add(mesh: Mesh, more: int) -> np.uint32 | None:
    library = cpu.library() if sharding.on_cpu(mesh) else None
    return None if library is None else np.uint32(library.jaxdiff_add_interrupts(more) % 2**32)
