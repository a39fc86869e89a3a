"""Matrix products in 16-bit integers, which x86 multiplies faster than float32.

Every 512 inputs of a token, and of an output's weights, share a scale. It gives them a length just
under 2¹⁵, so no sum can overflow. An entry's error is 2·10⁻⁴ of their root mean square, which is
about that of TF32. `round.inc` rounds, and `blocks.inc` multiplies.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiff.ops.cpu.panels import PANEL
from jaxdiff.types import Int16Matrix
from jaxdiff.utils.integers import ceil_divide, round_up

ROUNDED_TOGETHER = 512


def round_matrix(matrix: Float[Array, "_ _"], transposed: bool = False) -> Int16Matrix:
    """Returns a matrix of shape [inputs, outputs], or its transpose, as `matmul` reads it."""
    inputs, outputs = matrix.shape[::-1] if transposed else matrix.shape
    panels = ceil_divide(outputs, PANEL)
    results = (
        jax.ShapeDtypeStruct((2 * panels, round_up(inputs, 64) // 2, PANEL // 2), jnp.uint32),
        jax.ShapeDtypeStruct((panels, ceil_divide(inputs, ROUNDED_TOGETHER), PANEL), jnp.float32),
    )
    call = jax.ffi.ffi_call("jaxdiff_round_matrix", results, vmap_method="sequential")
    pairs, scales = call(matrix.astype(jnp.float32), transposed=transposed)
    return Int16Matrix(pairs, scales, outputs)


def matmul(
    inputs: Float[Array, "*rows inputs"], matrix: Int16Matrix
) -> Float[Array, "*rows outputs"]:
    """Returns inputs·matrix. A row of zeros, such as padding's gradient, costs nothing."""
    tokens = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    result = jax.ShapeDtypeStruct((len(tokens), matrix.outputs), jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_multiply_rounded", result, vmap_method="sequential")
    return call(tokens, matrix.pairs, matrix.scales).reshape(*inputs.shape[:-1], matrix.outputs)


def transposed_matmul(
    left: Float[Array, "tokens inputs"], right: Float[Array, "tokens outputs"]
) -> Float[Array, "inputs outputs"]:
    """Returns leftᵀ·right, as for a matrix's gradient."""
    result = jax.ShapeDtypeStruct((left.shape[1], right.shape[1]), jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_multiply_transposed", result, vmap_method="sequential")
    return call(*jax.tree.leaves([round_matrix(left), round_matrix(right)]))
