"""The keys and values of recent conversations, from which a next turn starts."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxdiff.types import Cache


class Entry(NamedTuple):
    """A cache whose first slots hold these tokens."""

    tokens: Sequence[int]
    cache: Cache


class PromptCache:
    """Keeps the `size` entries that were added last."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._entries: list[Entry] = []

    def add(self, tokens: Sequence[int], cache: Cache) -> None:
        """Keeps the cache, in place of any that it goes on from. Nothing may write to it."""
        others = [x for x in self._entries if _shared(x.tokens, tokens) < len(x.tokens)]
        self._entries = [Entry(tokens, cache), *others][: self.size]

    def longest_prefix(self, tokens: Sequence[int], like: Cache) -> Entry:
        """Returns the most first `tokens` that a cache of that shape holds, with the cache."""
        fitting = (x for x in self._entries if x.cache[0].keys.shape == like[0].keys.shape)
        found = (Entry(tokens[: _shared(x.tokens, tokens)], x.cache) for x in fitting)
        return max(found, key=lambda entry: len(entry.tokens), default=Entry([], None))


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    return len(os.path.commonprefix([list(first), list(second)]))  # type: ignore[type-var]  # noqa: RUF071
