"""From what a user asks for to the tokens that a sampler is given, and back to text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from jaxdiff.config import convert
from jaxdiff.data.infilling import Draft, completed, encode_draft, with_masks, word_ends
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require
from jaxdiff.inference.generation import Answer, Request, Step
from jaxdiff.sampling.confidence import UnmaskingOptions
from jaxdiff.sampling.drafts import settles_from_the_left
from jaxdiff.sampling.numbers import is_steerable
from jaxdiff.settings import Settings
from jaxdiff.types import Task


class Job(NamedTuple):
    """One text to write."""

    source: str = ""
    draft: Draft | None = None
    tokens: int | Sequence[int] | None = None  # to add to the draft, or to each of its gaps
    prefix: str = ""


class Prediction(NamedTuple):
    """The text that was written for a job."""

    text: str
    unfinished: bool  # the sampler ran out of steps, or reached the maximum length
    passes: int  # of the network
    tokens: int  # that were written, with the end token if there was one
    seconds: float = 0.0  # its share of its batch's time


class Update(str):
    """The text after a pass. `settled` is the start of it that no later pass will change."""

    settled: str

    def __new__(cls, text: str, settled: str = "") -> Self:
        update = super().__new__(cls, text)
        update.settled = settled
        return update


@dataclass(frozen=True)
class Translator:
    """Between a model's jobs and its sampler's tokens, under the sampler's `options`."""

    settings: Settings
    tokenizer: Tokenizer
    task: Task
    options: Any

    def request(self, number: int, job: Job, source: list[int]) -> Request:
        """Refuses what the method cannot do. `source` is the job's, encoded."""
        if job.draft is None:
            return self._with_prefix(job, source) if job.prefix else Request(source)
        where = f"Draft {number}"
        if self.settings.method.needs.infills:
            return self._to_insert(where, job.draft, job.tokens, source)
        return self._on_a_canvas(where, job.draft, job.tokens, source)

    def prediction(self, job: Job, answer: Answer) -> Prediction:
        """With the text as the user is to get it."""
        tokens = len(answer.ids) + (not answer.unfinished)
        text = self.text(job, answer.ids)
        return Prediction(text, answer.unfinished, answer.passes, tokens, answer.seconds)

    def update(self, job: Job, step: Step) -> Update:
        """A character of which only some bytes are settled is not."""
        text = self.text(job, step.ids)
        if step.is_last:
            return Update(text, text)
        settled = self.text(job, step.ids[: step.settled]).rstrip("\ufffd")
        return Update(text, os.path.commonprefix([text, settled]))  # noqa: RUF071 (no paths)

    def text(self, job: Job, ids: list[int]) -> str:
        """What was given keeps its own characters, even if the tokenizer cannot spell them."""
        if job.draft is not None:
            return completed(self.tokenizer, job.draft, ids)
        if not job.prefix:
            return self.tokenizer.decode(ids)
        rest = self.tokenizer.decode_continuation(ids[len(self._prefix_tokens(job)) :])
        return job.prefix + (rest.removeprefix(" ") if job.prefix.endswith(" ") else rest)

    def _prefix_tokens(self, job: Job) -> list[int]:
        # A space belongs to the token after it, so the model is to write a last one.
        texts = [job.prefix.removesuffix(" ")]
        goes_on = job.source and self.task.continues_source and not self.tokenizer.chat
        encode = self.tokenizer.encode_continuations if goes_on else self.tokenizer.encode
        return encode(texts)[0]

    def _with_prefix(self, job: Job, source: list[int]) -> Request:
        method = self.settings.method
        require(
            is_steerable(method) or method.needs.infills,
            f"{self.settings.method_name} takes no prefix. All of the built-in methods do.",
        )
        given = self._prefix_tokens(job)
        room = self._room(source)
        require(
            len(given) < room,
            f"The prefix has {len(given):,} tokens, and the text has room for {room:,}. "
            "max_length and data.max_target_len set that.",
        )
        return Request(source, given, open_gaps=[len(given)])

    def _room(self, source: Sequence[int]) -> int:
        """The most tokens of text. `max_length` also counts what stands before them."""
        limits = [
            getattr(self.options, "max_length", 0),
            self.task.stock and self.task.stock.positions,
        ]
        if self.task.continues_source:
            before = len(source)
        else:
            before = max(1, len(self.task.opening)) if self.settings.method.needs.causal else 2
        return max(0, min([self.task.room, *(limit - before for limit in limits if limit)]))

    def _to_insert(self, where: str, draft: Draft, tokens: Any, source: list[int]) -> Request:
        require(
            not _is_a_list(tokens),
            f"{self.settings.method_name} chooses each gap's length. Give tokens as one number: "
            "about how many to add in all.",
        )
        count = 0 if tokens is None else convert("tokens", tokens, int)
        require(tokens is None or count >= 1, "tokens must be at least 1.")
        given, open_gaps = encode_draft(self.tokenizer, draft, where)
        require(
            given or not count, f"{where} gives no text, so the number of tokens cannot be steered."
        )
        require(
            len(given) + max(count, 1) <= self.task.room,
            f"{where} has {len(given)} tokens and is to gain {count or 'more'}; "
            f"there is room for {self.task.room}.",
        )
        return Request(source, given, open_gaps, count, word_ends(self.tokenizer, draft))

    def _on_a_canvas(self, where: str, draft: Draft, tokens: Any, source: list[int]) -> Request:
        name = self.settings.method_name
        require(
            has_sized_gaps(self.settings),
            f"Infilling needs an insertion model, or a canvas without CTC, unlike this {name}."
            + " It takes a prefix." * is_steerable(self.settings.method),
        )
        require(
            tokens is not None,
            f"A gap of unknown length needs an insertion model. {name} fills gaps whose lengths "
            "tokens gives, as in tokens=3 or --tokens=2,3.",
        )
        merges = getattr(self.options, "merge_repeats", False)
        require(
            not (settles_from_the_left(self.options) or merges),
            "Gaps of given lengths need sampler=confidence or paper, without merge_repeats.",
        )
        counts = [convert("tokens", x, int) for x in (tokens if _is_a_list(tokens) else [tokens])]
        require(min(counts, default=0) >= 0, "tokens must not be negative.")
        room = self._room(source)
        require(sum(counts) <= room, f"tokens is {sum(counts):,} in all; there is room for {room}.")
        given = with_masks(self.tokenizer, draft, counts, where)
        require(
            self.options.min_length - 2 <= len(given) <= room,
            f"{where} has {len(given)} tokens with its gaps. There is room for {room}, and any "
            "min_length must allow them.",
        )
        return Request(source, given, open_gaps=[])


def has_sized_gaps(settings: Settings) -> bool:
    """Whether the method writes on a canvas whose places are tokens."""
    method = settings.method
    on_canvas = is_steerable(method) and isinstance(settings.sample, UnmaskingOptions)
    return on_canvas and "blank" not in method.needs.extra_tokens


def _is_a_list(tokens: Any) -> bool:
    return isinstance(tokens, list | tuple)
