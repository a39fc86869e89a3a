"""The text of a request's tokens. Results, streams, stop strings and the server all come here."""

import codecs
import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxdiff.data.infilling import completed
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.requests import Request


class Spelling(NamedTuple):
    """What one token adds to a text."""

    text: str  # the characters that it completes
    utf8: bytes  # its own bytes, which may be a part of a character


def decode(tokenizer: Tokenizer, request: Request, ids: Sequence[int]) -> str:
    """Returns the output's text. What was given keeps its characters, even if no token spells them.

    After a source that it continues, the source and this text are the decoding of all the ids.
    """
    job = request.job
    if job.draft is not None:
        return completed(tokenizer, job.draft, list(ids))
    shown = _in_stop_strings(tokenizer, tuple(request.stop))
    if not job.prefix:
        return tokenizer.text(ids, request.continues_source, shown)
    rest = tokenizer.text(ids[len(request.given) :], True, shown)
    return job.prefix + (rest.removeprefix(" ") if job.prefix.endswith(" ") else rest)


def spellings(tokenizer: Tokenizer, ids: Sequence[int], text: str) -> list[Spelling]:
    """Returns each token's part of `text`, which is their decoding, or the start of it."""
    utf8 = [b"" if token in tokenizer.hidden else tokenizer.bytes_of(token) for token in ids]
    first = next((place for place, own in enumerate(utf8) if own), None)
    joined = b"".join(utf8)
    if first is not None and _indent(joined) > _indent(text.encode()):
        utf8[first] = utf8[first].removeprefix(b" ")  # which a text's first word loses
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    parts = [decoder.decode(own) for own in utf8]
    if parts and text.endswith("\ufffd"):  # It was cut within a character.
        parts[-1] += decoder.decode(b"", final=True)
    return list(map(Spelling, parts, utf8))


def stop_place(request: Request, text: str) -> int | None:
    """Returns where the first stop string after the prefix begins."""
    places = (text.find(stop, len(request.job.prefix)) for stop in request.stop)
    return min((place for place in places if place >= 0), default=None)


def without_start_of(endings: Sequence[str], text: str, first: int = 0) -> str:
    """Returns the text less any end of it, from `first` on, that may yet become one of these."""
    first = max(first, len(text) - max(map(len, endings), default=0))
    for place in range(first, len(text)):
        if any(ending.startswith(text[place:]) for ending in endings):
            return text[:place]
    return text


@functools.lru_cache(maxsize=64)
def _in_stop_strings(tokenizer: Tokenizer, stops: tuple[str, ...]) -> frozenset[int]:
    """Returns the special tokens that these spell, which a text must show in order to stop."""
    spelt = {token for stop in stops for token, _, _ in tokenizer.with_spans(stop)}
    return frozenset(spelt & tokenizer.special - {tokenizer.unknown})


def _indent(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
