"""From what a user asks for to the tokens that a sampler is given."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxdiff.data.conversations import Conversation, messages_of
from jaxdiff.data.encoding import Encoder, TooLong
from jaxdiff.data.infilling import Draft, encode_draft, with_masks, word_ends
from jaxdiff.errors import require
from jaxdiff.sampling.base import MethodSampler, SamplerSpec
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.canvas import CanvasSampler
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.values import convert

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


def edits_sources(model: ModelMetadata) -> bool:
    """Returns whether its outputs are its sources with edits."""
    return model.settings.method.needs.edits and bool(model.settings.data.source)


def encoded(model: ModelMetadata, encoder: Encoder, request: Request) -> Request:
    """Returns the request with the tokens of its job. Refuses what the sampler cannot do."""
    job = _without_conversation(request.job) if edits_sources(model) else _continued(request.job)
    request = request._replace(job=job)
    if edits_sources(model):
        require(
            job.draft is None and not (job.prefix or request.stop),
            "This model edits its sources, and so takes no prefix, stop or draft. Filling gaps "
            "needs an insertion model, or edit on plain text.",
        )
        ids, _ = model.tokenizer.encode_with_offsets(job.source)
        encoder.count_unknown([ids])
        return request._replace(source=ids)
    if job.prefix:
        return _with_prefix(model, encoder, request)
    if isinstance(job.source, Tokenized):
        source, is_chat = job.source.ids, False
    else:
        source, is_chat = encoder.sources([job.source])[0], encoder.is_chat(job.source)
    request = request._replace(source=source)
    if job.draft is None:
        is_plain = model.task.continues_source and not is_chat
        has_text = not model.tokenizer.hidden.issuperset(source)
        return request._replace(continues_source=is_plain and has_text and model.tokenizer.is_stock)
    require(not request.stop, "stop does not apply to a draft, all of which is kept.")
    where = f"Draft {request.number + 1}"
    if model.settings.method.needs.infills:
        return _with_open_gaps(model, request, job.draft, where)
    return _with_masks(model, request, job.draft, where)


def cache_room(request: Request, room: int) -> int:
    """Returns how many tokens can be written for the request, with its prefix."""
    sampler, prefix = request.sampler, len(request.given)
    if not isinstance(sampler, LeftToRight | BlockSampler):
        return room
    limits = room, sampler.max_length, sampler.max_new_tokens and sampler.max_new_tokens + prefix
    return max(prefix, min(filter(None, limits)))


def require_room(model: ModelMetadata, request: Request, new_tokens: int) -> None:
    """Refuses a request whose source leaves no positions for `new_tokens`, or for any."""
    task = model.task
    positions = task.stock.positions if task.stock else task.shared_positions
    if not positions:
        return
    before = len(request.given) + (not task.continues_source)
    before += len(request.source) if task.continues_source or task.shared_positions else 0
    limit = getattr(request.sampler, "max_length", 0)
    if limit and task.continues_source and before >= limit:
        raise TooLong(
            f"max_length={limit} counts the source, which has {before:,} tokens. "
            "max_new_tokens counts only the output."
        )
    if before + max(new_tokens, 1) > positions:
        raise TooLong(
            f"The model has {positions:,} positions. After {before:,} given tokens "
            f"they leave room for {positions - before:,} new ones, and not "
            f"{max(new_tokens, 1):,}."
        )


def _continued(job: Job) -> Job:
    """Returns the job, with an assistant's message that closes its conversation as the prefix."""
    *before, last = messages_of(job.source)
    if not before or last["role"] != "assistant" or job.draft is not None:
        return job
    return job._replace(source=Conversation.of(before), prefix=last["content"] + job.prefix)


def _without_conversation(job: Job) -> Job:
    """Returns the job of editing the user's last message."""
    texts = [each["content"] for each in messages_of(job.source) if each["role"] == "user"]
    require(texts, "There is no message of the user's to edit.")
    return job._replace(source=texts[-1])


