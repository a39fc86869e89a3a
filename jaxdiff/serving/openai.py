"""Answers in the shapes of OpenAI's two routes, whole or as the chunks of a stream."""

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxdiff.data.infilling import OneGap
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.results import Answer, Result
from jaxdiff.serving import logprobs, thinking

Json = dict[str, Any]


class Asked(NamedTuple):
    """What a request says of its reply's form."""

    is_chat: bool
    stops: Sequence[str]
    max_tokens: int | None
    top: int | None  # how many alternatives each token's logprob comes with, or None for none
    echo: bool


class Choice(NamedTuple):
    """What has settled of a text, without whatever the request gave."""

    text: str
    tokens: int
    finish_reason: str | None


class Reply:
    """The reply to one request. It remembers how much of each choice it has sent."""

    def __init__(self, loaded: LoadedModel, model: str, asked: Asked) -> None:
        self._loaded = loaded
        self._tokenizer = loaded.tokenizer
        self._asked = asked
        self._sent: dict[int, Choice] = {}
        name = f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, answers: Sequence[Answer], n: int) -> Json:
        """Returns the reply that holds these finished answers, of which each prompt has `n`."""
        choices = [self._news(answer, "message") for answer in answers]
        kind = "chat.completion" if self._asked.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage(answers, n)}

    def chunk(self, answer: Answer) -> Json | None:
        """Returns the chunk with what has settled since the last, if anything has."""
        news = self._news(answer, "delta")
        return news and self._chunk([news])

    def usage_chunk(self, answers: Sequence[Answer], n: int) -> Json:
        """Returns the last chunk of a stream that asked for its usage."""
        return self._chunk([]) | {"usage": self._usage(answers, n)}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._asked.is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices}

    def _news(self, answer: Answer, field: str) -> Json | None:
        number = answer.request.number
        is_first = number not in self._sent
        sent = self._sent.get(number, Choice("", 0, None))
        choice = self._choice(answer)
        before, now = (self._texts(answer, each) for each in (sent, choice))
        texts = {name: now[name][len(before[name]) :] for name in now}
        if not (any(texts.values()) or choice.finish_reason):
            return None
        self._sent[number] = choice
        scores = self._logprobs_of(answer, sent, choice)
        news = {"index": number, "finish_reason": choice.finish_reason, "logprobs": scores}
        if not self._asked.is_chat:
            return news | {"text": self._echoed(answer) + texts["content"]}
        message = {name: text for name, text in texts.items() if text or name == "content"}
        return news | {field: message | ({"role": "assistant"} if is_first else {})}

    def _texts(self, answer: Answer, choice: Choice) -> dict[str, str]:
        """Returns the choice's text by its fields. A chat's thinking has one of its own."""
        if not (self._asked.is_chat and self._tokenizer.chat_template):
            return {"content": choice.text}
        last_given = [*answer.request.source, *answer.request.given][-8:]
        is_opened = self._tokenizer.decode(last_given).rstrip().endswith(thinking.OPENS)
        thoughts, content = thinking.split(choice.text, bool(choice.finish_reason), is_opened)
        return {"reasoning_content": thoughts, "content": content}

    def _echoed(self, answer: Answer) -> str:
        job = answer.request.job
        return job.source + job.prefix if self._asked.echo else ""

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
        if not self._asked.max_tokens or len(offsets) <= self._asked.max_tokens:
            return edited
        return Choice(
            edited.text[: offsets[self._asked.max_tokens - 1][1]], self._asked.max_tokens, "length"
        )

    def _at_stop(self, whole: Choice) -> Choice:
        """Cuts a filled gap or an edited text, which no stop string could end early."""
        places = [whole.text.index(stop) for stop in self._asked.stops if stop in whole.text]
        return Choice(whole.text[: min(places)], whole.tokens, "stop") if places else whole

    def _logprobs_of(self, answer: Answer, sent: Choice, choice: Choice) -> Json | None:
        top, echo = self._asked.top, self._asked.echo
        if top is None:
            return None
        text = self._echoed(answer) + choice.text
        if top or echo:
            entries = logprobs.rescored(self._loaded, answer, text, top, echo)
        else:
            entries = logprobs.of_output(self._tokenizer, answer, choice.tokens, text)
        if self._asked.is_chat:
            return logprobs.for_chat(entries[sent.tokens :])
        return logprobs.for_completion(entries, sent.tokens, text)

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
