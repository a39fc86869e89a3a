"""A causal decoder's paged KV cache: on each device, a pool of slots that each hold a token.

A finished conversation keeps its slots until they are needed, and its next turn starts from them.
They serve only a prompt that holds all of its last one. If a part were enough, the number of cached
tokens, or the delay, would let one client spell out another's text a token at a time. For that
reason too, which conversations are dropped depends on their lengths and ages, and on no token.
"""

import contextlib
import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxdiff.distributed import sharding
from jaxdiff.inference import executables, programs
from jaxdiff.inference.programs import Program
from jaxdiff.networks.paged import PagedCache
from jaxdiff.ops.attention import KeysValues
from jaxdiff.types import Tokens

Slots = Int[np.ndarray, "tokens"]
Pool = list[KeysValues]  # for each layer, arrays of shape [devices, 1, heads, slots, depth]
CHUNK = 64  # tokens of a prompt that chunked prefill reads as one row
UNUSED = 0  # the slot that takes whatever an idle row writes, or a row past its end
_NO_SLOTS = np.zeros(0, np.int32)


class _Conversation(NamedTuple):
    """A prompt and what was written after it, with the slots that hold those tokens."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    device: int
    slots: Slots

    def reusable(self, prompt: Sequence[int]) -> Slots:
        """Returns those of its slots that serve a prompt, whose last token is always read."""
        if not _starts_with(prompt, self.prompt):
            return _NO_SLOTS
        known = self.tokens if _starts_with(prompt, self.tokens) else self.prompt
        return self.slots[: min(len(known), max(len(prompt) - 1, 0))]


@dataclass
class _Reservation:
    """A running text's slots: one for each token of its prompt and of its longest answer."""

    prompt: Sequence[int]
    device: int
    slots: Slots
    cached_tokens: int  # of the prompt, which an earlier text had read
    unread: range  # the tokens that prefill has yet to read. The first pass reads the last one.