def _with_prefix(model: ModelMetadata, encoder: Encoder, request: Request) -> Request:
    settings = model.settings
    require(
        settings.method.needs.infills or not isinstance(request.sampler, MethodSampler),
        f"The sampler of {settings.method_name} takes no prefix. All of the built-in ones do.",
    )
    # A space belongs to the token after it, so the model is to write a last one.
    prefix = request.job.prefix.removesuffix(" ")
    source, given = encoder.with_continuation(request.job.source, prefix)
    request = request._replace(source=source)
    room = _max_tokens(model, request)
    require(
        len(given) < room,
        f"The prefix has {len(given):,} tokens, and the text has room for {room:,}. "
        "max_new_tokens or max_length sets that.",
    )
    return request._replace(given=given, open_gaps=[len(given)])


def _with_open_gaps(model: ModelMetadata, request: Request, draft: Draft, where: str) -> Request:
    tokens = request.job.tokens
    require(
        not isinstance(tokens, list | tuple),
        f"{model.settings.method_name} chooses each gap's length. Give tokens as one number: "
        "about how many to add in all.",
    )
    require(
        tokens is None or not model.settings.method.needs.edits,
        "edit chooses how many tokens to add, and so takes no tokens.",
    )
    count = 0 if tokens is None else convert("tokens", tokens, int)
    require(tokens is None or count >= 1, "tokens must be at least 1.")
    given, open_gaps = encode_draft(model.tokenizer, draft, where)
    require(
        given or not count, f"{where} gives no text, so the number of tokens cannot be steered."
    )
    require(
        len(given) + max(count, 1) <= model.task.room,
        f"{where} has {len(given)} tokens and is to gain {count or 'more'}; "
        f"there is room for {model.task.room}.",
    )
    ends = word_ends(model.tokenizer, draft)
    return request._replace(given=given, open_gaps=open_gaps, expected=count, word_ends=ends)


def _with_masks(model: ModelMetadata, request: Request, draft: Draft, where: str) -> Request:
    name = model.settings.method_name
    sampler, tokens = request.sampler, request.job.tokens
    require(
        hasattr(model.settings.method, "canvas_layout") and model.task.vocabulary.blank is None,
        f"Infilling needs an insertion model, or a canvas without CTC, unlike this {name}."
        + " It takes a prefix." * (not isinstance(sampler, MethodSampler)),
    )
    require(
        tokens is not None,
        f"A gap of unknown length needs an insertion model. {name} fills gaps whose lengths "
        "tokens gives, as in tokens=3 or --tokens=2,3.",
    )
    require(
        isinstance(sampler, CanvasSampler) and not (sampler.left_to_right or sampler.merge_repeats),
        "Gaps of given lengths need sampler=confidence or paper, without merge_repeats.",
    )
    assert isinstance(sampler, CanvasSampler)
    each = tokens if isinstance(tokens, list | tuple) else [tokens]
    counts = [convert("tokens", count, int) for count in each]
    require(min(counts, default=0) >= 0, "tokens must not be negative.")
    room = _max_tokens(model, request)
    require(sum(counts) <= room, f"tokens is {sum(counts):,} in all; there is room for {room}.")
    given = with_masks(model.tokenizer, draft, counts, where)
    require(
        sampler.min_length - 2 <= len(given) <= room,
        f"{where} has {len(given)} tokens with its gaps. There is room for {room}, and any "
        "min_length must allow them.",
    )
    # Any minimum keeps the end token out of the gaps.
    sampler = dataclasses.replace(sampler, min_length=sampler.min_length or 1)
    return request._replace(sampler=sampler, given=given, open_gaps=[])


def _max_tokens(model: ModelMetadata, request: Request) -> int:
    """Returns the most tokens of text. `max_length` also counts what stands before them."""
    task = model.task
    limits = getattr(request.sampler, "max_length", 0), task.stock and task.stock.positions
    before = max(1, len(task.opening)) if model.settings.method.needs.causal else 2
    if task.continues_source:
        before = len(request.source)
    return max(0, min([task.room, *(limit - before for limit in limits if limit)]))
