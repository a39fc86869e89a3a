"""One text to write: a Job as the user gave it, and a Request as a sampler is given it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxdiff.data.infilling import Draft
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.left_to_right import LeftToRight

Refusal = Literal["too_long", "no_source"]


class Job(NamedTuple):
    """One text to write, as the user gave it."""

    source: str = ""
    draft: Draft | None = None  # a text with gaps, or keywords
    tokens: int | Sequence[int] | None = None  # to add to the draft, or to each of its gaps
    prefix: str = ""


class Request(NamedTuple):
    """One text to write, in tokens. Its random keys come from its `seed` and `number` alone."""

    source: Sequence[int]
    sampler: SamplerSpec
    seed: int = 0
    number: int = 0
    job: Job = Job()
    given: Sequence[int] = ()  # tokens that the text must keep
    open_gaps: Sequence[int] = (0,)  # where it may grow; gap i lies before given token i
    expected: float = 0.0  # about how many tokens to add; 0 if the user did not say
    word_ends: Sequence[int] = ()  # the gaps that follow a given word
    stop: Sequence[str] = ()  # strings before the first of which the text ends
    refusal: Refusal | None = None  # With one it is not run, and its text is empty.
    source_cut: bool = False
    continues_source: bool = False  # whether the source and the output read as one text
    window: range = range(0)  # under `edit`, which tokens of a longer source these are


class Tokenized(str):
    """A source that was given as its `ids`, to which nothing is added. It reads as their text."""

    ids: Sequence[int]


def cache_room(request: Request, room: int) -> int:
    """Returns how many tokens can be written for the request, with its prefix."""
    sampler, prefix = request.sampler, len(request.given)
    if not isinstance(sampler, LeftToRight | BlockSampler):
        return room
    limits = room, sampler.max_length, sampler.max_new_tokens and sampler.max_new_tokens + prefix
    return max(prefix, min(filter(None, limits)))
