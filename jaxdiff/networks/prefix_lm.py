"""For the networks that read the source, its padding and the target as one sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.ops.attention import KeysValues, Mask, Prefix, Visible, visibility
from jaxdiff.types import Tokens
from jaxdiff.utils import token_rows

Positions = Int[Array, "batch length"]


def source_positions(source: Tokens) -> Positions:
    return jnp.broadcast_to(jnp.arange(source.ids.shape[1]), source.ids.shape)


def layout(source: Tokens, target: Tokens, causal: bool) -> tuple[Positions, Visible]:
    """The target's positions go on from the source's last token."""
    following = source.length[:, None] + jnp.arange(target.ids.shape[1])
    used = jnp.concatenate([token_rows.in_use(source), token_rows.in_use(target)], axis=1)
    visible = visibility(used, causal) if source.ids.shape[1] else Prefix(target.length, causal)
    return jnp.concatenate([source_positions(source), following], axis=1), visible


def with_room(layers: list[KeysValues], length: int) -> list[KeysValues]:
    return jax.tree.map(lambda array: jnp.pad(array, ((0, 0), (0, 0), (0, length), (0, 0))), layers)


def visible_in_cache(source: Tokens, cache: list[KeysValues], position: Int[Array, ""]) -> Mask:
    slot, start = jnp.arange(cache[0].keys.shape[2]), source.ids.shape[1]
    return ((slot < source.length[:, None]) | ((slot >= start) & (slot <= start + position)))[:, None]


def forward_flops(width: int, layers: int, vocabulary: int, source: float, target: float) -> float:
    """Of the matrix products, for one example of these lengths."""
    length = source + target
    return 2 * width * (layers * length * (12 * width + 2 * length) + target * vocabulary)
