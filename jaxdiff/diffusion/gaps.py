"""What a network says of a text's gaps.

In the papers' form it reads `<s> x₁ … xₘ`, and the state at a token stands for the gap after it.
With gap slots it reads `<s> □ x₁ □ … xₘ □ </s>`, where □ is the mask token and stands for its gap:
a masked language model was taught to name the token at a mask, and not the one after a word.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.schedules import SMALLEST_TIME
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.types import (
    Deletion,
    Head,
    Hidden,
    Keys,
    Memory,
    Needs,
    Network,
    Task,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils import token_rows

Gaps = Bool[Array, "batch gaps"]


class GapStates(NamedTuple):
    """The network's output for each gap."""

    hidden: Hidden
    exists: Gaps
    scalars: Float[Array, "batch gaps"]  # -inf where there is no gap

    def missing(self) -> Float[Array, "batch"]:
        """Returns Δ̂ = Σ_i Δ̂_i, where the scalars are the logs of each gap's expected count."""
        return jnp.exp(self.scalars).sum(axis=1)


def insertion_needs(*, timed: bool, gap_slots: bool, closes_gaps: bool = False) -> Needs:
    """Returns what a method that reads gaps asks of the network and the batches."""
    return Needs(
        timed=timed,
        scalar_head=True,
        extra_tokens=("mask",) if gap_slots else (),
        infills=True,
        gap_slots=gap_slots,
        closes_gaps=closes_gaps,
    )


def every_gap(tokens: Tokens) -> Gaps:
    """Returns the m + 1 gaps around a row's m tokens."""
    return jnp.arange(tokens.ids.shape[1] + 1) <= tokens.length[:, None]


def slots_of(needs: Needs, tokens: Tokens, open_gaps: Gaps | None = None) -> Gaps | None:
    """Returns the gaps that get a slot. Only a network that learned from drafts has closed ones."""
    if not needs.gap_slots:
        return None
    return open_gaps if needs.closes_gaps else every_gap(tokens)


def pass_length(tokens: Tokens, slots: Gaps | None) -> Int[Array, "batch"]:
    """Returns how many positions `read_gaps` reads."""
    return tokens.length + 1 if slots is None else tokens.length + slots.sum(axis=1) + 2


def slotted_length(tokens: int) -> int:
    """Returns the `pass_length` of so many tokens with a slot in every gap."""
    return 2 * tokens + 3


def with_slots(
    vocabulary: Vocabulary, tokens: Tokens, slots: Gaps
) -> tuple[Tokens, Int[Array, "batch gaps"]]:
    """Returns the framed text with a mask in each gap of `slots`, and the places of those masks."""
    masks = jnp.full(slots.shape, vocabulary.mask_id)
    is_read = token_rows.interleave(slots, token_rows.in_use(tokens))
    text = token_rows.compact(token_rows.interleave(masks, tokens.ids), is_read, vocabulary.pad)
    places = jnp.arange(slots.shape[1]) + jnp.cumsum(slots, axis=1)
    return token_rows.frame(text, vocabulary), places


def read_gaps(
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    time: Float[Array, "batch"] | None,
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
    slots: Gaps | None = None,
) -> GapStates:
    """Returns one pass's gaps: in the papers' form, or else just those that have `slots`.

    If `rows` is given, the result means nothing in the others.
    """
    if slots is None:
        inputs = token_rows.prepend(task.vocabulary.bos, tokens)
        exists = every_gap(tokens)
        places = jnp.arange(exists.shape[1])[None]
    else:
        inputs, places = with_slots(task.vocabulary, tokens, slots)
        exists = slots
    if task.pass_width:
        inputs = token_rows.trim(inputs, task.pass_width)
    if time is not None:
        time = jnp.maximum(time, SMALLEST_TIME)  # Training never goes below it.
    hidden = decode_rows(rows, net, memory, inputs, time, dropout)
    if slots is not None or task.pass_width:
        hidden = jnp.take_along_axis(hidden, places[..., None], axis=1, mode="clip")
    return GapStates(hidden, exists, jnp.where(exists, net.scalar(hidden), -jnp.inf))


def log_shares(
    total: Float[Array, "batch"], scores: Float[Array, "batch gaps"], among: Gaps
) -> Float[Array, "batch gaps"]:
    """Returns log(total·softmax(scores)) over the gaps `among`, and −∞ in the others."""
    return jnp.log(total)[:, None] + jax.nn.log_softmax(scores, where=among)


def around(gaps: GapStates, missing: Float[Array, "batch"]) -> GapStates:
    """Makes the counts factors of an even share of `missing`, so that a new head starts near."""
    share = missing / jnp.maximum(gaps.exists.sum(axis=1), 1)
    return gaps._replace(scalars=gaps.scalars + jnp.log(share)[:, None])


def deleted_logits(
    gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion
) -> Float[Array, "batch"]:
    """Returns the sum, over the deleted tokens, of each one's logit in its gap."""
    hidden = jnp.take_along_axis(gaps.hidden, deletion.gap[..., None], axis=1)
    logits = vocabulary_head.logits_at(hidden, head, clean.ids)
    return jnp.where(deletion.deleted, logits, 0.0).sum(axis=1)


def joint_cross_entropy(
    gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion
) -> Float[Array, "batch"]:
    """Returns −Σ_deleted log p̂(gap, token), under one softmax over all (gap, token) pairs."""
    of_each_gap = vocabulary_head.log_normalizer(gaps.hidden, head)
    normalizer = jax.nn.logsumexp(of_each_gap, axis=1, where=gaps.exists)
    return deletion.deleted.sum(axis=1) * normalizer - deleted_logits(gaps, head, clean, deletion)
