"""A source with its edits, as the pieces that the terminal and the report show."""

from collections.abc import Sequence
from typing import Any


def diff_pieces(source: str, spans: Sequence[Sequence[Any]]) -> list[tuple[str, str]]:
    """Returns each piece of text with its kind: `old`, `rejected` or `added`."""
    pieces = []
    done = 0
    for start, end, text in spans:
        pieces += [(source[done:start], "old"), (source[start:end], "rejected"), (text, "added")]
        done = end
    return [piece for piece in [*pieces, (source[done:], "old")] if piece[0]]
