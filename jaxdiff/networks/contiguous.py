"""A causal decoder whose cache holds the source and the text in consecutive slots.

Slot i then belongs to position i, whatever the source's padding. So one compiled function reads a
source of any length, a chunk at a time, and a later source may start from the same cache.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.networks.composed import Composed
from jaxdiff.ops.attention import Visible, as_mask
from jaxdiff.types import Cache, Hidden, Index, Memory, Positions, SkippingNetwork, Tokens
from jaxdiff.utils import token_rows

CHUNK = 64  # tokens of a source that one call reads


class Unread(NamedTuple):
    """A source whose keys and values `read_chunk` is to put in the cache."""

    source: Tokens
    nothing: Memory  # the encoding of no source


def with_contiguous_cache(net: Any) -> Composed:
    """Returns a network for cached decoding, whose `encode` leaves the work to `read_chunk`."""

    def encode(source: Tokens, dropout: None = None) -> Unread:
        shapes = jax.eval_shape(net.encode, token_rows.empty_like(source))
        return Unread(source, jax.tree.map(jnp.zeros_like, shapes))

    def start_cache(memory: Unread, length: int) -> Cache:
        return net.start_cache(memory.nothing, memory.source.ids.shape[1] + max(length, CHUNK))

    def call(
        memory: Unread,
        ids: Int[Array, "batch length"],
        positions: Positions,
        mask: Visible,
        cache: Cache,
    ) -> tuple[Hidden, Cache]:
        length = memory.source.length
        width = memory.source.ids.shape[1]
        slots = _slots(cache)
        own = as_mask(mask, slots - width)
        own = jnp.broadcast_to(own, (*ids.shape, own.shape[2]))
        of_source = jnp.repeat(own.any(axis=2, keepdims=True), width, axis=2)
        both = jnp.concatenate([of_source, own], axis=2)
        both = jnp.pad(both, ((0, 0), (0, 0), (0, slots + width - both.shape[2])))
        without_padding = jax.vmap(lambda row, x: jax.lax.dynamic_slice_in_dim(row, x, slots, 1))
        visible = without_padding(both, width - length)
        return net(memory.nothing, ids, length[:, None] + positions, visible, cache)

    def extend(
        memory: Unread, cache: Cache, token: Int[Array, "batch"], position: Index
    ) -> tuple[Array, Cache]:
        positions = jnp.reshape(position, (-1, 1))
        mask = jnp.arange(_slots(cache) - memory.source.ids.shape[1]) <= positions[..., None]
        hidden, cache = call(memory, token[:, None], positions, mask, cache)
        return hidden[:, 0], cache

    functions: Any = {"call": call, "encode": encode, "start_cache": start_cache, "extend": extend}
    return dataclasses.replace(Composed.of(net), **functions)


def read_chunk(net: Any, memory: Unread, cache: Cache, start: Int[Array, ""]) -> Cache:
    """Returns the cache with CHUNK more tokens of the source, from `start` on.

    `net` is the network itself, and not what `with_contiguous_cache` made of it.
    """
    source = memory.source
    places = start + jnp.arange(CHUNK)
    wanted = places < source.length[:, None]
    positions = jnp.clip(places, 0, jnp.maximum(source.length[:, None] - 1, 0))
    mask = (jnp.arange(_slots(cache)) <= positions[..., None]) & wanted[..., None]
    if isinstance(net, SkippingNetwork):
        net = net.only(wanted)
    return net(memory.nothing, token_rows.take(source.ids, positions), positions, mask, cache)[1]


def _slots(cache: Cache) -> int:
    return cache[0].keys.shape[2]
