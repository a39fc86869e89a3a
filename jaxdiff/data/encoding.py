"""Texts to token ids within the configured limits, counting whatever is cut."""

import dataclasses
import itertools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from jaxdiff.data.columns import column_key
from jaxdiff.data.templates import Template, Window
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require
from jaxdiff.settings import DataSettings
from jaxdiff.types import Framing, Tokens

T = TypeVar("T")

_CUTS = {
    "truncated_sources": ("sources were cut to", "max_source_len"),
    "truncated_targets": ("targets were cut to", "max_target_len"),
    "split_targets": ("texts were split at", "max_target_len"),
}
_REMARKS = {
    "empty_targets": "rows were skipped for an empty target",
    "windows_not_found": "sources were left whole, since data.window found nothing to centre on",
    "unknown_words": "words are not in the tokenizer's vocabulary, and were read as unknown",
    "unfinished": "outputs ran out of steps or room",
}


class Encoder:
    """Encodes sources and targets, and keeps in `counts` how many were cut or skipped."""

    def __init__(self, data: DataSettings, tokenizer: Tokenizer, framing: Framing) -> None:
        self._data = data
        self.tokenizer = tokenizer
        self._framing = framing
        self.window = _window(data)
        self.counts: Counter[str] = Counter()
        # How many texts would need each value of the key, to stay whole.
        self.lengths: dict[str, Counter[int]] = {key: Counter() for _, key in _CUTS.values()}

    def remarks(self) -> list[str]:
        """A sentence or two for each count that the user should hear of."""
        others = [
            f"{self.counts[name]:,} {_REMARKS[name]}." for name in _REMARKS if self.counts[name]
        ]
        return self.cuts() + others

    def cuts(self) -> list[str]:
        """The remarks on lengths, each with the value that would do."""
        remarks = []
        for name, (what, key) in _CUTS.items():
            if not self.counts[name]:
                continue
            limit = getattr(self._data, key)
            lengths = self.lengths[key]
            most = holding_most(lengths)
            advice = f"A value of {most} would hold 99% of the {lengths.total():,}."
            if most <= limit:
                advice = (
                    f"That holds 99% of the {lengths.total():,}, and {max(lengths)} would hold all."
                )
            remarks.append(f"{self.counts[name]:,} {what} data.{key}={limit}. {advice}")
        return remarks

    def lost(self, texts: Sequence[str]) -> list[str]:
        """What the maximum length cuts off each source."""
        unlimited = dataclasses.replace(self._data, max_source_len=sys.maxsize)
        wholes = Encoder(unlimited, self.tokenizer, self._framing).sources(texts)
        lost = []
        for whole, kept in zip(wholes, self.sources(texts), strict=True):
            start = next((i for i, token in enumerate(kept) if token != whole[i]), len(kept))
            lost.append(self.tokenizer.decode(whole[start : start + len(whole) - len(kept)]))
        return lost

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text cut to its window and to the maximum length, with its control tokens."""
        if not self._data.source:
            return [[] for _ in texts]
        if self.window:
            cut = [self.window.cut(text) for text in texts]
            self.counts["windows_not_found"] += cut.count(None)
            texts = [short or text for short, text in zip(cut, texts, strict=True)]
        if chat := self.tokenizer.chat:
            messages = self.tokenizer.encode_messages(texts, chat)
            return [self._framed(*message) for message in messages]
        vocabulary = self.tokenizer.vocabulary
        before = [getattr(vocabulary, role) for role in self._framing.before_source]
        after = [getattr(vocabulary, role) for role in self._framing.after_source]
        return [self._framed(before, row, after) for row in self.whole(texts)]

    def targets(self, texts: Sequence[str]) -> list[list[list[int]]]:
        """The pieces of each text: none for an empty one, several for a document that is split."""
        room = self._data.room
        split = self._data.split_documents and not self._data.source
        rows = self.whole([text if text.strip() else "" for text in texts])
        self.counts["empty_targets"] += rows.count([])
        self.lengths["max_target_len"].update(len(row) + 2 for row in rows if row)
        too_long = sum(len(row) > room for row in rows)
        self.counts["split_targets" if split else "truncated_targets"] += too_long
        most_pieces = None if split else 1
        return [list(itertools.islice(self._pieces(row, room), most_pieces)) for row in rows]

    def pairs(self, rows: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """A source with each piece of its target."""
        sources = self.sources([row[0] for row in rows])
        targets = self.targets([row[1] for row in rows])
        return [
            (source, piece)
            for source, pieces in zip(sources, targets, strict=True)
            for piece in pieces
        ]

    def pieces(self, text: str) -> list[list[int]]:
        """All of a text, in pieces that each fit as a target."""
        return list(self._pieces(self.whole([text])[0], self._data.room))

    def count_unknown(self, rows: Iterable[list[int]]) -> None:
        """Adds to `counts` the tokens that stand for an unknown word."""
        unknown = self.tokenizer.unknown
        if unknown is not None and (count := sum(row.count(unknown) for row in rows)):
            self.counts["unknown_words"] += count

    def _framed(self, before: list[int], row: list[int], after: list[int]) -> list[int]:
        room = self._data.max_source_len - len(before) - len(after)
        require(
            room > 0,
            "data.max_source_len leaves no room beside the control tokens or the chat template, "
            f"which take {len(before) + len(after)}.",
        )
        self.counts["truncated_sources"] += len(row) > room
        self.lengths["max_source_len"][len(before) + len(row) + len(after)] += 1
        if not after and (not before or self._framing.opening == ()):
            return [*before, *row[-room:]]  # The text goes on from the source's end.
        return [*before, *next(self._pieces(row, room), []), *after]

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, however many."""
        if self.tokenizer.strips:
            texts = [text.strip() for text in texts]
        rows = self.tokenizer.encode(texts)
        self.count_unknown(rows)
        return rows

    def _pieces(self, row: list[int], room: int) -> Iterator[list[int]]:
        start = 0
        while start < len(row):
            end = self.tokenizer.cut(row, start, room)
            yield row[start:end]
            start = end


def holding_most(lengths: Counter[int]) -> int:
    """The least length that holds 99% of the texts."""
    ordered = sorted(lengths)
    held = np.cumsum([lengths[length] for length in ordered])
    return ordered[np.searchsorted(100 * held, 99 * held[-1])]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items, read lazily. The last may be shorter."""
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def padded_width(length: int, limit: int) -> int:
    """Returns the next of 16, 32, 48, 64, 96, 128, 192…, up to `limit`.

    That makes few compilations, and from 32 on at most a third of padding.
    """
    if not length:
        return 0
    power = max(16, 1 << (length - 1).bit_length())
    three_quarters = power * 3 // 4
    width = three_quarters if 32 < length <= three_quarters else power
    return min(limit, width)


def pad_rows(rows: Sequence[Sequence[int] | np.ndarray], width: int, pad: int) -> Tokens:
    """Pads on the right, in NumPy arrays. No row may be longer than `width`."""
    ids = np.full((len(rows), width), pad, np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
    return Tokens(ids, np.array([len(row) for row in rows], np.int32))  # type: ignore[arg-type]


def _window(data: DataSettings) -> Window | None:
    if not data.window.words:
        return None
    column = column_key(data.window.column)
    around = column_key(data.window.around)
    return Window(Template(data.source), column, around, data.window.words)
