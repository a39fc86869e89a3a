"""One pass of the network for the block that is being unmasked, with or without a KV cache.

The network reads a lead and then the canvas. A published model's lead is its prompt. That of our
own `mdm` is `<s>`, and its source is in the memory.
"""

from typing import Literal, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion.mask_groups import reading_windows
from jaxdiff.types import Cache, Canvas, Hidden, Memory, Network, SkippingNetwork, Tokens
from jaxdiff.utils import token_rows

Column = Int[Array, "batch 1"]
Flags = Bool[Array, "batch 1"]
Places = Int[Array, "batch length"]  # in the sequence, and so counted from the lead's first token

# Under full attention: no cache, or one of Fast-dLLM's approximate ones (Wu et al., 2025).
# With an exact cache: attention that is causal over blocks, or that of `diffusion.blocks`.
Mode = Literal["none", "prefix", "dual", "block_causal", "causal"]


class BlockReader(NamedTuple):
    """A network with its prompts, and where their blocks lie."""

    net: Network
    memory: Memory
    lead: Tokens
    length: Column  # of the canvas, as far as the network sees it
    offset: Column  # how many of the lead's tokens share the canvas's first block
    width: int  # of the canvas, with its padding
    size: int  # of a block
    shifted: bool  # whether a token is predicted at the place before it
    mode: Mode
    is_joint: bool  # whether the lead is the prompt

    @property
    def is_exact(self) -> bool:
        """Whether no token sees a later block, so that finished blocks are cached exactly."""
        return self.mode in ("block_causal", "causal")

    @property
    def is_approximate(self) -> bool:
        """Whether each block's first pass must be `read_all`, to refresh the cache."""
        return self.mode in ("prefix", "dual")

    def first_cache(self) -> Cache:
        """Returns the cache before the first pass. An exact one holds the lead."""
        if self.mode == "none":
            return None
        lead_width = self.lead.ids.shape[1]
        cache = self.net.start_cache(self.memory, lead_width + self.width + self._window_width)
        if self.mode != "block_causal" or not lead_width:
            return cache
        places = jnp.broadcast_to(jnp.arange(lead_width), self.lead.ids.shape)
        seen = jnp.minimum(self._block_end(places), self._start)
        return self._call(self.lead.ids, places, seen, token_rows.in_use(self.lead), cache)[1]

    def read_all(
        self, canvas: Canvas, block: Column, active: Flags, cache: Cache
    ) -> tuple[Hidden, Cache]:
        """Reads everything, and returns the states that predict the block from place `block`."""
        sequence = token_rows.concatenate(self.lead, Tokens(canvas, self.length[:, 0]))
        wanted = token_rows.in_use(sequence) & active
        if self.mode == "none":
            # Any other network may read its source again, and so more tokens than these.
            net = self._only(wanted) if self.is_joint else self.net
            hidden = net.decode(self.memory, sequence)
        else:
            places = jnp.broadcast_to(jnp.arange(wanted.shape[1]), wanted.shape)
            hidden, cache = self._call(sequence.ids, places, self._end, wanted, cache)
        return self._predicting(hidden, self._start + block), cache

    def read(
        self, canvas: Canvas, block: Column, is_first: Flags, active: Flags, cache: Cache
    ) -> tuple[Hidden, Cache]:
        """Returns what `read_all` does, from as few tokens as the cache allows.

        Under an exact cache a block's first pass also reads the finished block before it, which so
        gets into the cache without a pass of its own.
        """
        if self.mode == "none":
            return self.read_all(canvas, block, active, cache)
        begin = self._start + block
        first = begin - self._looks_back
        if self.is_exact:
            first -= is_first * self.size
        first = jnp.maximum(first, 0)
        places = first + jnp.arange(self._window_width)
        stop = jnp.minimum(begin + self.size, self._end) if self.is_exact else self._end
        seen = stop
        if self.mode == "block_causal":
            seen = jnp.minimum(self._block_end(places), stop)
        elif self.mode == "causal":
            seen = jnp.where(places < begin - 1, places + 1, stop)
        sequence = token_rows.concatenate(self.lead, token_rows.whole(canvas))
        ids = token_rows.take(sequence.ids, places)
        hidden, cache = self._call(ids, places, seen, (places < stop) & active, cache)
        return self._predicting(hidden, begin - first), cache

    @property
    def _start(self) -> Column:
        return self.lead.length[:, None]

    @property
    def _end(self) -> Column:
        return self._start + self.length

    @property
    def _looks_back(self) -> bool:
        """Whether a pass reads the token before its block."""
        return self.shifted or self.mode == "causal"

    @property
    def _window_width(self) -> int:
        widths = {"prefix": self.width, "dual": self.size}
        return widths.get(self.mode, 2 * self.size) + self._looks_back

    def _block_end(self, places: Places) -> Places:
        """Returns the first place after the block of each of `places`."""
        return places + self.size - (places - self._start + self.offset) % self.size

    def _call(
        self, ids: Places, places: Places, seen: Places, wanted: Array, cache: Cache
    ) -> tuple[Hidden, Cache]:
        """Reads tokens that each see the slots before `seen`. Only the `wanted` ones matter."""
        slots = self.lead.ids.shape[1] + self.width + self._window_width
        mask = jnp.arange(slots) < jnp.broadcast_to(seen, places.shape)[..., None]
        if isinstance(self.net, SkippingNetwork):
            mask &= wanted[..., None]
        net = reading_windows(self._only(wanted))
        return net(self.memory, ids, jnp.minimum(places, self._end - 1), mask, cache)

    def _only(self, wanted: Bool[Array, "batch length"]) -> Network:
        return self.net.only(wanted) if isinstance(self.net, SkippingNetwork) else self.net

    def _predicting(self, hidden: Hidden, begin: Column) -> Hidden:
        """Returns the states for a block at column `begin`. The sequence's first keeps its own."""
        return token_rows.take(hidden, begin + jnp.arange(self.size) - self.shifted)
