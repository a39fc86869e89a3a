"""How each kind of model reads a prompt. Callers ask a model's format, and never for its kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jaxdiff.data.conversations import Conversation, messages_of
from jaxdiff.data.encoding import Encoder, TooLong
from jaxdiff.errors import require
from jaxdiff.inference.drafts import with_draft
from jaxdiff.inference.editing import Windows
from jaxdiff.inference.requests import Job, Request, Tokenized
from jaxdiff.sampling.base import MethodSampler
from jaxdiff.storage import lengths
from jaxdiff.storage.workdir import ModelMetadata


@dataclass(frozen=True)
class PromptFormat:
    """The format of a model that answers a source with a text of its own, as BART does."""

    model: ModelMetadata

    takes_source: ClassVar[bool] = True
    edits: ClassVar[bool] = False  # whether an output is its source with edits

    @property
    def needs_source(self) -> bool:
        """Whether it cannot write from nothing."""
        return True

    @property
    def fills_plain_text(self) -> bool:
        """Whether a draft may come with no source, though the model takes one."""
        return False

    @property
    def longest_source(self) -> int:
        """In tokens: all that the network reads, unless the settings cut sources sooner."""
        data = self.model.settings.data
        is_cut = data.cut_sources and not (data.chat and self.model.tokenizer.chat_template)
        return data.max_source_len if is_cut else lengths.longest_source(self.model)

    def prompt_limits(self, most: int) -> tuple[int, int]:
        """Returns the most tokens of a prompt, up to `most`, and how many of them a row holds."""
        longest = min(most, self.longest_source)
        return longest, longest

    def job(self, prompt: str, prefix: str = "") -> Job:
        """Returns the job of answering a prompt with a text that begins with `prefix`."""
        return Job(prompt, prefix=prefix)

    def encode(self, encoder: Encoder, request: Request) -> Request:
        """Returns the request with the tokens of its job. Refuses what the sampler cannot do.

        The `encoder` puts a source within its chat template, or within its control tokens.
        """
        job = _with_last_answer_as_prefix(request.job)
        request = request._replace(job=job)
        if job.prefix:
            return self._with_prefix(encoder, request)
        is_tokenized = isinstance(job.source, Tokenized)
        source = job.source.ids if is_tokenized else encoder.sources([job.source])[0]  # type: ignore[attr-defined]
        request = request._replace(source=source)
        if job.draft is None:
            return request
        return with_draft(self.model, request, job.draft, self._most_tokens(request))

    def windows(self, requests: Sequence[Request]) -> Windows | None:
        """Returns the parts in which these requests are run, or None if each is run whole."""
        return None

    def require_room(self, request: Request, new_tokens: int) -> None:
        """Refuses a request whose source leaves no positions for `new_tokens`, or for any."""
        task = self.model.task
        positions = task.stock.positions if task.stock else task.shared_positions
        before = len(request.given) + self._positions_before_output(request)
        if positions and before + max(new_tokens, 1) > positions:
            raise TooLong(
                f"The model has {positions:,} positions. After {before:,} given tokens "
                f"they leave room for {positions - before:,} new ones, and not "
                f"{max(new_tokens, 1):,}."
            )

    def _positions_before_output(self, request: Request) -> int:
        """Returns those of the decoder's start token, and of a source that it reads too."""
        return 1 + (len(request.source) if self.model.task.shared_positions else 0)

    def _counted_before_output(self, request: Request) -> int:
        """Returns how many tokens `max_length` counts beside those of the text."""
        is_causal = self.model.settings.method.needs.causal
        return max(1, len(self.model.task.opening)) if is_causal else 2

    def _most_tokens(self, request: Request) -> int:
        """Returns how many tokens the text may have, with its prefix."""
        task = self.model.task
        limits = getattr(request.sampler, "max_length", 0), task.stock and task.stock.positions
        before = self._counted_before_output(request)
        return max(0, min([task.room, *(limit - before for limit in limits if limit)]))

    def _with_prefix(self, encoder: Encoder, request: Request) -> Request:
        settings = self.model.settings
        require(
            settings.method.needs.infills or not isinstance(request.sampler, MethodSampler),
            f"The sampler of {settings.method_name} takes no prefix. All of the built-in ones do.",
        )
        # A space belongs to the token after it, so the model is to write a last one.
        prefix = request.job.prefix.removesuffix(" ")
        source, given = encoder.with_continuation(request.job.source, prefix)
        request = request._replace(source=source)
        room = self._most_tokens(request)
        require(
            len(given) < room,
            f"The prefix has {len(given):,} tokens, and the text has room for {room:,}. "
            "max_new_tokens or max_length sets that.",
        )
        return request._replace(given=given, open_gaps=[len(given)])


