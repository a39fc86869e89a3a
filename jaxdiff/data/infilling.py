"""Drafts to fill in: text with gaps marked `___`, or keywords in order."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require

Draft = str | Sequence[str]

GAP = "___"
_GAP = re.compile(r"_{3,}")
# Punctuation that leaves the word before it whole, as a hyphen or an apostrophe would not.
_CLOSING_MARKS = re.compile(r"""[.,;:!?)\]}"”»…。，、；：！？）]+\s*""")


class OneGap(str):
    """A draft with a gap between two `pieces` of text, in which `___` is text too."""

    pieces: list[str]

    @classmethod
    def between(cls, before: str, after: str) -> Self:
        """Returns the draft of these texts."""
        draft = cls(before + GAP + after)
        draft.pieces = [before, after]
        return draft


def encode_draft(tokenizer: Tokenizer, draft: Draft, where: str) -> tuple[list[int], list[int]]:
    """The given tokens, and the gaps between them that are open."""
    _check(draft, where)
    runs = _token_runs(tokenizer, draft)
    ends = itertools.accumulate(map(len, runs[:-1]))
    return list(itertools.chain.from_iterable(runs)), sorted(set(ends))


def with_masks(tokenizer: Tokenizer, draft: Draft, counts: Sequence[int], where: str) -> list[int]:
    """The given tokens, with so many masks in each gap. One count is shared out among all."""
    _check(draft, where)
    tokens, *runs = _token_runs(tokenizer, draft)
    gaps = len(runs)
    if len(counts) == 1:
        counts = [(counts[0] + gaps - 1 - gap) // gaps for gap in range(gaps)]
    require(
        len(counts) == gaps, f"{where} has {gaps} gaps, and tokens gives {len(counts)} lengths."
    )
    for count, run in zip(counts, runs, strict=True):
        tokens += [tokenizer.vocabulary.mask_id] * count + run
    return tokens


def word_ends(tokenizer: Tokenizer, draft: Draft) -> list[int]:
    """The open gaps that follow a whole word: a keyword, or text and then a space.

    A gap that touches the text before it, as in `un___`, asks for that text to go on.
    """
    runs = _token_runs(tokenizer, draft)
    ends = itertools.accumulate(map(len, runs[:-1]))
    return [
        end
        for end, run, piece in zip(ends, runs, _pieces(draft), strict=False)
        if run and (not isinstance(draft, str) or re.search(r"\S $", piece))
    ]


@functools.lru_cache(maxsize=4)
def token_kinds(tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """The `starts`, `joins` and `spelling` of a `types.Words`."""
    texts = tokenizer.continuations()
    starts = np.array([text[:1].isspace() for text in texts])
    closes = np.array([bool(_CLOSING_MARKS.fullmatch(text)) for text in texts])
    first_of: dict[str, int] = {}
    spelling = [
        # Parts of different characters all decode as U+FFFD.
        token if "\ufffd" in text else first_of.setdefault(text.strip().lower(), token)
        for token, text in enumerate(texts)
    ]
    return starts, ~(starts | closes), np.array(spelling, np.int32)


def completed(tokenizer: Tokenizer, draft: Draft, output: list[int]) -> str:
    """The draft's own characters, with what the model put in each gap.

    Decoding all of `output` would lose whatever the tokenizer cannot spell.
    """
    text, *pieces = _pieces(draft)
    first, *runs = _token_runs(tokenizer, draft)
    position = len(first)
    for number, (piece, run) in enumerate(zip(pieces, runs, strict=True), 1):
        start = len(output) - len(run) if number == len(runs) else _find(run, output, position)
        inserted = output[position:start]
        filling = tokenizer.decode_continuation(inserted) if text else tokenizer.decode(inserted)
        if text.endswith(" "):
            filling = filling.removeprefix(" ")
        if not filling and text[-1:].isspace() and _is_only_for_the_gap(draft, number):
            piece = piece.removeprefix(" ")
        text += filling + piece
        position = start + len(run)
    return text if isinstance(draft, str) else text.removeprefix(" ")


def _is_only_for_the_gap(draft: Draft, number: int) -> bool:
    """Returns whether a piece begins with a space that an empty gap before it leaves no use for."""
    pieces = _pieces(draft)
    if isinstance(draft, OneGap):
        return pieces[number] != draft.pieces[number]
    return pieces[number] == " " and number < len(pieces) - 1  # as between two gaps


def _check(draft: Draft, where: str) -> None:
    if isinstance(draft, str):
        require(
            _GAP.search(draft), f"{where} has no gap. Mark each gap with ___, or give keywords."
        )
    else:
        listed = isinstance(draft, Sequence) and all(isinstance(word, str) for word in draft)
        require(listed, f"{where} is neither a string nor a list of keywords.")


def _pieces(draft: Draft) -> list[str]:
    """The text before, between and after the gaps."""
    if isinstance(draft, OneGap):
        before, after = draft.pieces
        # A gap that follows a whole word is for whole words, so the next one keeps its space.
        return [before, " " + after if before[-1:].isspace() and after[:1].isalnum() else after]
    if isinstance(draft, str):
        return _GAP.split(draft)
    return ["", *(" " + word.strip() for word in draft), ""]


def _token_runs(tokenizer: Tokenizer, draft: Draft) -> list[list[int]]:
    """The tokens of each piece."""
    *before_gaps, last = _pieces(draft)
    # A space belongs to the token after it, so the model is to write the one before a gap.
    first, *others = (*(piece.removesuffix(" ") for piece in before_gaps), last)
    return tokenizer.encode([first]) + tokenizer.encode_continuations(others)


def _find(run: list[int], output: list[int], start: int) -> int:
    places = range(start, len(output) + 1)
    return next(place for place in places if output[place : place + len(run)] == run)
