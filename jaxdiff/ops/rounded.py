"""Matrix products of operands rounded to bfloat16, summed in float32, for training on a CPU.

XLA uses a processor's bfloat16 instructions only where both operands lie row by row and the result
is float32. Plain autodiff gives it transposed operands, so the gradients are written out here.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Operand = Float[Array, "_ _"]


def matmul(
    inputs: Float[Array, "*rows inner"], matrix: Operand, transposed: bool = False
) -> Float[Array, "*rows outputs"]:
    """Returns inputs·matrix, or inputs·matrixᵀ."""
    product = _product(inputs.reshape(-1, inputs.shape[-1]), matrix, transposed)
    return product.reshape(*inputs.shape[:-1], product.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _product(left: Operand, right: Operand, transposed: bool) -> Operand:
    if not transposed:
        return _row_by_row(left, right)
    # A transpose is slow, so it falls on the fewest entries: A·Bᵀ = (B·Aᵀ)ᵀ.
    if right.size <= left.size + len(left) * len(right):
        return _row_by_row(left, right.T)
    return _laid_out(_row_by_row(right, left.T)).T


def _forward(
    left: Operand, right: Operand, transposed: bool
) -> tuple[Operand, tuple[Operand, Operand]]:
    return _product(left, right, transposed), (left, right)


def _backward(
    transposed: bool, operands: tuple[Operand, Operand], cotangent: Operand
) -> tuple[Operand, Operand]:
    """For C = A·B, ∂A = ∂C·Bᵀ and ∂B = Aᵀ·∂C."""
    left, right = operands
    of_left = _product(cotangent, right, not transposed)
    of_right = _row_by_row(cotangent.T, left) if transposed else _row_by_row(left.T, cotangent)
    return of_left.astype(left.dtype), of_right.astype(right.dtype)


_product.defvjp(_forward, _backward)


def _row_by_row(left: Operand, right: Operand) -> Operand:
    left = _laid_out(left.astype(jnp.bfloat16))
    right = _laid_out(right.astype(jnp.bfloat16))
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _laid_out(matrix: Operand) -> Operand:
    """Keeps XLA from folding a transpose into the product beside it."""
    return jax.lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)