class PlainText(PromptFormat):
    """The format of a model that was trained on texts alone. A prompt is the start of its text."""

    takes_source = False

    @property
    def needs_source(self) -> bool:
        return False

    def prompt_limits(self, most: int) -> tuple[int, int]:
        return most, 0

    def job(self, prompt: str, prefix: str = "") -> Job:
        return Job(prefix=prompt + prefix)


class Continuation(PromptFormat):
    """The format of a pretrained decoder, such as GPT-2 or LLaDA, which goes on from a source."""

    @property
    def needs_source(self) -> bool:
        return bool(self.model.tokenizer.chat_template)

    @property
    def fills_plain_text(self) -> bool:
        return self.model.tokenizer.is_stock

    def encode(self, encoder: Encoder, request: Request) -> Request:
        request = super().encode(encoder, request)
        job, tokenizer = request.job, self.model.tokenizer
        is_chat = encoder.is_chat(job.source) and not isinstance(job.source, Tokenized)
        is_plain = job.draft is None and not job.prefix and not is_chat
        has_text = not tokenizer.hidden.issuperset(request.source)
        return request._replace(continues_source=is_plain and has_text and tokenizer.is_stock)

    def require_room(self, request: Request, new_tokens: int) -> None:
        given = len(request.source) + len(request.given)
        limit = getattr(request.sampler, "max_length", 0)
        if limit and given >= limit:
            raise TooLong(
                f"max_length={limit} counts the source, which has {given:,} tokens. "
                "max_new_tokens counts only the output."
            )
        super().require_room(request, new_tokens)

    def _positions_before_output(self, request: Request) -> int:
        return len(request.source)

    def _counted_before_output(self, request: Request) -> int:
        return len(request.source)


class Editing(PromptFormat):
    """The format of `edit`, whose text starts as its source. It reads any length, in windows."""

    edits = True

    def prompt_limits(self, most: int) -> tuple[int, int]:
        return most, self.longest_source

    def encode(self, encoder: Encoder, request: Request) -> Request:
        job = request.job
        texts = [each["content"] for each in messages_of(job.source) if each["role"] == "user"]
        require(texts, "There is no message of the user's to edit.")
        require(
            job.draft is None and not (job.prefix or request.stop),
            "This model edits its sources, and so takes no prefix, stop or draft. Filling gaps "
            "needs an insertion model, or edit on plain text.",
        )
        ids, _ = self.model.tokenizer.encode_with_offsets(texts[-1])
        encoder.count_unknown([ids])
        return request._replace(job=job._replace(source=texts[-1]), source=ids)

    def windows(self, requests: Sequence[Request]) -> Windows:
        return Windows(self.model.task, self.longest_source, requests)


def format_of(model: ModelMetadata) -> PromptFormat:
    """Returns the model's prompt format."""
    if not model.settings.data.source:
        return PlainText(model)
    if model.settings.method.needs.edits:
        return Editing(model)
    return Continuation(model) if model.task.continues_source else PromptFormat(model)


def _with_last_answer_as_prefix(job: Job) -> Job:
    """Returns the job, with an assistant's message that closes its conversation as the prefix."""
    *before, last = messages_of(job.source)
    if not before or last["role"] != "assistant" or job.draft is not None:
        return job
    return job._replace(source=Conversation.of(before), prefix=last["content"] + job.prefix)
