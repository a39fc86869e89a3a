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
        pieces = _GAP.split(draft.strip())
        require(len(pieces) > 1, f"{where} has no gap. Mark each gap with ___, or give keywords.")
    else:
        listed = isinstance(draft, Sequence) and all(isinstance(keyword, str) for keyword in draft)
        require(listed, f"{where} is neither a string nor a list of keywords.")
        pieces = ["", *(" " + keyword.strip() for keyword in draft), ""]
    # A space belongs to the token after it, so one before a gap is left for the model to write.
    rows = tokenizer.encode([piece.rstrip() for piece in pieces])
    ends = itertools.accumulate(map(len, rows[:-1]))
    return list(itertools.chain.from_iterable(rows)), sorted(set(ends))