class KVCache:
    """Gives slots to texts, and keeps those of up to `conversations`. One thread may use it."""

    def __init__(self, conversations: int = 0) -> None:
        self.keeps_conversations = conversations > 0
        self.capacity = 0  # slots on each device
        self._most_conversations = conversations
        self._conversations: list[_Conversation] = []  # the newest first
        self._reserved: dict[Hashable, _Reservation] = {}
        self._pool: Pool | None = None

    def resize(self, program: Program) -> None:
        """Makes the program's pool, unless a text is running. Conversations that fit are kept."""
        capacity = program.cache_slots
        if self._reserved or (capacity == self.capacity and self._pool):
            return
        kept = self._conversations if self._pool else []  # A call that failed took the pool along.
        self._conversations = [each for each in kept if each.slots.max() <= capacity]
        self.capacity = capacity
        if self._pool and self._conversations:
            with self.borrowed() as pool:  # A layer at a time, or both would be in memory.
                for number, layer in enumerate(pool):
                    on_host = jax.tree.map(functools.partial(_with_slots, capacity + 1), layer)
                    pool[number] = sharding.place(on_host, sharding.by_rows(program.mesh))
            return
        self._pool = None  # Or both would be in memory.
        if capacity:
            self._pool = executables.call(programs.empty_pool, *_pool_of(program))

    def compile(self, program: Program) -> Pool:
        """Compiles the making of the program's pool, and returns its shapes."""
        return executables.compile_ahead(programs.empty_pool, *_pool_of(program))

    def with_room(self, devices: Sequence[int], prompt: Sequence[int], tokens: int) -> list[int]:
        """Returns the devices where a text can start, with any that caches its prompt first."""
        possible = [device for device in devices if self._has_room(device, tokens)]
        return sorted(possible, key=lambda device: -len(self._cached(device, prompt)))

    def reserve(
        self,
        owner: Hashable,
        device: int,
        prompt: Sequence[int],
        tokens: int,
        twin: Hashable = None,
    ) -> None:
        """Gives `owner` so many slots, if it has none and there is room. Conversations give way.

        It shares the prompt's slots with any `twin`, a text with the same prompt on this device.
        """
        if owner in self._reserved or not self._has_room(device, tokens):
            return
        prefilled = max(len(prompt) - 1, 0)
        shared = self._reserved.get(twin)
        known = shared.slots[:prefilled] if shared else self._cached(device, prompt)
        # Shared slots count once for each of their holders.
        while sum(map(len, self._held(device) + self._kept(device))) + tokens > self.capacity:
            self._conversations.pop()
        slots = np.concatenate([known, self._free(device, known)[: tokens - len(known)]])
        unread = range(len(known), prefilled)
        self._reserved[owner] = _Reservation(prompt, device, slots, len(known), unread)

    def release(self, owner: Hashable, written: Sequence[int] = ()) -> None:
        """Frees any slots of `owner`. With the tokens that its passes read, it is kept to go on."""
        own = self._reserved.pop(owner, None)
        if own is None or own.unread or not written:
            return
        tokens = [*own.prompt[:-1], *written]
        newest = _Conversation(own.prompt, tokens, own.device, own.slots[: len(tokens)])
        self._conversations = [newest, *self._conversations][: self._most_conversations]

    def holds(self, owner: Hashable) -> bool:
        """Returns whether `owner` has slots."""
        return owner in self._reserved

    def cached_tokens(self, owner: Hashable) -> int:
        """Returns how many tokens of its prompt were there when `owner` got its slots."""
        return self._reserved[owner].cached_tokens if owner in self._reserved else 0

    def has_unread(self, owners: Collection[Hashable]) -> bool:
        """Returns whether any of them has slots that prefill is yet to fill."""
        return any(self._reserved[owner].unread for owner in owners if owner in self._reserved)

    def next_chunks(
        self, owners: Sequence[Hashable], pool: Pool, program: Program, count: int
    ) -> tuple[Tokens, np.ndarray, PagedCache]:
        """Returns `count` chunks of their unread prompts for each device, as `prefill` takes them.

        Those then count as read.
        """
        shape = program.mesh.size, count
        ids = np.zeros((*shape, min(CHUNK, max(program.source_width, 1))), np.int32)
        lengths, starts = np.zeros((2, *shape), np.int32)
        readers: list[list[Hashable]] = [[] for _ in range(program.mesh.size)]
        for owner in filter(self.holds, owners):
            own = self._reserved[owner]
            while own.unread and len(readers[own.device]) < count:
                chunk, own.unread = own.unread[:CHUNK], own.unread[CHUNK:]
                row = own.device, len(readers[own.device])
                ids[row][: len(chunk)] = own.prompt[chunk.start : chunk.stop]
                lengths[row], starts[row] = len(chunk), chunk.start
                readers[own.device].append(owner)
        rows = [[*each, *[None] * (count - len(each))] for each in readers]
        return Tokens(ids, lengths), starts, self.paged(pool, rows, max(program.source_width, 1))  # type: ignore[arg-type]

    def paged(self, pool: Pool, owners: Sequence[Sequence[Hashable]], width: int) -> PagedCache:
        """Returns the pool, with the slots of the first `width` positions of each device's rows."""
        table = np.full((len(owners), len(owners[0]), width), UNUSED, np.int32)
        for device, row in np.ndindex(table.shape[:2]):
            if own := self._reserved.get(owners[device][row]):
                table[device, row, : len(own.slots)] = own.slots[:width]
        return PagedCache(pool, table)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Pool]:
        """Yields the pool, for a call that consumes it. Put the call's new one into this list."""
        pool, self._pool = self._pool, None
        if pool is None:
            raise RuntimeError("The KV cache was lost in a call that failed.")
        yield pool
        self._pool = jax.block_until_ready(pool)

    def _held(self, device: int) -> list[Slots]:
        return [each.slots for each in self._reserved.values() if each.device == device]

    def _kept(self, device: int) -> list[Slots]:
        return [each.slots for each in self._conversations if each.device == device]

    def _has_room(self, device: int, tokens: int) -> bool:
        """No cached prompt changes the answer. A text always fits alone, once the pool is made."""
        in_use = sum(map(len, self._held(device)))
        return not in_use or in_use + tokens <= self.capacity

    def _cached(self, device: int, prompt: Sequence[int]) -> Slots:
        """Returns the slots that already hold the longest start of this prompt."""
        reusable = (x.reusable(prompt) for x in self._conversations if x.device == device)
        return max(reusable, key=len, default=_NO_SLOTS)

    def _free(self, device: int, also_in_use: Slots) -> Slots:
        is_free = np.arange(self.capacity + 1) != UNUSED
        for slots in (also_in_use, *self._held(device), *self._kept(device)):
            is_free[slots] = False
        return np.flatnonzero(is_free)


def _pool_of(program: Program) -> tuple[Any, ...]:
    return program.model_spec, program.mesh, program.cache_slots


def _with_slots(count: int, array: Any) -> np.ndarray:
    """Returns a copy that is cut or padded to so many slots. On the host, no shape compiles."""
    kept = np.asarray(array)[..., :count, :]
    return np.pad(kept, [(0, 0), (0, 0), (0, 0), (0, count - kept.shape[3]), (0, 0)])


def _starts_with(tokens: Sequence[int], start: Sequence[int]) -> bool:
    return list(tokens[: len(start)]) == list(start)
