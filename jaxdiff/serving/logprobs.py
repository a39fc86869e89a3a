"""The `logprobs` of a choice, in the shapes of OpenAI's two routes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference import detokenizer
from jaxdiff.inference.detokenizer import Spelling
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.results import Answer
from jaxdiff.inference.token_scores import token_scores

_LEAST = -9999.0  # OpenAI's, since JSON has no infinity


class Entry(NamedTuple):
    """A token, with any likeliest ones at its place. A prompt's first has no `logprob`."""

    spelling: Spelling
    logprob: float | None
    alternatives: Sequence[tuple[Spelling, float]] = ()


def of_output(tokenizer: Tokenizer, answer: Answer, count: int, text: str) -> list[Entry]:
    """Returns the first `count` tokens that were written, which begin with this `text`."""
    written = slice(len(answer.request.given), len(answer.request.given) + count)
    scores = (answer.log_probabilities or [])[written]
    spellings = detokenizer.spellings(tokenizer, answer.ids[written], text)
    return [Entry(x, max(score, _LEAST)) for x, score in zip(spellings, scores, strict=True)]


def rescored(loaded: LoadedModel, answer: Answer, text: str, top: int, echo: bool) -> list[Entry]:
    """Returns a finished answer's tokens with `top` alternatives, and under `echo` its prompt's."""
    tokenizer, request = loaded.tokenizer, answer.request
    ids = [*(request.source or [loaded.metadata.task.decoder_start]), *answer.ids]
    first = 0 if echo else len(ids) - len(answer.ids) + len(request.given)
    if echo and answer.finish_reason == "end":  # Clients that score drop the last token.
        ids.append(tokenizer.vocabulary.eos)
    scores = token_scores(loaded, ids)

    def alone(token: int) -> Spelling:
        utf8 = tokenizer.bytes_of(token)
        return Spelling(utf8.decode(errors="backslashreplace"), utf8)

    def entry(place: int, spelling: Spelling) -> Entry:
        if not place:
            return Entry(spelling, None)
        own, top_ids, top_scores = (each[place - 1].clip(_LEAST).tolist() for each in scores)
        alternatives = zip(map(alone, map(int, top_ids[:top])), top_scores, strict=False)
        return Entry(spelling, own, list(alternatives))

    return list(
        map(entry, itertools.count(first), detokenizer.spellings(tokenizer, ids[first:], text))
    )


def for_chat(entries: Sequence[Entry]) -> dict[str, Any]:
    """Returns them as /v1/chat/completions has them."""

    def token(spelling: Spelling, logprob: float | None) -> dict[str, Any]:
        return {"token": spelling.text, "logprob": logprob, "bytes": list(spelling.utf8)}

    content = [
        token(spelling, logprob) | {"top_logprobs": [token(*each) for each in alternatives]}
        for spelling, logprob, alternatives in entries
    ]
    return {"content": content}


def for_completion(entries: Sequence[Entry], first: int, text: str) -> dict[str, Any]:
    """Returns those from `first` on as /v1/completions has them, with their offsets in `text`."""
    lengths = (len(entry.spelling.text) for entry in entries)
    offsets = [min(end, len(text)) for end in itertools.accumulate(lengths, initial=0)]

    def likeliest(entry: Entry) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        pairs = [(entry.spelling, entry.logprob), *reversed(entry.alternatives)]
        return {spelling.text: logprob for spelling, logprob in pairs}

    return {
        "tokens": [entry.spelling.text for entry in entries[first:]],
        "token_logprobs": [entry.logprob for entry in entries[first:]],
        "top_logprobs": list(map(likeliest, entries[first:])),
        "text_offset": offsets[first:-1],
    }
