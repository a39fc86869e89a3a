"""From the tokens that a sampler wrote to the text that a user gets."""

import os
from typing import Literal, NamedTuple, Self

from jaxdiff.data.infilling import completed
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.requests import Request

FinishReason = Literal["end", "length", "steps"]


class Answer(NamedTuple):
    """Where a request stands after some passes, in tokens."""

    request: Request
    sequence: int  # which of its texts
    ids: list[int]
    passes: int
    finish_reason: FinishReason | None  # None while it goes on
    settled: int  # how many of the first `ids` are final
    seconds: float  # its share of the time that its batches took
    previews: list[list[int]]  # of each candidate, as a replay shows them
    chosen: int  # the candidate that `ids` are of, once it has ended


class Result(str):
    """A generated text. It is a `str`, and also has:

    - `tokens`: the ids that the sampler wrote, without the start and end tokens
    - `passes`: how many passes of the network it took
    - `finish_reason`: `"end"` if the model ended it, `"length"` if it reached a limit on its
      length, `"steps"` if the sampler ran out of steps, and in a stream `None` until the last
    - `settled`: the start of it that no later pass will change
    """

    tokens: list[int]
    passes: int
    finish_reason: FinishReason | None
    settled: str
    seconds: float

    @classmethod
    def of(cls, tokenizer: Tokenizer, answer: Answer) -> Self:
        """Decodes an answer. A character of which only some bytes are settled is not."""
        text = _decode(tokenizer, answer.request, answer.ids)
        result = cls(text)
        result.tokens, result.passes = answer.ids, answer.passes
        result.finish_reason, result.seconds = answer.finish_reason, answer.seconds
        result.settled = text
        if not answer.finish_reason:
            start = _decode(tokenizer, answer.request, answer.ids[: answer.settled])
            result.settled = os.path.commonprefix([text, start.rstrip("\ufffd")])  # noqa: RUF071
        return result

    @property
    def unfinished(self) -> bool:
        """Whether anything but the model's own end stopped it."""
        return self.finish_reason != "end"


def _decode(tokenizer: Tokenizer, request: Request, ids: list[int]) -> str:
    """Returns the text. What was given keeps its characters, even those that no token spells."""
    job = request.job
    if job.draft is not None:
        return completed(tokenizer, job.draft, ids)
    if not job.prefix:
        return tokenizer.decode(ids)
    rest = tokenizer.decode_continuation(ids[len(request.given) :])
    return job.prefix + (rest.removeprefix(" ") if job.prefix.endswith(" ") else rest)
