"""How an output came about: the previews at the steps that changed it, as pieces of text."""

import difflib
import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.results import Answer, Result
from jaxdiff.report.diffs import diff_pieces
from jaxdiff.sampling.speculative import Speculative
from jaxdiff.utils.integers import ceil_divide

_MOST_FRAMES = 200
Kind = Literal["old", "new", "mask", "accepted", "rejected", "added"]


class Piece(NamedTuple):
    """A token's text, and whether the frame before had it or what became of it as a proposal."""

    text: str
    kind: Kind


class Frame(NamedTuple):
    """A sampler's state, as it is shown."""

    step: int  # how many have been taken
    pieces: list[Piece]


class Replay(NamedTuple):
    """A text, and the frames that led to it. A notebook shows them, with a slider."""

    text: str
    frames: list[Frame]

    def _repr_html_(self) -> str:
        from jaxdiff.report.page import embedded_replay  # Its plots are slow to import.

        return embedded_replay(self.frames)


def replay_of(tokenizer: Tokenizer, history: Sequence[Answer]) -> Replay:
    """Returns the replay of a request's answers, from before its first pass to after its last."""
    *before, last = history
    if last.changes is not None:
        return _replay_of_edits(tokenizer, history)
    previews = [answer.previews[last.chosen] for answer in before or history]
    show = verified_frames if isinstance(last.request.sampler, Speculative) else frames
    return Replay(Result.of(tokenizer, last), show(tokenizer, previews, last.ids))


def _replay_of_edits(tokenizer: Tokenizer, history: Sequence[Answer]) -> Replay:
    """Each frame is the source with the edits so far."""
    source = history[0].request.job.source
    runs = itertools.groupby(history, key=lambda answer: answer.ids)
    changed = [next(answers) for _, answers in runs]
    shown = []
    for answer in changed[:: -ceil_divide(len(changed), _MOST_FRAMES)][::-1]:
        pieces: Any = diff_pieces(source, Result.of(tokenizer, answer).edits or [])
        shown.append(Frame(answer.passes, list(itertools.starmap(Piece, pieces))))
    return Replay(Result.of(tokenizer, history[-1]), shown)


def frames(tokenizer: Tokenizer, previews: Sequence[list[int]], output: list[int]) -> list[Frame]:
    """Returns a frame for each preview that changed, thinned out if many, and for the output."""
    changed = [
        (step, ids) for step, ids in enumerate(previews) if not step or ids != previews[step - 1]
    ]
    stride = ceil_divide(len(changed), _MOST_FRAMES)
    shown = changed[::stride]
    if shown[-1][1] != output:
        shown.append((len(previews), output))
    befores = [shown[0][1], *(ids for _, ids in shown)]
    return [
        Frame(step, _pieces(tokenizer, before, ids))
        for before, (step, ids) in zip(befores, shown, strict=False)
    ]


def verified_frames(
    tokenizer: Tokenizer, previews: Sequence[list[int]], output: list[int]
) -> list[Frame]:
    """Returns for each pass the settled text, the proposals' fate, and the token that it chose.

    `previews` holds what each pass read. The last frame is the output alone.
    """
    texts = tokenizer.pieces(output)
    shown = []
    settled = 0
    for step, read in enumerate(previews, 1):
        pairs = enumerate(zip(read, output, strict=False))
        agreed = next((place for place, (x, y) in pairs if x != y), min(len(read), len(output)))
        parts: dict[Kind, list[str]] = {
            "old": texts[:settled],
            "accepted": texts[settled:agreed],
            "rejected": ["".join(tokenizer.pieces(read)[agreed:])],
            "new": texts[agreed : agreed + 1],
        }
        pieces = [Piece(text, kind) for kind, part in parts.items() for text in part if text]
        shown.append(Frame(step, pieces))
        settled = agreed + 1
    last = Frame(len(previews), [Piece(text, "old") for text in texts if text])
    return [*shown[:: ceil_divide(len(shown), _MOST_FRAMES)], last]


def _pieces(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> list[Piece]:
    vocabulary = tokenizer.vocabulary
    old = _unchanged(before, ids)
    text_places = [place for place, token in enumerate(ids) if token not in vocabulary.control]
    text_ids = [ids[place] for place in text_places]
    texts = dict(zip(text_places, tokenizer.pieces(text_ids), strict=True))
    pieces = []
    for place, token in enumerate(ids):
        if token == vocabulary.mask:
            pieces.append(Piece("", "mask"))
        elif texts.get(place):
            pieces.append(Piece(texts[place], "old" if place in old else "new"))
    return pieces


def _unchanged(before: list[int], ids: list[int]) -> set[int]:
    """On a canvas tokens keep their places; insertion moves them."""
    if len(before) == len(ids):
        return {place for place, token in enumerate(ids) if token == before[place]}
    blocks = difflib.SequenceMatcher(a=before, b=ids, autojunk=False).get_matching_blocks()
    return {start + offset for _, start, size in blocks for offset in range(size)}
