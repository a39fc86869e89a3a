"""A text after each pass, as pieces that show what the pass did."""

import difflib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.replays import Kind, Piece
from jaxdiff.inference.results import Answer, Result
from jaxdiff.report.diffs import diff_pieces
from jaxdiff.sampling.verified import Verified

MASK = "▒"
_SENT_WHOLE = 2_000  # characters, up to which an event holds all of its text
_LONGEST_RUN = 200  # characters of an unchanged piece in a longer one


def pieces_of(tokenizer: Tokenizer, before: Answer | None, answer: Answer) -> list[Piece]:
    """Returns runs of text that are `old`, `new`, `mask`, or `rejected` since the pass `before`.

    An edited source is shown with all of its edits so far, as `rejected` and `added`.
    """
    if answer.changes is not None:
        edits = Result.of(tokenizer, answer).edits or []
        diff: Any = diff_pieces(answer.request.job.source, edits)
        return list(itertools.starmap(Piece, diff))
    ids = _shown(answer)
    earlier = ids if before is None and not answer.passes else _shown(before) if before else []
    # A first token loses its space, unless it is decoded after a word.
    context = tokenizer.encode(["a"])[0] if answer.request.continues_source else []
    pieces = (piece for piece in _by_token(tokenizer, context, earlier, ids) if piece.text)
    runs = itertools.groupby(pieces, key=lambda piece: piece.kind)
    return [Piece("".join(piece.text for piece in run), kind) for kind, run in runs]


class PieceEvents:
    """Turns the pieces of each pass into an event's fields, whose size follows the changes."""

    def __init__(self) -> None:
        self._sent: list[Piece] = []

    def fields(self, pieces: list[Piece], is_last: bool) -> dict[str, Any]:
        """Returns `pieces`, and in `kept` how many of the last event's go before and after them."""
        head = tail = 0
        if not is_last and sum(len(piece.text) for piece in pieces) > _SENT_WHOLE:
            pieces = list(_in_short_runs(pieces))
            head = _shared(self._sent, pieces)
            tail = _shared(self._sent[head:][::-1], pieces[head:][::-1])
        self._sent = pieces
        changed = pieces[head : len(pieces) - tail]
        return {"pieces": [piece._asdict() for piece in changed], "kept": [head, tail]}


def _in_short_runs(pieces: list[Piece]) -> Iterator[Piece]:
    """Splits the old runs at fixed places of the source, which an edit elsewhere does not move."""
    place = 0
    for text, kind in pieces:
        cuts = range(-place % _LONGEST_RUN, len(text), _LONGEST_RUN) if kind == "old" else ()
        for start, end in itertools.pairwise(sorted({0, *cuts, len(text)})):
            yield Piece(text[start:end], kind)
        place += len(text) * (kind != "added")


def _shared(first: list[Any], second: list[Any]) -> int:
    """Returns the length of their common start."""
    return len(os.path.commonprefix([first, second]))  # type: ignore[type-var]  # noqa: RUF071


def _shown(answer: Answer) -> list[int]:
    if answer.finish_reason:
        return answer.ids
    if answer.request.sampler.left_to_right and len(answer.ids) < len(answer.request.given):
        return list(answer.request.given)  # It is still reading a prefix, which it did not write.
    if isinstance(answer.request.sampler, Verified):  # Its proposals would only flicker.
        return answer.ids[: answer.settled]
    return answer.previews[0]


def _by_token(
    tokenizer: Tokenizer, context: list[int], earlier: list[int], ids: list[int]
) -> Iterator[Piece]:
    mask = tokenizer.vocabulary.mask
    old_texts, texts = _texts(tokenizer, context, earlier), _texts(tokenizer, context, ids)
    for change, start, end, first, last in _changes(earlier, ids):
        if change != "equal":
            gone = (old_texts[place] for place in range(start, end) if earlier[place] != mask)
            yield Piece("".join(gone), "rejected")
        kind: Kind = "old" if change == "equal" else "new"
        for place in range(first, last):
            yield Piece(MASK, "mask") if ids[place] == mask else Piece(texts[place], kind)


def _changes(earlier: list[int], ids: list[int]) -> list[tuple[str, int, int, int, int]]:
    """Returns `difflib`'s opcodes, without its quadratic time for a canvas or a growing text."""
    if len(earlier) == len(ids):
        kinds = ("equal" if x == y else "replace" for x, y in zip(earlier, ids, strict=True))
        return [(kind, i, i + 1, i, i + 1) for i, kind in enumerate(kinds)]
    same = _shared(earlier, ids)
    rest = difflib.SequenceMatcher(a=earlier[same:], b=ids[same:]).get_opcodes()
    moved = [(kind, i + same, j + same, k + same, m + same) for kind, i, j, k, m in rest]
    return [("equal", 0, same, 0, same), *moved]


def _texts(tokenizer: Tokenizer, context: list[int], ids: list[int]) -> list[str]:
    """Returns each token's text after the `context`, which for a control token is empty."""
    hidden = {*tokenizer.vocabulary.control, *(tokenizer.special if tokenizer.is_stock else ())}
    shown = [token for token in ids if token not in hidden]
    texts = iter(tokenizer.pieces([*context, *shown])[len(context) :])
    return ["" if token in hidden else next(texts) for token in ids]
