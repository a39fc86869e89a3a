"""Multi-head attention, with heads before positions: the layout that needs no transposes in a sampling loop."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

Heads = Float[Array, "batch heads length depth"]
Visible = Bool[Array, "#batch #queries keys"]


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
    queries: Heads, context: KeysValues, visible: Visible, drop: Callable[[Array], Array] = lambda weights: weights
) -> Float[Array, "batch queries width"]:
    queries = queries * queries.shape[-1] ** -0.5
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries, context.keys, preferred_element_type=jnp.float32)
    weights = drop(jax.nn.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min)))
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(context.values.dtype), context.values)
    return jax.lax.collapse(mixed.swapaxes(1, 2), 2)


def visibility(used: Bool[Array, "batch length"], causal: bool) -> Visible:
    return used[:, None] & jnp.tri(used.shape[1], dtype=bool) if causal else used[:, None]
