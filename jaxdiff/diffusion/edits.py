"""What a network says of a text's edits, and how edits are made.

It reads `<s> x₁ … xₘ </s>`, where the state at a token also stands for the gap after it. With gap
slots a mask stands for each gap, as in `diffusion.gaps`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import gaps
from jaxdiff.diffusion.gaps import Gaps
from jaxdiff.diffusion.schedules import SMALLEST_TIME, Time
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.types import Hidden, Keys, Memory, SkippingNetwork, Task, Tokens
from jaxdiff.utils import token_rows

Flags = Bool[Array, "batch length"]

SLACK = 4  # tokens by which a text may outgrow both its start and its end


class EditCounts(NamedTuple):
    """The logs of how many edits each place still needs. Divided by the time they are rates.

    They are −∞ where there is no token or no gap.
    """

    delete: Float[Array, "batch length"]
    substitute: Float[Array, "batch length"]
    insert: Float[Array, "batch gaps"]
    # For the vocabulary projection: of each gap and token in turn, as `token_rows.interleave` has.
    states: Float[Array, "batch 2*length+1 width"]

    def expected(self) -> tuple[Array, Array, Array]:
        """Returns Δ̂ of deletion, substitution and insertion. A token takes at most one of each."""
        delete = jnp.exp(jnp.minimum(self.delete, 0))
        substitute = jnp.exp(jnp.minimum(self.substitute, 0))
        return delete, substitute, jnp.exp(self.insert)

    def total(self) -> Float[Array, "batch"]:
        """Returns how many edits the text needs in all."""
        return jnp.concatenate(self.expected(), axis=1).sum(axis=1)


class Edits(NamedTuple):
    """At most one edit of each token, and one insertion in each gap."""

    deletes: Flags
    substitutes: Flags
    inserts: Gaps
    ids: Int[Array, "batch 2*length+1"]  # the new tokens, of each gap and token in turn


class EditedText(NamedTuple):
    """A text, and where it may change."""

    tokens: Tokens
    open_gaps: Gaps
    is_given: Flags  # Such a token stays as it is.
    word_ends: Gaps  # the gaps right after a given word

    @classmethod
    def free(cls, tokens: Tokens) -> "EditedText":
        """Returns a text that may change anywhere."""
        open_gaps = gaps.every_gap(tokens)
        return cls(tokens, open_gaps, jnp.zeros(tokens.ids.shape, bool), jnp.zeros_like(open_gaps))


def source_text(task: Task, source: Tokens) -> Tokens:
    """Returns a source without the control tokens around it."""
    before, after = map(len, task.framing.around_source(task.vocabulary))
    return Tokens(source.ids[:, before:], jnp.maximum(source.length - before - after, 0))


def in_buffer(tokens: Tokens, width: int) -> Tokens:
    """Returns the rows in a buffer that is at least as wide as theirs."""
    return tokens._replace(ids=jnp.pad(tokens.ids, ((0, 0), (0, width - tokens.ids.shape[1]))))


def read(
    task: Task,
    net: Any,
    memory: Memory,
    tokens: Tokens,
    t: Time,
    gap_slots: bool,
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
    skips: bool = False,
) -> EditCounts:
    """Runs a pass at time t, in the flagged `rows` or in all. It `skips` only without a source.

    The head gives the counts as factors of t, to which they are about proportional.
    """
    exists = gaps.every_gap(tokens)
    if gap_slots:
        inputs, places = gaps.with_slots(task.vocabulary, tokens, exists)
    else:
        inputs = token_rows.frame(tokens, task.vocabulary)
        places = jnp.broadcast_to(jnp.arange(exists.shape[1]), exists.shape)
    t = jnp.maximum(t, SMALLEST_TIME)
    if skips and rows is not None and isinstance(net, SkippingNetwork):
        wanted = token_rows.in_use(inputs) & rows[:, None]
        hidden: Hidden = net.only(wanted).decode(memory, inputs, t)
    else:
        hidden = decode_rows(rows, net, memory, inputs, t, dropout)
    scores, for_a_token, for_a_gap = net.edits(hidden)
    scores += jnp.log(t)[:, None, None]
    of_tokens = token_rows.take(scores, places[:, :-1] + 1)
    of_tokens = jnp.where(token_rows.in_use(tokens)[..., None], of_tokens, -jnp.inf)
    states = jnp.stack(
        [token_rows.take(for_a_gap, places), token_rows.take(for_a_token, places + 1)], axis=2
    )
    return EditCounts(
        delete=of_tokens[..., 0],
        substitute=of_tokens[..., 1],
        insert=jnp.where(exists, token_rows.take(scores, places)[..., 2], -jnp.inf),
        states=states.reshape(len(states), -1, states.shape[3])[:, :-1],
    )


def allowed(counts: EditCounts, text: EditedText) -> EditCounts:
    """Returns the counts without those of given tokens and closed gaps."""
    return counts._replace(
        delete=jnp.where(text.is_given, -jnp.inf, counts.delete),
        substitute=jnp.where(text.is_given, -jnp.inf, counts.substitute),
        insert=jnp.where(text.open_gaps, counts.insert, -jnp.inf),
    )


def apply(
    text: EditedText, edits: Edits, longest: Int[Array, "batch"], pad: int
) -> tuple[EditedText, Bool[Array, "batch"]]:
    """Makes the edits, but for insertions past `longest` tokens. Also returns if there were any.

    Both gaps beside a new token are open.
    """
    width = text.tokens.ids.shape[1]
    stays = token_rows.in_use(text.tokens) & ~edits.deletes
    fits = jnp.cumsum(edits.inserts, axis=1) <= (longest - stays.sum(axis=1))[:, None]
    inserts = edits.inserts & fits
    keep = token_rows.interleave(inserts, stays)

    def moved(of_new: Array, of_old: Array, filler: Any) -> Array:
        return token_rows.compact(token_rows.interleave(of_new, of_old), keep, filler).ids[
            :, :width
        ]

    def moved_gaps(flags: Gaps, after_new: Gaps) -> Gaps:
        """A gap's flag stays with the token before it."""
        return jnp.concatenate([flags[:, :1], moved(after_new, flags[:, 1:], False)], axis=1)

    old = jnp.where(edits.substitutes, edits.ids[:, 1::2], text.tokens.ids)
    never = jnp.zeros_like(inserts)
    edited = EditedText(
        tokens=Tokens(moved(edits.ids[:, ::2], old, pad), keep.sum(axis=1)),
        open_gaps=moved_gaps(text.open_gaps, inserts),
        is_given=moved(never, text.is_given, False),
        word_ends=moved_gaps(text.word_ends, never),
    )
    return edited, (edits.inserts & ~fits).any(axis=1)
