"""The calls of `rows.inc`. XLA would take several small programs for each, in every layer."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def normalize(
    x: Float[Array, "*rows width"],
    scale: Float[Array, "width"],
    bias: Float[Array, "width"] | None,
    epsilon: float,
    centres: bool,
) -> Float[Array, "*rows width"]:
    """Returns a layer norm if it `centres`, and otherwise an RMS norm. It has no gradient."""
    rows = x.reshape(-1, x.shape[-1])
    result = jax.ShapeDtypeStruct(rows.shape, jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_normalize", result, vmap_method="sequential")
    bias = jnp.zeros(0) if bias is None else bias
    return call(rows, scale, bias, epsilon=np.float32(epsilon), centres=centres).reshape(x.shape)


def rotate(
    x: Float[Array, "batch heads length depth"],
    cos: Float[Array, "#batch length half"],
    sin: Float[Array, "#batch length half"],
) -> Float[Array, "batch heads length depth"]:
    """Rotates coordinates i and i + depth/2 of each head. It has no gradient."""
    result = jax.ShapeDtypeStruct(x.shape, jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_rotate", result, vmap_method="sequential")
    # This undoes the transpose of `split_heads`, which the kernel then makes as it goes.
    return call(x.swapaxes(1, 2), cos, sin)
