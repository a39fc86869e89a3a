"""A causal decoder whose keys and values lie in a pool that all texts share (Kwon et al., 2023).

Each row has a table that gives the pool's slot for each of its positions. So one compiled function
reads a prompt of any length, a chunk at a time, and a later prompt can start from the same slots.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.networks.composed import Composed
from jaxdiff.networks.prefix_lm import EncodedSource
from jaxdiff.ops.attention import KeysValues, Paged, Visible, as_mask
from jaxdiff.types import Hidden, Index, Mask, Positions, SkippingNetwork, Tokens
from jaxdiff.utils import token_rows


class PagedCache(NamedTuple):
    """The pool, and where each row's tokens lie in it."""

    pool: list[KeysValues]  # for each layer, with one row of all the slots
    slots: Int[Array, "batch positions"]


def with_paged_cache(net: Any) -> Composed:
    """Returns a network for cached decoding, whose memory is the prompt as it was given.

    `prefill` reads that. The network starts no cache, and must be handed a PagedCache.
    """

    def call(
        prompt: Tokens,
        ids: Int[Array, "batch length"],
        positions: Positions,
        mask: Visible,
        cache: PagedCache,
    ) -> tuple[Hidden, PagedCache]:
        visible = _after_prompt(prompt, as_mask(mask, _text_slots(prompt, cache)), cache)
        return _read(net, ids, prompt.length[:, None] + positions, visible, cache)

    def extend(
        prompt: Tokens, cache: PagedCache, token: Int[Array, "batch"], position: Index
    ) -> tuple[Array, PagedCache]:
        positions = prompt.length[:, None] + jnp.reshape(position, (-1, 1))
        hidden, cache = _read(net, token[:, None], positions, _causal(positions, cache), cache)
        return hidden[:, 0], cache

    return dataclasses.replace(
        Composed.of(net),
        call=call,
        extend=extend,
        encode=lambda prompt, dropout=None: prompt,
        start_cache=lambda prompt, length: None,
    )


def prefill(net: Any, chunks: Tokens, start: Int[Array, "chunks"], cache: PagedCache) -> PagedCache:
    """Returns the cache with these chunks of prompts, each from its position `start` on.

    A layer writes all of their keys before it reads any, so one prompt may have several chunks.
    `net` is the network itself, and not what `with_paged_cache` made of it.
    """
    wanted = token_rows.in_use(chunks)
    last = jnp.maximum(chunks.length[:, None] - 1, 0)
    positions = start[:, None] + jnp.minimum(jnp.arange(chunks.ids.shape[1]), last)
    visible = _causal(positions, cache) & wanted[..., None]
    if isinstance(net, SkippingNetwork):
        net = net.only(wanted)
    return _read(net, chunks.ids, positions, visible, cache)[1]


def _read(
    net: Any, ids: Array, positions: Positions, visible: Mask, cache: PagedCache
) -> tuple[Hidden, PagedCache]:
    """Calls the network on tokens whose positions count from the prompt's first."""
    no_source = EncodedSource(token_rows.empty_like(token_rows.whole(ids)), [])
    layers = [Paged(*layer, cache.slots) for layer in cache.pool]
    hidden, layers = net(no_source, ids, positions, visible, layers)
    return hidden, cache._replace(pool=[KeysValues(x.keys, x.values) for x in layers])


def _causal(positions: Positions, cache: PagedCache) -> Mask:
    return jnp.arange(cache.slots.shape[1]) <= positions[..., None]


def _text_slots(prompt: Tokens, cache: PagedCache) -> int:
    return cache.slots.shape[1] - prompt.ids.shape[1]


def _after_prompt(prompt: Tokens, of_text: Mask, cache: PagedCache) -> Mask:
    """Returns the mask over the prompt and the text. A token that sees no text sees nothing."""
    batch, width = prompt.ids.shape
    total = cache.slots.shape[1]
    of_text = jnp.broadcast_to(of_text, (batch, *of_text.shape[1:]))
    of_prompt = jnp.repeat(of_text.any(axis=2, keepdims=True), width, axis=2)
    both = jnp.concatenate([of_prompt, of_text], axis=2)
    both = jnp.pad(both, ((0, 0), (0, 0), (0, max(total - of_text.shape[2], 0))))
    without_padding = jax.vmap(lambda row, at: jax.lax.dynamic_slice_in_dim(row, at, total, 1))
    return without_padding(both, width - prompt.length)
