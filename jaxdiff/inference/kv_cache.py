"""A causal decoder's paged KV cache: a pool of slots, each for a token of some text.

A finished conversation keeps its slots until they are needed, and its next turn starts from them.
They serve only a prompt that holds all of its last one. If a part were enough, the number of cached
tokens, or the delay, would let one client spell out another's text a token at a time.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.ops.attention import KeysValues

Slots = Int[np.ndarray, "tokens"]
UNUSED = 0  # the slot that takes whatever an idle row writes, or a row past its end


class Conversation(NamedTuple):
    """A prompt and what was written after it, with the slots that hold those tokens."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    slots: Slots

    def reusable(self, prompt: Sequence[int]) -> Slots:
        """Returns those of its slots that serve a prompt, whose last token is always read."""
        if not _starts_with(prompt, self.prompt):
            return self.slots[:0]
        known = self.tokens if _starts_with(prompt, self.tokens) else self.prompt
        return self.slots[: min(len(known), max(len(prompt) - 1, 0))]


def bytes_a_token(spec: ModelSpec) -> int:
    """Returns the size of one token's keys and values in all layers."""
    layers, heads, depth = spec.network_spec.cache_shape()
    return 2 * layers * heads * depth * jnp.dtype(spec.runtime.dtype).itemsize


class KVCache:
    """Has slots for `capacity` tokens, and keeps up to `conversations`. One thread may use it."""

    def __init__(self, spec: ModelSpec, mesh: Mesh, capacity: int, conversations: int) -> None:
        layers, heads, depth = spec.network_spec.cache_shape()
        shape = 1, 1, heads, capacity + 1, depth  # The first axis is over the devices.
        each = jax.ShapeDtypeStruct(shape, spec.runtime.dtype, sharding=sharding.by_rows(mesh))
        self.shapes = [KeysValues(each, each)] * layers  # type: ignore[arg-type]
        self.capacity = capacity
        self._most_conversations = conversations
        self._conversations: list[Conversation] = []  # the newest first
        self._reserved: dict[Hashable, Slots] = {}
        self._pool: list[KeysValues] | None = self._empty_pool()

    def has_room(self, tokens: int) -> bool:
        """Returns whether a text of this length can start. No cached prompt changes the answer."""
        return sum(map(len, self._reserved.values())) + tokens <= self.capacity

    def reserve(self, owner: Hashable, prompt: Sequence[int], tokens: int) -> int:
        """Gives `owner` so many slots, and returns how many of the first already hold its prompt.

        There must be room. The oldest conversations give way.
        """
        if self._pool is None and not self._reserved:  # A call that failed took it along.
            self._pool = self._empty_pool()
            self._conversations = []
        reusable = (each.reusable(prompt) for each in self._conversations)
        known = max(reusable, key=len, default=np.zeros(0, np.int32))
        while len(free := self._free(known)) < tokens - len(known):
            self._conversations.pop()
        self._reserved[owner] = np.concatenate([known, free[: tokens - len(known)]])
        return len(known)

    def release(
        self, owner: Hashable, prompt: Sequence[int] = (), tokens: Sequence[int] = ()
    ) -> None:
        """Frees its slots, but for those of any `tokens`, which a next turn may start from."""
        slots = self._reserved.pop(owner)
        if not tokens:
            return
        others = [each for each in self._conversations if not _starts_with(tokens, each.tokens)]
        newest = Conversation(prompt, tokens, slots[: len(tokens)])
        self._conversations = [newest, *others][: self._most_conversations]

    def table(self, owners: Sequence[Hashable | None], width: int) -> Int[np.ndarray, "rows width"]:
        """Returns the slot for each position of each owner's row. None stands for an idle row."""
        table = np.full((len(owners), width), UNUSED, np.int32)
        for row, owner in zip(table, owners, strict=True):
            if owner is not None:
                row[: len(self._reserved[owner])] = self._reserved[owner]
        return table

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[list[KeysValues]]:
        """Yields the pool, for a call that consumes it. Put the call's new one into this list."""
        pool, self._pool = self._pool, None
        if pool is None:
            raise RuntimeError("The KV cache was lost in a call that failed.")
        yield pool
        self._pool = jax.block_until_ready(pool)

    def _free(self, also_in_use: Slots) -> Slots:
        is_free = np.arange(self.capacity + 1) != UNUSED
        kept = [each.slots for each in self._conversations]
        for slots in (also_in_use, *self._reserved.values(), *kept):
            is_free[slots] = False
        return np.flatnonzero(is_free)

    def _empty_pool(self) -> list[KeysValues]:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.shapes)


def _starts_with(tokens: Sequence[int], start: Sequence[int]) -> bool:
    return list(tokens[: len(start)]) == list(start)
