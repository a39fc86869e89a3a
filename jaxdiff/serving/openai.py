"""Answers in the shapes of OpenAI's two routes, whole or as the chunks of a stream."""

import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxdiff.data.infilling import OneGap
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.results import Answer, Result

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class Choice(NamedTuple):
    """What has settled of a text, without whatever the request gave."""

    text: str
    tokens: int
    finish_reason: str | None


class Reply:
    """The reply to one request. It remembers how much of each choice it has sent."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: str,
        is_chat: bool,
        logprobs: bool,
        stops: Sequence[str],
        max_tokens: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._is_chat = is_chat
        self._logprobs = logprobs
        self._stops = stops
        self._max_tokens = max_tokens
        self._sent: dict[int, Choice] = {}
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, answers: Sequence[Answer], n: int) -> Json:
        """Returns the reply that holds these finished answers, of which each prompt has `n`."""
        choices = [self._news(answer, "message") for answer in answers]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage(answers, n)}

    def chunk(self, answer: Answer) -> Json | None:
        """Returns the chunk with what has settled since the last, if anything has."""
        news = self._news(answer, "delta")
        return news and self._chunk([news])

    def usage_chunk(self, answers: Sequence[Answer], n: int) -> Json:
        """Returns the last chunk of a stream that asked for its usage."""
        return self._chunk([]) | {"usage": self._usage(answers, n)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _news(self, answer: Answer, field: str) -> Json | None:
        number = answer.request.number
        is_first = number not in self._sent
        sent = self._sent.get(number, Choice("", 0, None))
        choice = self._choice(answer)
        text = choice.text[len(sent.text) :]
        if not (text or choice.finish_reason):
            return None
        self._sent[number] = choice
        logprobs = self._logprobs_of(answer, sent, choice) if self._logprobs else None
        news = {"index": number, "finish_reason": choice.finish_reason, "logprobs": logprobs}
        if not self._is_chat:
            return news | {"text": text}
        return news | {field: {"content": text} | ({"role": "assistant"} if is_first else {})}

    def _choice(self, answer: Answer) -> Choice:
        job = answer.request.job
        given = len(answer.request.given)
        is_whole = job.draft is not None or answer.changes is not None
        if is_whole and not answer.finish_reason:
            return Choice("", 0, None)
        result = Result.of(self._tokenizer, answer)
        if not answer.finish_reason:
            return Choice(result.settled[len(job.prefix) :], max(answer.settled - given, 0), None)
        reason = "length" if result.unfinished else "stop"
        if isinstance(job.draft, OneGap):
            before, after = job.draft.pieces
            mask = self._tokenizer.vocabulary.mask
            tokens = len(answer.ids) - sum(token != mask for token in answer.request.given)
            return self._at_stop(
                Choice(result[len(before) : len(result) - len(after)], tokens, reason)
            )
        if is_whole:
            return self._at_stop(self._at_limit(Choice(str(result), len(answer.ids), reason)))
        return Choice(result[len(job.prefix) :], len(answer.ids) - given, reason)

    def _at_limit(self, edited: Choice) -> Choice:
        """Cuts an edited text to `max_tokens`, by its own characters."""
        _, offsets = self._tokenizer.encode_with_offsets(edited.text)
        if not self._max_tokens or len(offsets) <= self._max_tokens:
            return edited
        return Choice(edited.text[: offsets[self._max_tokens - 1][1]], self._max_tokens, "length")

    def _at_stop(self, whole: Choice) -> Choice:
        """Cuts a filled gap or an edited text, which no stop string could end early."""
        places = [whole.text.index(stop) for stop in self._stops if stop in whole.text]
        return Choice(whole.text[: min(places)], whole.tokens, "stop") if places else whole

    def _logprobs_of(self, answer: Answer, sent: Choice, choice: Choice) -> Json:
        given = len(answer.request.given)
        new = slice(given + sent.tokens, given + choice.tokens)
        pieces = self._tokenizer.pieces(answer.ids[: new.stop])
        texts = pieces[new]
        scores = [max(score, _LEAST_LOGPROB) for score in (answer.log_probabilities or [])[new]]
        if self._is_chat:
            content = [
                {"token": text, "logprob": score, "bytes": list(text.encode()), "top_logprobs": []}
                for text, score in zip(texts, scores, strict=True)
            ]
            return {"content": content}
        offsets = [*itertools.accumulate(map(len, pieces[given:]), initial=0)]
        return {
            "tokens": texts,
            "token_logprobs": scores,
            "top_logprobs": [{text: score} for text, score in zip(texts, scores, strict=True)],
            "text_offset": offsets[sent.tokens : choice.tokens],
        }

    def _usage(self, answers: Sequence[Answer], n: int) -> Json:
        prompt = sum(prompt_tokens(self._tokenizer, answer) for answer in answers[::n])
        completion = sum(choice.tokens for choice in self._sent.values())
        cached = sum(answer.cached_tokens for answer in answers[::n])
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def prompt_tokens(tokenizer: Tokenizer, answer: Answer) -> int:
    """Returns how many tokens the request gave: those of its source, its prefix and its draft."""
    given: Iterable[int] = answer.request.given
    return len(answer.request.source) + sum(token != tokenizer.vocabulary.mask for token in given)


def error(status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
    """Returns the body of an error."""
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
