"""y = Wx for sampling, with W in the form that the device reads fastest, or in int8.

In int8, W ≈ diag(s)·Q with a scale for each output, and x ≈ t·q with one for each token, so that
y ≈ t·s ⊙ Qq (Dettmers et al., 2022, without their outliers). No scale is shared between tokens, so
a text does not depend on the rest of its batch.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.ops import tuned
from jaxdiff.types import Matrix

_LARGEST_INT8 = 127


def quantize(rows: Float[Array, "*rows width"]) -> tuple[Int[Array, "*rows width"], Array]:
    """Each row in int8, and its scale: that of its largest entry."""
    rows = rows.astype(jnp.float32)
    largest = jnp.abs(rows).max(axis=-1)
    scale = jnp.where(largest > 0, largest / _LARGEST_INT8, 1.0)
    return jnp.round(rows / scale[..., None]).astype(jnp.int8), scale


def project(inputs: Float[Array, "*rows inputs"], matrix: Matrix) -> Float[Array, "*rows outputs"]:
    """In float32, whatever the type of the products."""
    tokens = inputs.reshape(-1, inputs.shape[-1])
    if matrix.scale is None:
        outputs = _multiply(matrix.values, tokens.astype(matrix.values.dtype), jnp.float32)
    else:
        tokens, token_scale = quantize(tokens)
        outputs = _multiply(matrix.values, tokens, jnp.int32) * token_scale[:, None] * matrix.scale
    return outputs.reshape(*inputs.shape[:-1], len(matrix.values))


def _multiply(weights: Array, tokens: Array, result_type: type) -> Array:
    if sharding.on_cpu():
        return tuned.weights_first(weights, tokens, result_type)
    return jnp.matmul(tokens, weights.T, preferred_element_type=result_type)
