"""An edited source: cut into windows that the network can read, and put together as spans."""

import difflib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import regex

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.report.diffs import diff_pieces


class Span(NamedTuple):
    """The characters `source[start:end]` become `text`."""

    start: int
    end: int
    text: str


class Change(NamedTuple):
    """The source's tokens from `start` to before `end` become `ids`."""

    start: int
    end: int
    ids: list[int]


def windows(length: int, room: int) -> list[range]:
    """Returns windows of `room` tokens that cover a text, and overlap by a third or more."""
    stride = max(1, 2 * room // 3)
    starts = [*range(0, length - room, stride), max(length - room, 0)]
    return [range(start, min(start + room, length)) for start in starts]


def changes_in(window: range, source: Sequence[int], output: Sequence[int]) -> list[Change]:
    """Returns what turns a window of the source's tokens into its output."""
    matcher = difflib.SequenceMatcher(
        a=source[window.start : window.stop], b=output, autojunk=False
    )
    return [
        Change(window.start + start, window.start + end, list(output[first:last]))
        for kind, start, end, first, last in matcher.get_opcodes()
        if kind != "equal"
    ]


def joined(parts: Sequence[range], changes: Sequence[list[Change]]) -> list[Change]:
    """Returns the changes of overlapping windows as those of one text.

    One window gives way to the next at a token that neither changes, as near to the middle of
    their overlap as there is one. So each edit is made with context on both sides.
    """
    seams = [-1]
    for (left, before), (right, after) in itertools.pairwise(zip(parts, changes, strict=True)):
        touched = {place for each in before + after for place in range(each.start, each.end)}
        # Among repeated tokens, two windows may put one edit at different places.
        near = {x for each in before + after for x in range(each.start - 3, each.end + 3)}
        overlap = range(max(right.start, seams[-1] + 1), left.stop)
        middle = (right.start + left.stop) // 2
        ranks = [(place in touched, place in near, abs(place - middle), place) for place in overlap]
        seams.append(min(ranks)[-1] if ranks else left.stop - 1)
    seams.append(parts[-1].stop)
    return [
        change
        for (first, last), own in zip(itertools.pairwise(seams), changes, strict=True)
        for change in own
        if first < change.start <= last and change.end <= last + (last < parts[-1].stop)
    ]


def changed(source: Sequence[int], changes: Sequence[Change]) -> list[int]:
    """Returns the source's tokens after the changes."""
    ids: list[int] = []
    done = 0
    for start, end, new in changes:
        ids += [*source[done:start], *new]
        done = end
    return [*ids, *source[done:]]


def spans_of(tokenizer: Tokenizer, source: str, changes: Sequence[Change]) -> list[Span]:
    """Returns the changes as spans of characters. A token owns the white space before it.

    A change that would split a grapheme, such as CRLF or a letter with its accent, is not made.
    """
    ids, offsets = tokenizer.encode_with_offsets(source)
    bounds = [0, *itertools.accumulate((end for _, end in offsets), max)]
    spans = []
    for start, end, new in _in_whole_characters(ids, offsets, changes):
        first, last = bounds[start], bounds[end]
        text = tokenizer.decode_continuation(new) if start else tokenizer.decode(new)
        if not start and _drops_its_space_at_the_start(tokenizer, ids[end : end + 1]):
            if not end:  # It is no longer the first word.
                text += " "
            elif not new:  # It now is.
                last = max(last + source[last].isspace(), offsets[end][0])
        # In GPT-2's tokens a word that has become the first still has its space.
        if not start and not source[:1].isspace():
            last += not text and source[last : last + 1] == " "
            text = text.removeprefix(" ")
        while first < last and text[:1] == source[first] and text[0].isspace():
            first, text = first + 1, text[1:]
        breaks_a_character = text.count("\ufffd") > source.count("\ufffd", first, last)
        if source[first:last] != text and not breaks_a_character:
            spans.append(Span(first, last, text))
    whole = {0, *(grapheme.end() for grapheme in regex.finditer(r"\X", source))}
    return [span for span in _in_order(spans) if span.start in whole and span.end in whole]


def applied(source: str, spans: Sequence[Span]) -> str:
    """Returns the source with the spans' texts. All else of it stays as it is."""
    return "".join(text for text, kind in diff_pieces(source, spans) if kind != "rejected")


def _drops_its_space_at_the_start(tokenizer: Tokenizer, token: list[int]) -> bool:
    return tokenizer.decode_continuation(token) == " " + tokenizer.decode(token)


def _in_whole_characters(
    ids: Sequence[int], offsets: Sequence[tuple[int, int]], changes: Sequence[Change]
) -> list[Change]:
    """Widens changes that begin or end within a character, and merges any that meet."""

    def splits(place: int) -> bool:
        return 0 < place < len(ids) and offsets[place][0] < offsets[place - 1][1]

    groups: list[tuple[int, int, list[Change]]] = []
    for change in changes:
        start, end, members = change.start, change.end, [change]
        while splits(start):
            start -= 1
        while splits(end):
            end += 1
        if groups and start <= groups[-1][1]:
            start, _, earlier = groups.pop()
            members = earlier + members
        groups.append((start, end, members))
    return [
        Change(start, end, changed(ids[start:end], [_moved(each, -start) for each in members]))
        for start, end, members in groups
    ]


def _moved(change: Change, by: int) -> Change:
    return Change(change.start + by, change.end + by, change.ids)


def _in_order(spans: list[Span]) -> list[Span]:
    """A first span that took in white space may reach into the second."""
    if len(spans) > 1 and spans[1].start < spans[0].end:
        spans[0] = spans[0]._replace(end=spans[1].start)
    return spans
