"""Matrix products of operands that are rounded to 16 bits, for training on a CPU.

The type is `int16`, through `ops.cpu.int16`, or on a processor with AMX `bfloat16`. Either way the
result is float32, and the gradients are products of the same kind.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiff.ops.cpu import int16
from jaxdiff.ops.cpu.panels import PANEL
from jaxdiff.types import Frozen

Operand = Float[Array, "_ _"]


def matmul(
    inputs: Float[Array, "*rows inner"], matrix: Operand, dtype: str, transposed: bool = False
) -> Float[Array, "*rows outputs"]:
    """Returns inputs·matrix, or inputs·matrixᵀ."""
    product = _product(inputs.reshape(-1, inputs.shape[-1]), matrix, dtype, transposed)
    return product.reshape(*inputs.shape[:-1], product.shape[1])


def freeze(matrix: Operand, transposed: bool = False) -> Frozen:
    """Returns a matrix of shape [inputs, outputs], or its transpose, for `frozen_matmul`."""
    forward = int16.round_matrix(matrix, transposed)
    return Frozen(forward, backward=int16.round_matrix(matrix, not transposed))


@jax.custom_vjp
def frozen_matmul(
    inputs: Float[Array, "*rows inputs"], matrix: Frozen
) -> Float[Array, "*rows outputs"]:
    """Returns inputs·matrix, which has a gradient at the inputs alone."""
    return int16.matmul(inputs, matrix.forward)


frozen_matmul.defvjp(
    lambda inputs, matrix: (frozen_matmul(inputs, matrix), matrix.backward),
    lambda backward, cotangent: (int16.matmul(cotangent, backward), None),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _product(left: Operand, right: Operand, dtype: str, transposed: bool) -> Operand:
    if dtype == "int16":
        return int16.matmul(left, int16.round_matrix(right, transposed))
    if not transposed:
        return _in_bfloat16(left, right)
    # A transpose is slow, so it falls on the fewest entries: A·Bᵀ = (B·Aᵀ)ᵀ.
    if right.size <= left.size + len(left) * len(right):
        return _in_bfloat16(left, right.T)
    return _laid_out(_in_bfloat16(right, left.T)).T


def _forward(
    left: Operand, right: Operand, dtype: str, transposed: bool
) -> tuple[Operand, tuple[Operand, Operand]]:
    return _product(left, right, dtype, transposed), (left, right)


def _backward(
    dtype: str, transposed: bool, operands: tuple[Operand, Operand], cotangent: Operand
) -> tuple[Operand, Operand]:
    """Returns ∂A = ∂C·Bᵀ and ∂B = Aᵀ·∂C, for C = A·B."""
    left, right = operands
    of_left = _product(cotangent, right, dtype, not transposed)
    first, second = (cotangent, left) if transposed else (left, cotangent)
    if dtype == "bfloat16":
        of_right = _in_bfloat16(first.T, second)
    elif second.shape[1] < PANEL:  # An adapter's few columns would not fill a panel.
        of_right = int16.transposed_matmul(second, first).T
    else:
        of_right = int16.transposed_matmul(first, second)
    return of_left.astype(left.dtype), of_right.astype(right.dtype)


_product.defvjp(_forward, _backward)


def _in_bfloat16(left: Operand, right: Operand) -> Operand:
    """Returns left·right. XLA uses AMX only for operands by rows, and a result in float32."""
    left = _laid_out(left.astype(jnp.bfloat16))
    right = _laid_out(right.astype(jnp.bfloat16))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _laid_out(matrix: Operand) -> Operand:
    """Keeps XLA from folding a transpose into the product beside it."""
    return jax.lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)
