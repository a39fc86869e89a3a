"""Drafts to fill in: text with gaps marked `___`, or keywords in order."""

import itertools
import re
from collections.abc import Sequence

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require

Draft = str | Sequence[str]

_GAP = re.compile(r"_{3,}")


def encode_draft(tokenizer: Tokenizer, draft: Draft, where: str) -> tuple[list[int], list[int]]:
    """The given tokens, and the gaps between them that are open."""
    if isinstance(draft, str):
        require(
            _GAP.search(draft), f"{where} has no gap. Mark each gap with ___, or give keywords."
        )
    else:
        listed = isinstance(draft, Sequence) and all(isinstance(word, str) for word in draft)
        require(listed, f"{where} is neither a string nor a list of keywords.")
    runs = _token_runs(tokenizer, draft)
    ends = itertools.accumulate(map(len, runs[:-1]))
    return list(itertools.chain.from_iterable(runs)), sorted(set(ends))


def completed(tokenizer: Tokenizer, draft: Draft, output: list[int]) -> str:
    """The draft's own characters, with what the model put in each gap.

    Decoding all of `output` would lose whatever the tokenizer cannot spell.
    """
    if not isinstance(draft, str):
        return tokenizer.decode(output).removeprefix(" ")  # that `_token_runs` gave a keyword
    text, *pieces = _GAP.split(draft)
    first, *runs = _token_runs(tokenizer, draft)
    position = len(first)
    for number, (piece, run) in enumerate(zip(pieces, runs, strict=True), 1):
        start = len(output) - len(run) if number == len(runs) else _find(run, output, position)
        inserted = output[position:start]
        filling = tokenizer.decode_continuation(inserted) if text else tokenizer.decode(inserted)
        if text.endswith(" "):
            filling = filling.removeprefix(" ")
        text += filling + piece
        position = start + len(run)
    return text


def _token_runs(tokenizer: Tokenizer, draft: Draft) -> list[list[int]]:
    """The tokens before, between and after the gaps."""
    if not isinstance(draft, str):
        return [[], *tokenizer.encode_continuations([" " + word.strip() for word in draft]), []]
    *before_gaps, last = _GAP.split(draft)
    # A space belongs to the token after it, so the model is to write the one before a gap.
    first, *others = (*(piece.removesuffix(" ") for piece in before_gaps), last)
    return tokenizer.encode([first]) + tokenizer.encode_continuations(others)


def _find(run: list[int], output: list[int], start: int) -> int:
    places = range(start, len(output) + 1)
    return next(place for place in places if output[place : place + len(run)] == run)
