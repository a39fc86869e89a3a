"""Texts to token ids within the configured limits, counting whatever is cut."""

import dataclasses
import functools
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxdiff.data import chat_tokens
from jaxdiff.data.columns import column_key
from jaxdiff.data.conversations import Conversation, assistant_turns, messages_of
from jaxdiff.data.templates import Template, Window
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import UserError, require
from jaxdiff.settings import DataSettings
from jaxdiff.types import Batch, Framing, Tokens

T = TypeVar("T")

_CUTS = {
    "truncated_sources": ("sources were cut to", "max_source_len"),
    "skipped_chats": ("chats were left out for being longer than", "max_source_len"),
    "skipped_sources": ("pairs were left out for a source over", "max_source_len"),
    "skipped_targets": ("pairs were left out for a target over", "max_target_len"),
    "truncated_targets": ("targets were cut to", "max_target_len"),
    "split_targets": ("texts were split at", "max_target_len"),
}
_REMARKS = {
    "empty_targets": "rows were skipped for an empty target",
    "windows_not_found": "sources were left whole, since data.window found nothing to centre on",
    "unknown_words": "words are not in the tokenizer's vocabulary, and were read as unknown",
    "too_long": "sources were too long for the model, and their outputs are empty",
    "no_source": "rows have no source, and their outputs are empty",
    "unfinished": "outputs ran out of steps or room, as their finish_reason says",
}


class TooLong(UserError):
    """A source does not fit, and may not be cut."""


class Cut(list[int]):
    """The tokens of a target whose text goes on, so that they teach no ending."""


