"""The keys and values of recent conversations, from which a next turn starts.

An entry serves only a prompt that holds all of its own. If a part were enough, the number of cached
tokens, or the delay, would let one client spell out another's text a token at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxdiff.types import Cache


class Entry(NamedTuple):
    """A cache whose first slots hold these tokens: a prompt, and what was written after it."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    cache: Cache

    def reusable(self, prompt: Sequence[int]) -> int:
        """Returns how many of its slots serve a prompt, whose last token is always read."""
        if not _starts_with(prompt, self.prompt):
            return 0
        known = self.tokens if _starts_with(prompt, self.tokens) else self.prompt
        return min(len(known), len(self.tokens), len(prompt) - 1)


class PromptCache:
    """Keeps the `size` entries that were added last."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._entries: list[Entry] = []

    def add(self, entry: Entry) -> None:
        """Keeps the entry, in place of any that it goes on from. Nothing may write to its cache."""
        others = [x for x in self._entries if not _starts_with(entry.tokens, x.tokens)]
        self._entries = [entry, *others][: self.size]

    def longest_prefix(self, prompt: Sequence[int], like: Cache) -> tuple[int, Cache]:
        """Returns the most first tokens that a cache of that shape may serve, and the cache."""
        fitting = (x for x in self._entries if x.cache[0].keys.shape == like[0].keys.shape)
        found = ((x.reusable(prompt), x.cache) for x in fitting)
        return max(found, key=lambda each: each[0], default=(0, None))


def _starts_with(tokens: Sequence[int], start: Sequence[int]) -> bool:
    return list(tokens[: len(start)]) == list(start)
