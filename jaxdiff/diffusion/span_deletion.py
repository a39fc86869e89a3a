"""Binomial deletion in which some rows are drafts: only a few spans of them can lose tokens."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import noising
from jaxdiff.diffusion.gaps import Gaps, every_gap
from jaxdiff.diffusion.schedules import Time
from jaxdiff.types import Deletion, Keys, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

MOST_SPANS = 3
MEAN_SPAN = 4.0  # tokens


class Noised(NamedTuple):
    """A batch of texts after the noise."""

    deletion: Deletion
    open_gaps: Gaps
    deleted_share: Float[Array, "batch"]  # the probability of each deletion
    time: Time  # that the network is told


def delete(keys: Keys, clean: Tokens, t: Time, draft_probability: float, pad: int) -> Noised:
    """Deletes each free token with probability t.

    In a draft only the spans are free, and the gaps between its other tokens are closed. Its time
    runs down from `draft_time`, as in sampling.
    """
    if not draft_probability:
        deletion = noising.binomial_deletion(fold(keys, "delete"), clean, 1 - t, pad)
        return Noised(deletion, every_gap(deletion.remaining), t, t)
    is_draft = uniform(fold(keys, "draft")) < draft_probability
    spans = random_spans(fold(keys, "spans"), clean, MOST_SPANS, MEAN_SPAN)
    free = jnp.where(is_draft[:, None], spans, token_rows.in_use(clean))
    survives = noising.survivors(fold(keys, "delete"), 1 - t, clean.ids.shape[1])
    deletion = noising.delete(clean, free & ~survives, pad)

    draft = noising.delete(clean, free, pad)
    start = draft_time(draft.remaining, gaps_beside(draft, free))
    return Noised(deletion, gaps_beside(deletion, free), t, start * t)


def draft_time(given: Tokens, open_gaps: Gaps) -> Time:
    """Returns k/(m + k), for m tokens whose gaps lack k in all, at `MEAN_SPAN` each.

    It says nothing of what they really lack, so the network must judge that from the text.
    """
    typical = MEAN_SPAN * jnp.maximum(open_gaps.sum(axis=1), 1)
    return typical / (typical + given.length)


def random_spans(
    keys: Keys, clean: Tokens, most: int, mean_length: float
) -> Bool[Array, "batch length"]:
    """Returns from 1 to `most` spans of geometric length at uniform places. They may overlap."""
    length = clean.length[:, None]
    count = 1 + jnp.floor(most * uniform(fold(keys, "count")))
    extra = jnp.log1p(-uniform(fold(keys, "size"), most)) / jnp.log1p(-1 / mean_length)
    sizes = jnp.minimum(1 + jnp.floor(extra), length)
    starts = jnp.floor((length - sizes + 1) * uniform(fold(keys, "start"), most))
    sizes = jnp.where(jnp.arange(most) < count[:, None], sizes, 0)
    offsets = jnp.arange(clean.ids.shape[1]) - starts[..., None]
    return ((offsets >= 0) & (offsets < sizes[..., None])).any(axis=1)


def gaps_beside(deletion: Deletion, free: Bool[Array, "batch length"]) -> Gaps:
    """Returns the gaps that have lost a `free` token, or lie next to one that remains."""
    rows, width = deletion.remaining.ids.shape
    row = jnp.arange(rows)[:, None]
    remains = free & ~deletion.deleted
    is_open = jnp.zeros((rows, width + 1), bool).at[row, deletion.gap].max(free)
    return is_open.at[row, deletion.gap - remains].max(free)