class Encoder:
    """Encodes sources and targets, and keeps in `counts` how many were cut or skipped."""

    def __init__(
        self,
        data: DataSettings,
        tokenizer: Tokenizer,
        framing: Framing,
        longest_source: int = 0,
        use_template: bool = True,
        template_variables: Mapping[str, Any] = {},
    ) -> None:
        """A trained model gives the `longest_source` that it can read, in place of `data`'s.

        Unless it is to `use_template`, only conversations go through a model's chat template.
        """
        self._use_template = use_template
        self._variables = template_variables
        # Whether the output goes on from the source, and whether the two are encoded as one text.
        self._goes_on = bool(data.source) and framing.opening == ()
        self._joins = self._goes_on and tokenizer.reads_special
        self._longest_source = longest_source
        if longest_source and not data.cut_sources:
            data = dataclasses.replace(data, max_source_len=longest_source)
        self._data = data
        self.tokenizer = tokenizer
        self._framing = framing
        self._before, self._after = framing.around_source(tokenizer.vocabulary)
        self.window = _window(data)
        self.counts: Counter[str] = Counter()
        self.unspelt: Counter[str] = Counter()  # how many targets hold each unknown part
        # How many texts would need each value of the key, to stay whole.
        self.lengths: dict[str, Counter[int]] = {key: Counter() for _, key in _CUTS.values()}

    def remarks(self) -> list[str]:
        """Returns a sentence or two for each count that the user should hear of."""
        others = [
            f"{self.counts[name]:,} {_REMARKS[name]}." for name in _REMARKS if self.counts[name]
        ]
        return self.cuts() + others

    def cuts(self) -> list[str]:
        """The remarks on lengths, each with the value that would do."""
        cuts = [(self.counts[name], *_CUTS[name]) for name in _CUTS if self.counts[name]]
        return [f"{count:,} {what} {self._limit_and_advice(key)}" for count, what, key in cuts]

    def _limit_and_advice(self, key: str) -> str:
        limit = getattr(self._data, key)
        is_of_a_model = self._longest_source and key == "max_source_len"
        if is_of_a_model and limit == self._longest_source:
            return f"{limit:,} tokens, the most that this model reads."
        if is_of_a_model:
            return f"data.{key}={limit}. --config.data.{key} takes up to {self._longest_source}."
        lengths = self.lengths[key]
        most = holding_most(lengths)
        advice = f"A value of {most} would hold 99% of the {lengths.total():,}."
        if most <= limit:
            advice = (
                f"That holds 99% of the {lengths.total():,}, and {max(lengths)} would hold all."
            )
        if self._longest_source:
            advice += " Only a new training run can raise it."
        return f"data.{key}={limit}. {advice}"

    def lost(self, texts: Sequence[str]) -> list[str]:
        """What the maximum length cuts off each source."""
        texts = ["" if self.is_chat(text) else text for text in texts]  # A chat is never cut.
        unlimited = dataclasses.replace(self._data, max_source_len=sys.maxsize)
        wholes = Encoder(unlimited, self.tokenizer, self._framing, 0, self._use_template).sources(
            texts
        )
        lost = []
        for whole, kept in zip(wholes, self.sources(texts), strict=True):
            start = next((i for i, token in enumerate(kept) if token != whole[i]), len(kept))
            lost.append(self.tokenizer.decode(whole[start : start + len(whole) - len(kept)]))
        return lost

    def sources(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, within its chat template or its control tokens.

        A chat that is too long is refused, since its question comes last. Any other text is cut.
        """
        return self._sources(self._in_windows(texts))

    def _sources(self, texts: Sequence[str]) -> list[list[int]]:
        if not self._data.source:
            return [[] for _ in texts]
        if self._joins:
            return [self._joined(text, "")[0] for text in texts]
        if prompt := self.tokenizer.fixed_prompt:
            parts = (chat_tokens.encode_in_fixed_prompt(self.tokenizer, prompt, x) for x in texts)
            return [self._framed(*each) for each in parts]
        if self.tokenizer.rules.strips or self._framing.strips_source:
            texts = [text.strip() for text in texts]
        rows = self.tokenizer.encode_sources(texts)
        self.count_unknown(rows)
        return [self._framed(self._before, row, self._after) for row in rows]

    def with_continuation(self, source: str, text: str) -> tuple[list[int], list[int]]:
        """Returns the tokens of a source, and those of a text with which its output begins.

        For a pretrained decoder the two are one text, and a token that spans both is the output's.
        """
        if not self._joins:
            after_word = self._goes_on and source and not self.tokenizer.chat_template
            encode = self.tokenizer.encode_continuations if after_word else self.tokenizer.encode
            return self.sources([source])[0], encode([text])[0]
        return self._joined(self._in_windows([source])[0], text)

    def _joined(self, source: str, text: str) -> tuple[list[int], list[int]]:
        if not self.is_chat(source):
            alone, joined = self.tokenizer.encode_sources([source, source + text])
            before, own = self._split(alone, joined, text)
            self.count_unknown([before])
            return self._framed(self._before, before, [] if text else self._after), own
        before, own = self._chat(source, text)
        longest = self._longest_source or self._data.max_source_len
        if len(before) > longest:
            raise TooLong(
                f"The chat has {len(before):,} tokens, and the model reads at most {longest:,}."
            )
        return before, own

    def targets(self, texts: Sequence[str]) -> list[list[list[int]]]:
        """The pieces of each text: none for an empty one, several for a document that is split."""
        rows = self.whole([text if text.strip() else "" for text in texts])
        self._count_unspelt(texts, rows)
        return self._in_pieces(rows)

    def _count_unspelt(self, targets: Sequence[str], rows: Sequence[list[int]]) -> None:
        for target, row in zip(targets, rows, strict=True):
            if self.tokenizer.unknown in row:
                self.unspelt.update(self.tokenizer.unknown_parts(target))

    def pairs(self, rows: Sequence[tuple[str, str]]) -> list[tuple[list[int], list[int]]]:
        """Returns a source with each piece of its target, and with each earlier turn of a chat."""
        if self.tokenizer.rules.splits_turns:
            rows = [turn for row in rows for turn in assistant_turns(*row)]
        self.counts["spaced_sources"] += sum(source != source.strip() for source, _ in rows)
        windows = self._in_windows([source for source, _ in rows])
        rows = [(window, target) for window, (_, target) in zip(windows, rows, strict=True)]
        if self._framing.whole_pairs and self._data.source:
            rows = self._fitting(rows)
        chats = [row for row in rows if self.is_chat(row[0])]
        others = [row for row in rows if not self.is_chat(row[0])]
        prompts, answers = self._chats(chats) if chats else ([], [])
        sources = prompts + self._sources([row[0] for row in others])
        targets = self._in_pieces(answers) + self.targets([row[1] for row in others])
        return [
            (source, piece)
            for source, pieces in zip(sources, targets, strict=True)
            for piece in pieces
        ]

    def _fitting(self, rows: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Returns the pairs of which neither side would be cut, and counts the others."""
        sources = self.tokenizer.encode_sources([source for source, _ in rows])
        targets = self.tokenizer.encode([target for _, target in rows])
        fitting = []
        for row, source, target in zip(rows, sources, targets, strict=True):
            source_length = len(self._before) + len(source) + len(self._after)
            is_long = source_length > self._data.max_source_len, len(target) > self._data.room
            if not any(is_long):
                fitting.append(row)
                continue
            self.counts["skipped_sources" if is_long[0] else "skipped_targets"] += 1
            self.lengths["max_source_len"][source_length] += 1
            self.lengths["max_target_len"][len(target) + 2] += 1
        return fitting

    def is_chat(self, source: str) -> bool:
        """Returns whether the source goes through a chat template."""
        has_template = self._joins and bool(self.tokenizer.chat_template)
        return has_template and (self._use_template or isinstance(source, Conversation))

    def _chats(self, rows: Sequence[tuple[str, str]]) -> tuple[list[list[int]], list[list[int]]]:
        """Returns the prompts and the answers of those rows whose prompts fit."""
        assert self.tokenizer.conventions
        date = self.tokenizer.conventions.date
        sources = [source for source, _ in rows]
        answers = [target if target.strip() else "" for _, target in rows]
        chats = [self._chat(*row, date) for row in zip(sources, answers, strict=True)]
        self._count_unspelt(answers, [answer for _, answer in chats])
        self.lengths["max_source_len"].update(len(prompt) for prompt, _ in chats)
        fitting = [chat for chat in chats if len(chat[0]) <= self._data.max_source_len]
        self.counts["skipped_chats"] += len(chats) - len(fitting)
        return [prompt for prompt, _ in fitting], [answer for _, answer in fitting]

    def _chat(self, source: str, answer: str, date: str = "") -> tuple[list[int], list[int]]:
        """Returns the tokens of a chat's prompt, and those of the answer after it."""
        encode = functools.partial(
            chat_tokens.encode, self.tokenizer, messages_of(source), self._variables, date
        )
        prompt = encode("")
        joined = encode(answer) if answer else prompt
        self.count_unknown([prompt])
        return self._split(prompt, joined, answer)

    def _split(self, alone: list[int], joined: list[int], text: str) -> tuple[list[int], list[int]]:
        """Splits the `joined` tokens where they part from those of the source `alone`."""
        shared = len(os.path.commonprefix([alone, joined]))  # type: ignore[type-var]  # noqa: RUF071
        own = joined[shared:]
        if text and joined[len(alone) - 1 : len(alone)] == [self.tokenizer.unknown]:
            return alone, self.tokenizer.encode([text])[0]  # A tokenizer of words cannot merge two.
        if not set(self.tokenizer.vocabulary.control).isdisjoint(own):  # It would end the text.
            return alone, self.tokenizer.encode_continuations([text])[0]
        return joined[:shared], own

    def _in_windows(self, texts: Sequence[str]) -> Sequence[str]:
        if not self.window:
            return texts
        cut = [self.window.cut(text) for text in texts]
        self.counts["windows_not_found"] += cut.count(None)
        return [short or text for short, text in zip(cut, texts, strict=True)]

    def _in_pieces(self, rows: list[list[int]]) -> list[list[list[int]]]:
        room = self._data.room
        split = self._data.split_documents and not self._data.source
        self.counts["empty_targets"] += rows.count([])
        self.lengths["max_target_len"].update(len(row) + 2 for row in rows if row)
        too_long = sum(len(row) > room for row in rows)
        self.counts["split_targets" if split else "truncated_targets"] += too_long
        most_pieces = None if split else 1
        return [list(itertools.islice(self._pieces(row, room), most_pieces)) for row in rows]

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
        goes_on = self._framing.opening == () and not (self.tokenizer.fixed_prompt and after)
        if goes_on or not (before or after):
            return [*before, *row[-room:], *after]  # The text goes on from the source's end.
        return [*before, *next(self._pieces(row, room), []), *after]

    def whole(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens, however many."""
        if self.tokenizer.rules.strips:
            texts = [text.strip() for text in texts]
        rows = self.tokenizer.encode(texts)
        self.count_unknown(rows)
        return rows

    def _pieces(self, row: list[int], room: int) -> Iterator[list[int]]:
        start = 0
        while start < len(row):
            end = self.tokenizer.cut(row, start, room)
            yield Cut(row[start:end]) if end < len(row) else row[start:end]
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


def pad_pairs(
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]], widths: tuple[int, int], pad: int
) -> Batch:
    """Returns the sources and the targets at these `widths`, in NumPy arrays."""
    sources, targets = zip(*pairs, strict=True)
    is_cut: Any = np.array([isinstance(target, Cut) for target in targets])
    return Batch(pad_rows(sources, widths[0], pad), pad_rows(targets, widths[1], pad), is_cut)


def scored_tokens(target: Sequence[int]) -> int:
    """Returns how many tokens a likelihood counts: the target's, and any end token."""
    return len(target) + (not isinstance(target, Cut))


def _window(data: DataSettings) -> Window | None:
    if not data.window.words:
        return None
    column = column_key(data.window.column)
    around = column_key(data.window.around)
    return Window(Template(data.source), column, around, data.window.words)
