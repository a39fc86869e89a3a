"""The call of `attend.inc`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiff.types import Mask


def attend(
    queries: Float[Array, "batch heads queries depth"],
    keys: Float[Array, "batch shared_heads keys depth"],
    values: Float[Array, "batch shared_heads keys depth"],
    mask: Mask,
    bias: Float[Array, "#batch heads queries keys"] | None = None,
) -> Float[Array, "batch queries heads depth"]:
    """softmax(QKᵀ/√depth + bias)·V, reading only the keys that are visible. It has no gradient."""
    batch, heads, length, depth = queries.shape
    result = jax.ShapeDtypeStruct((batch, length, heads, depth), jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_attend", result, vmap_method="sequential")
    bias = jnp.zeros((0, 0, 0, 0)) if bias is None else bias
    return call(queries, keys, values, mask.astype(jnp.uint8), bias)
