"""Multi-head attention, with heads before positions: the layout that needs no transposes in a sampling loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Heads = Float[Array, "batch heads length depth"]
Mask = Bool[Array, "#batch #queries keys"]


class Prefix(NamedTuple):
    """A row's first `length` keys are visible. It is the one kind of mask that cuDNN takes at full speed."""

    length: Int[Array, "batch"]
    causal: bool = False


Visible = Mask | Prefix


class KeysValues(NamedTuple):
    keys: Heads
    values: Heads

    def write(self, new: "KeysValues", position: Int[Array, ""] | int) -> "KeysValues":
        return jax.tree.map(
            functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=position, axis=2), self, new
        )


def split_heads(x: Float[Array, "batch length width"], heads: int) -> Heads:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def attend(
    queries: Heads,
    context: KeysValues,
    visible: Visible,
    drop: Callable[[Array], Array] = lambda weights: weights,
    cudnn: bool = False,
) -> Float[Array, "batch queries width"]:
    """softmax(QKᵀ/√depth)·V over the visible keys. `cudnn` fuses it for several queries, and has no dropout."""
    if cudnn and queries.shape[2] > 1:
        return _fused(queries, context, visible)
    if isinstance(visible, Prefix):
        visible = visibility(jnp.arange(context.keys.shape[2]) < visible.length[:, None], visible.causal)
    queries = queries * queries.shape[-1] ** -0.5
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries, context.keys, preferred_element_type=jnp.float32)
    weights = drop(jax.nn.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min)))
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(context.values.dtype), context.values)
    return jax.lax.collapse(mixed.swapaxes(1, 2), 2)


def visibility(used: Bool[Array, "batch length"], causal: bool) -> Mask:
    return used[:, None] & jnp.tri(used.shape[1], dtype=bool) if causal else used[:, None]


def _fused(queries: Heads, context: KeysValues, visible: Visible) -> Float[Array, "batch queries width"]:
    def even(x: Heads) -> Float[Array, "batch length heads depth"]:  # cuDNN has no gradient at odd lengths.
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, x.shape[2] % 2), (0, 0), (0, 0)))

    batch, _, asking, _ = queries.shape
    keys = context.keys.shape[2]
    if not keys:
        return jnp.zeros_like(jax.lax.collapse(queries.swapaxes(1, 2), 2))
    masking: dict[str, Any]
    if isinstance(visible, Prefix):
        masking = {"is_causal": visible.causal, "key_value_seq_lengths": visible.length.astype(jnp.int32)}
    else:  # cuDNN broadcasts a mask over the heads only.
        mask = jnp.pad(jnp.broadcast_to(visible, (batch, asking, keys)), ((0, 0), (0, 0), (0, keys % 2)))
        masking = {"mask": jnp.pad(mask, ((0, 0), (0, asking % 2), (0, 0)), mode="edge")[:, None]}
    mixed = jax.nn.dot_product_attention(*map(even, (queries, *context)), **masking, implementation="cudnn")
    return jax.lax.collapse(mixed[:, :asking], 2)
