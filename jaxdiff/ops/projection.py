"""y = Wx for sampling, with W in the form that the device reads fastest, or in int8.

In int8, W ≈ diag(s)·Q with a scale for each output, and x ≈ t·q with one for each token, so that
y ≈ t·s ⊙ Qq (Dettmers et al., 2022, without their outliers). No scale is shared between tokens, so
a text does not depend on the rest of its batch.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.ops import tuned
from jaxdiff.types import Matrix

_LARGEST_INT8 = 127


def quantize(vectors: Float[Array, "..."], axis: int = -1) -> tuple[Int[Array, "..."], Array]:
    """Each vector along `axis` in int8, and its scale: that of its largest entry."""
    vectors = vectors.astype(jnp.float32)
    largest = jnp.abs(vectors).max(axis=axis)
    scale = jnp.where(largest > 0, largest / _LARGEST_INT8, 1.0)
    return jnp.round(vectors / jnp.expand_dims(scale, axis)).astype(jnp.int8), scale


def project(inputs: Float[Array, "*rows inputs"], matrix: Matrix) -> Float[Array, "*rows outputs"]:
    """In float32, whatever the type of the products."""
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if sharding.on_cpu():
        multiply = functools.partial(_weights_first, matrix)
        outputs = tuned.by_columns(multiply, tokens, matrix.values.dtype == jnp.float32)
    else:
        outputs = _tokens_first(matrix, tokens)
    return outputs.reshape(*inputs.shape[:-1], len(matrix.values))


def _tokens_first(
    matrix: Matrix, rows: Float[Array, "tokens inputs"]
) -> Float[Array, "tokens outputs"]:
    weights, scale = matrix
    if scale is None:
        return jnp.matmul(rows.astype(weights.dtype), weights.T, preferred_element_type=jnp.float32)
    rows, token_scale = quantize(rows)
    product = jnp.matmul(rows, weights.T, preferred_element_type=jnp.int32)
    return product * token_scale[:, None] * scale


def _weights_first(
    matrix: Matrix, columns: Float[Array, "inputs tokens"]
) -> Float[Array, "outputs tokens"]:
    weights, scale = matrix
    if scale is None:
        columns = columns.astype(weights.dtype)
        return jnp.matmul(weights, columns, preferred_element_type=jnp.float32)
    columns, token_scale = quantize(columns, axis=0)
    product = jnp.matmul(weights, columns, preferred_element_type=jnp.int32)
    return product * token_scale * scale[:, None]
