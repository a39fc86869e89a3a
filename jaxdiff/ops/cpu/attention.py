"""The calls of `attend.inc` and `attend_backward.inc`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.types import Mask

ByPosition = Float[Array, "batch length heads depth"]


def attend(
    queries: Float[Array, "batch heads queries depth"],
    keys: Float[Array, "batch shared_heads keys depth"],
    values: Float[Array, "batch shared_heads keys depth"],
    mask: Mask,
    bias: Float[Array, "#batch heads queries keys"] | None = None,
    slots: Int[Array, "batch keys"] | None = None,
) -> Float[Array, "batch queries heads depth"]:
    """Returns softmax(QKᵀ/√depth + bias)·V, reading only visible keys. It has no gradient.

    With `slots` there is one row of keys and values, in which key i of row b is at slots[b, i].
    """
    batch, heads, length, depth = queries.shape
    shape = batch, length, heads, depth
    return _call(shape, queries, keys, values, mask, bias, slots, heads_first=True)


@jax.custom_vjp
def attend_in_training(
    queries: ByPosition, keys: ByPosition, values: ByPosition, mask: Mask
) -> ByPosition:
    """Returns `attend` with a gradient, which stores no weights. Positions come before heads."""
    return _call(queries.shape, queries, keys, values, mask, None, None, heads_first=False)


def _backward(saved: tuple[Array, ...], cotangent: ByPosition) -> tuple[Array | None, ...]:
    *heads, mask = saved
    results = [jax.ShapeDtypeStruct(x.shape, jnp.float32) for x in heads]
    call = jax.ffi.ffi_call("jaxdiff_attend_backward", results, vmap_method="sequential")
    return *call(*heads, mask.astype(jnp.uint8), cotangent), None


attend_in_training.defvjp(lambda *saved: (attend_in_training(*saved), saved), _backward)


def _call(
    shape: tuple[int, ...],
    queries: Array,
    keys: Array,
    values: Array,
    mask: Mask,
    bias: Array | None,
    slots: Array | None,
    heads_first: bool,
) -> ByPosition:
    result = jax.ShapeDtypeStruct(shape, jnp.float32)
    call = jax.ffi.ffi_call("jaxdiff_attend", result, vmap_method="sequential")
    bias = jnp.zeros((0, 0, 0, 0)) if bias is None else bias
    slots = jnp.zeros((0, 0), jnp.int32) if slots is None else slots
    return call(queries, keys, values, mask.astype(jnp.uint8), bias, slots, heads_first=heads_first)
