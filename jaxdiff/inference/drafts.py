"""The tokens of a text with gaps: open gaps for an insertion model, or masks on a canvas."""

import dataclasses

from jaxdiff.data.infilling import Draft, encode_draft, with_masks, word_ends
from jaxdiff.errors import require
from jaxdiff.inference.requests import Request
from jaxdiff.sampling.base import MethodSampler
from jaxdiff.sampling.canvas import CanvasSampler
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.values import convert


def with_draft(model: ModelMetadata, request: Request, draft: Draft, room: int) -> Request:
    """Returns the request with the draft as its given tokens. A canvas holds `room` of them."""
    require(not request.stop, "stop does not apply to a draft, all of which is kept.")
    where = f"Draft {request.number + 1}"
    if model.settings.method.needs.infills:
        return _with_open_gaps(model, request, draft, where)
    return _with_masks(model, request, draft, where, room)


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


def _with_masks(
    model: ModelMetadata, request: Request, draft: Draft, where: str, room: int
) -> Request:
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
