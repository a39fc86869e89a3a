"""A count that any thread may raise, and that a compiled loop reads between its steps.

So a loop can run long, and still return soon when there is other work. A Python callback could do
the same, but slows a small model's step, and keeps the loop out of the compilation cache.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxdiff.ops import cpu


def interrupt() -> None:
    """Raises the count, if the kernels are built."""
    if library := cpu.library():
        library.jaxdiff_add_interrupts(1)


def count() -> np.uint32:
    """Returns the count, which is 0 without the kernels."""
    library = cpu.library()
    return np.uint32(library.jaxdiff_add_interrupts(0) % 2**32 if library else 0)


def count_after(step: Array) -> UInt32[Array, ""]:
    """Returns the count within a loop. It takes the step only so that it is read at each one."""
    return jax.ffi.ffi_call("jaxdiff_interrupts", jax.ShapeDtypeStruct((), jnp.uint32))(step)
