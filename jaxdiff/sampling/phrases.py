"""Drafts from common phrases: the token that most often follows the last one, two or three.

A phrase is a row of six numbers: three tokens of context, of which the first may be −1 for none;
the token that follows; in how many texts it does without being copied from the source; and how
often anything follows. Copies are left to look-up, which such phrases would only overrule.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

CONTEXT = 3
FEWEST_TEXTS = 3  # that must share a phrase, so that the table gives away no text
MOST_PHRASES = 2**15
_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], np.uint32)


class Table(NamedTuple):
    """A hash table. Of two phrases in one slot, the rarer is lost, which costs only a draft."""

    hashes: Int[Array, "slots"]
    tokens: Int[Array, "slots"]
    chances: Float[Array, "slots"]


def count(pairs: Iterable[tuple[Sequence[int], Sequence[int]]]) -> bytes:
    """Returns the phrases of (source, text) pairs, commonest first. Equal texts count once."""
    shared = Counter[tuple[int, ...]]()
    totals = Counter[tuple[int, ...]]()
    for text, source in {tuple(text): source for source, text in pairs}.items():
        found = dict.fromkeys(
            (*[-1] * (CONTEXT - size), *text[start : start + size + 1])
            for size in range(1, CONTEXT + 1)
            for start in range(len(text) - size)
        )
        copies = set(itertools.pairwise(source))
        shared.update(phrase for phrase in found if phrase[-2:] not in copies)
        totals.update(phrase[:-1] for phrase in found)
    best: dict[tuple[int, ...], tuple[int, ...]] = {}
    for phrase, number in shared.most_common():
        if number < FEWEST_TEXTS or len(best) == MOST_PHRASES:
            break
        best.setdefault(phrase[:-1], (*phrase, number, totals[phrase[:-1]]))
    return pack(list(best.values()))


def pack(rows: Sequence[Sequence[int]]) -> bytes:
    """Returns the phrases as bytes, which can be part of a compiled function's key."""
    return np.array(rows, np.int32).reshape(len(rows), CONTEXT + 3).tobytes()


def unpack(packed: bytes) -> Int[np.ndarray, "phrases 6"]:
    """Returns the rows that `pack` was given."""
    return np.frombuffer(packed, np.int32).reshape(-1, CONTEXT + 3)


@functools.lru_cache(maxsize=4)
def table(packed: bytes) -> Table:
    """Returns the table. A chance is a share of the context's texts, as if it had two more."""
    rows = unpack(packed)
    tokens, texts, totals = rows[:, CONTEXT:].T
    hashes = _hash(rows[:, :CONTEXT])
    size = 4 * len(rows) + 1
    slots, commonest = np.unique(hashes % size, return_index=True)

    def column(values: np.ndarray) -> Any:
        filled = np.zeros(size, values.dtype)
        filled[slots] = values[commonest]
        return filled

    chances = (texts / (totals + 2)).astype(np.float32)
    return Table(column(hashes), column(tokens), column(chances))


def propose(
    table: Table, ids: Int[Array, "batch length"], place: Int[Array, "batch"]
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    """Returns a token for `place` by the longest known context, and its chance: 0 for none."""
    table = jax.tree.map(jnp.asarray, table)
    padded = jnp.pad(ids, ((0, 0), (CONTEXT, 0)), constant_values=-1)
    last_tokens = jnp.take_along_axis(padded, place[:, None] + jnp.arange(CONTEXT), axis=1)
    longest_first = np.triu(np.ones((CONTEXT, CONTEXT), bool))
    hashes = _hash(jnp.where(longest_first, last_tokens[:, None], -1))
    slots = hashes % len(table.hashes)
    chances = jnp.where(table.hashes[slots] == hashes, table.chances[slots], 0.0)
    longest = (chances > 0).argmax(axis=1)
    rows = jnp.arange(len(ids))
    return table.tokens[slots[rows, longest]], chances[rows, longest]


def _hash(contexts: Any) -> Any:
    """Returns a hash of each row of tokens, alike in NumPy and in JAX."""
    return ((contexts + 2).astype(np.uint32) * _MULTIPLIERS).sum(axis=-1, dtype=np.uint32)
