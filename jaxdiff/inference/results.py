"""From the tokens that a sampler wrote to the text that a user gets."""

import bisect
import os
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.detokenizer import decode, stop_place, without_start_of
from jaxdiff.inference.edited import Change, Span, applied, spans_of
from jaxdiff.inference.requests import Refusal, Request

FinishReason = Literal["end", "stop", "length", "steps"] | Refusal
# The starts of what `clean_up_tokenization_spaces` joins to the word before, as in "do n't".
_MAY_JOIN = re.compile(r" (n'?|'[vr]?)?\Z")


class Answer(NamedTuple):
    """Where a request stands after some passes, in tokens."""

    request: Request
    sequence: int  # which of its texts
    ids: list[int]
    finish_reason: FinishReason | None  # None while it goes on
    passes: int = 0
    settled: int = 0  # how many of the first `ids` are final
    seconds: float = 0.0  # its share of the time that its batches took
    previews: Sequence[list[int]] = ()  # of each candidate, as a replay shows them
    chosen: int = 0  # the candidate that `ids` are of, once it has ended
    log_probabilities: list[float] | None = None  # of `ids`
    changes: Sequence[Change] | None = None  # of the source's tokens, if `ids` are those edited
    cached_tokens: int = 0  # of the source, which a server had read for an earlier request


class Result(str):
    """A generated text. It is a `str`, and also has:

    - `tokens`: the ids that the sampler wrote, without the start and end tokens
    - `logprobs`: each one's log-probability before any temperature or rule, under `plain`,
      `verified`, a canvas's `confidence`, and `jacobi` at its default `steps`; otherwise `None`
    - `sampler`: the name of the algorithm that wrote it
    - `passes`: how many passes of the network it took
    - `finish_reason`: `"end"` if the model ended it, `"stop"` at a stop string, `"length"` at a
      limit on its length, `"steps"` if the sampler ran out of steps, and in a stream `None` until
      the last. In a file, `"too_long"` marks a source that was refused. `"no_source"` marks a row
      whose source's columns are empty
    - `source_cut`: whether the model read only a part of the source
    - `settled`: the start of it that no later pass will change
    - `edits`: under `edit`, the spans `(start, end, text)` of the source's characters that were
      replaced; otherwise `None`
    - `preview`: in a stream, the text with `▒` for each mask that is still to be filled
    """

    tokens: list[int]
    logprobs: list[float] | None
    sampler: str
    passes: int
    finish_reason: FinishReason | None
    source_cut: bool
    settled: str
    preview: str
    edits: list[Span] | None
    seconds: float

    @classmethod
    def of(cls, tokenizer: Tokenizer, answer: Answer) -> Self:
        """Decodes an answer. A character of which only some bytes are settled is not."""
        request = answer.request
        edits = None
        if answer.changes is not None:
            edits = spans_of(tokenizer, request.job.source, answer.changes)
            text = applied(request.job.source, edits)
        else:
            text = "" if request.refusal else decode(tokenizer, request, answer.ids)
            text = text[: stop_place(request, text)]
        result = cls(text)
        result.edits = edits
        result.sampler = request.sampler.algorithm
        result.tokens, result.logprobs = answer.ids, answer.log_probabilities
        result.passes, result.seconds = answer.passes, answer.seconds
        result.finish_reason = answer.finish_reason
        result.source_cut = request.source_cut
        result.settled = result.preview = text
        if not answer.finish_reason:
            start = decode(tokenizer, request, answer.ids[: answer.settled]).rstrip("\ufffd")
            if tokenizer.conventions and tokenizer.conventions.cleans_up:
                start = _MAY_JOIN.sub("", start)
            start = without_start_of(request.stop, start, len(request.job.prefix))
            result.settled = os.path.commonprefix([text, start])  # noqa: RUF071
            if answer.previews and tokenizer.vocabulary.mask in answer.previews[0]:
                result.preview = _with_masks(tokenizer, answer.previews[0])
        return result

    @property
    def unfinished(self) -> bool:
        """Whether a limit stopped it, and not its end token or a stop string."""
        return self.finish_reason not in ("end", "stop")


def at_stop(tokenizer: Tokenizer, answer: Answer) -> Answer:
    """Ends the answer at the first of its settled tokens that completes a stop string, if any.

    `Result.of` then cuts the text before the stop string, which may begin within a token.
    """

    def has_stop(count: int) -> bool:
        text = decode(tokenizer, answer.request, answer.ids[:count])
        return stop_place(answer.request, text) is not None

    final = len(answer.ids) if answer.finish_reason else answer.settled
    if not has_stop(final):
        return answer
    count = bisect.bisect_left(range(final), True, key=has_stop)
    scores = answer.log_probabilities and answer.log_probabilities[:count]
    return answer._replace(ids=answer.ids[:count], finish_reason="stop", log_probabilities=scores)


def at_limit(max_tokens: int, answer: Answer) -> Answer:
    """Ends a text that has settled more than `max_tokens`. Of a draft, it cuts the one gap."""
    request = answer.request
    final = len(answer.ids) if answer.finish_reason else answer.settled
    if final <= len(request.given) + max_tokens:
        return answer
    [gap] = request.open_gaps
    most = gap + max_tokens
    ids = [*answer.ids[:most], *request.given[gap:]]
    scores = answer.log_probabilities and answer.log_probabilities[:most]
    return answer._replace(ids=ids, finish_reason="length", log_probabilities=scores)


def _with_masks(tokenizer: Tokenizer, canvas: list[int]) -> str:
    """Returns the canvas as text, with `▒` for a mask and nothing for another control token."""
    vocabulary = tokenizer.vocabulary
    texts = iter(tokenizer.pieces([token for token in canvas if token not in vocabulary.control]))
    marks = dict.fromkeys(vocabulary.control, "") | {vocabulary.mask_id: "▒"}
    return "".join(marks[token] if token in marks else next(texts) for token in canvas)
