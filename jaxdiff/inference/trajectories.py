"""How an output came about: the drafts at the steps that changed it, as pieces of text."""

import difflib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxdiff.data.tokenizer import Tokenizer

_MOST_FRAMES = 200


class Piece(NamedTuple):
    text: str
    kind: Literal["old", "new", "mask"]


class Frame(NamedTuple):
    step: int  # how many have been taken
    pieces: list[Piece]


def frames(tokenizer: Tokenizer, drafts: Sequence[list[int]], output: list[int]) -> list[Frame]:
    changed = [
        (step, ids) for step, ids in enumerate(drafts) if not step or ids != drafts[step - 1]
    ]
    shown = changed[:: -(-len(changed) // _MOST_FRAMES)]
    if shown[-1][1] != output:
        shown.append((len(drafts), output))
    befores = [shown[0][1], *(ids for _, ids in shown)]
    return [
        Frame(step, _pieces(tokenizer, before, ids))
        for before, (step, ids) in zip(befores, shown, strict=False)
    ]


def _pieces(tokenizer: Tokenizer, before: list[int], ids: list[int]) -> list[Piece]:
    vocabulary, old = tokenizer.vocabulary, _unchanged(before, ids)
    text_places = [place for place, token in enumerate(ids) if token not in vocabulary.control]
    texts = dict(
        zip(text_places, tokenizer.pieces([ids[place] for place in text_places]), strict=True)
    )
    return [
        Piece("", "mask")
        if token == vocabulary.mask
        else Piece(texts[place], "old" if place in old else "new")
        for place, token in enumerate(ids)
        if token == vocabulary.mask or texts.get(place)
    ]


def _unchanged(before: list[int], ids: list[int]) -> set[int]:
    """On a canvas tokens keep their places; insertion moves them."""
    if len(before) == len(ids):
        return {place for place, token in enumerate(ids) if token == before[place]}
    blocks = difflib.SequenceMatcher(a=before, b=ids, autojunk=False).get_matching_blocks()
    return {start + offset for _, start, size in blocks for offset in range(size)}
