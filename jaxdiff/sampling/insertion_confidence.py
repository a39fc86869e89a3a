"""`sampler=confidence` for insertion: few passes, each of which inserts something.

The exact samplers treat the gaps of one step as independent, so two gaps that both want a word
both get it. Here the surer gap gets it, and the other is read again. Nor is there a grid of times:
the time moves on by as much as the insertions would have taken. This is not an exact sampler.
"""

import dataclasses
import functools
import itertools
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.gaps import Gaps, GapStates, pass_length, slots_of, slotted_length
from jaxdiff.errors import require
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import can_skip, map_where
from jaxdiff.sampling import insertion
from jaxdiff.sampling.base import at_rows, cap
from jaxdiff.sampling.insertion import GrowingText, Inserter, Insertions, InsertionSampler
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Count, Hidden, Index, Keys, Output
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, gumbel

PerRow = Float[Array, "batch"]
PerGap = Float[Array, "batch gaps"]
Rows = Bool[Array, "batch"]


class InsertionState(NamedTuple):
    """The text, and its noise level, below which the missing tokens were deleted evenly."""

    text: GrowingText
    noise: PerRow
    stopped: Rows


@dataclass(frozen=True)
class InsertionConfidence(InsertionSampler, algorithm="likely_insertions"):
    """Stops a row once it lacks under half a token, or no gap lacks `min_count`.

    The method gives `first_noise`, and `read_counts`, whose scalars are log Δ̂_i.
    """

    min_count: float = traced(0.0)
    greedy_gap: bool = False
    repeat_penalty: float = traced(0.0)  # in nats, for a word that the text holds
    neighbour_penalty: float = traced(0.0)  # and further, if it stands beside the gap

    served_numbers: ClassVar = ("top_p", "min_p")

    def init(self, model: Inserter) -> InsertionState:
        noise = model.method.first_noise(model)
        return InsertionState(super().init(model), noise, jnp.zeros(len(noise), bool))

    def step(
        self, model: Inserter, state: InsertionState, index: Index, keys: Keys
    ) -> InsertionState:
        """Inserts an even share of the Δ̂ missing tokens over the passes that are left."""
        text = state.text
        gaps = insertion.as_asked(model.prompt, text, read_narrowly(model, state))
        counts = jnp.where(state.stopped[:, None], 0.0, jnp.exp(gaps.scalars))
        missing = counts.sum(axis=1)
        least_count = jnp.where(model.prompt.expected[:, None] > 0, 0.0, self.min_count)
        eligible = (counts > least_count) & (missing >= 0.5)[:, None]
        passes_left = jnp.ravel(self.steps - index)
        due = jnp.maximum(jnp.ceil(jnp.round(missing) / passes_left), 1)

        choose = functools.partial(
            self.choose_tokens, model, fold(keys, "token"), text, gaps.hidden
        )
        if self.greedy_gap:  # by how many such tokens the gap is expected to lack
            wanted = eligible
            ids, log_probabilities = choose(wanted)
            scores = gaps.scalars + log_probabilities
        else:  # by a draw in proportion to the counts, so that the others need no token
            scores = gaps.scalars + gumbel(fold(keys, "gap"), counts.shape[1])
            wanted = eligible & (ranks(scores, eligible) < due[:, None])
            ids, _ = choose(wanted)
        inserts = surest(scores, model.head.spelling[ids], wanted, due)

        inserted = inserts.sum(axis=1)
        left_out = jnp.where(eligible, counts, 0.0).sum(axis=1) - inserted
        pending = jnp.where(passes_left == 1, jnp.maximum(left_out, 0), 0.0)
        grown = insertion.insert(model.task, text, Insertions(inserts, ids, pending))
        noise = state.noise * share_of_noise_left(missing, inserted)
        return InsertionState(grown, noise, stopped=(inserted == 0) | (grown.pending > 0))

    def choose_tokens(
        self, model: Inserter, keys: Keys, text: GrowingText, hidden: Hidden, wanted: Gaps
    ) -> tuple[Int[Array, "batch gaps"], PerGap]:
        """Returns a token for each wanted gap, and its log-probability less its penalties."""
        head, words = model.head
        spelling = model.head.spelling
        none = len(spelling)
        held = jnp.where(token_rows.in_use(text.tokens), spelling[text.tokens.ids], none)
        is_held = jax.vmap(lambda row: jnp.zeros(none, bool).at[row].set(True, mode="drop"))(held)
        is_held = is_held[:, spelling]
        edged = jnp.pad(held, ((0, 0), (1, 1)), constant_values=none)
        guarded = (
            None if words is None else insertion.guarded_gaps(text.tokens, text.word_ends, words)
        )

        def choose(row: Int[Array, "few"], gap: Int[Array, "few"]) -> tuple[Array, Array]:
            own: Any = at_rows(self, row)
            scores = jax.nn.log_softmax(vocabulary_head.logits(hidden[row, gap], head))
            beside = (spelling == edged[row, gap, None]) | (spelling == edged[row, gap + 1, None])
            scores -= own.repeat_penalty * is_held[row] + own.neighbour_penalty * beside
            if words is not None and guarded is not None:
                scores = jnp.where(guarded[row, gap, None] & words.joins, -jnp.inf, scores)
            own_keys = fold(keys[row], gap)
            if 0 < self.top_k < none:  # Noise for every token would cost more than the projection.
                best, tokens = jax.lax.top_k(scores, self.top_k)
                token = tokens[jnp.arange(len(row)), own.pick(own_keys, best)]
            else:
                token = own.pick(own_keys, scores)
            return token, scores[jnp.arange(len(row)), token]

        return map_where(wanted, choose)

    def finish(self, model: Inserter, state: InsertionState) -> Output:
        return super().finish(model, state.text)

    def done(self, model: Inserter, state: InsertionState) -> Rows:
        return state.stopped

    def max_steps(self, model: Inserter) -> Count:
        return cap(model.task.room + 1, self.steps)

    def check(self) -> None:
        super().check()
        require(0 <= self.min_count < 1, "min_count must be at least 0 and below 1.")
        self.require_not_negative("repeat_penalty", "neighbour_penalty")

    @property
    def compares_words(self) -> bool:
        return bool(self.repeat_penalty or self.neighbour_penalty)


def ranks(scores: PerGap, eligible: Gaps) -> Int[Array, "batch gaps"]:
    """Returns ranks from 0 for the highest score, with the gaps that are not eligible last."""
    finite = jnp.maximum(scores, jnp.finfo(scores.dtype).min)
    return jnp.where(eligible, -finite, jnp.inf).argsort().argsort()


def surest(scores: PerGap, ids: Int[Array, "batch gaps"], eligible: Gaps, count: PerRow) -> Gaps:
    """Returns the `count` best eligible gaps, of which no two have the same token."""
    rank = ranks(scores, eligible)
    is_surer = rank[:, None, :] < rank[:, :, None]
    is_second = (is_surer & (ids[:, None, :] == ids[:, :, None])).any(axis=2)
    eligible &= ~is_second
    return eligible & (ranks(scores, eligible) < count[:, None])


def share_of_noise_left(missing: PerRow, inserted: Int[Array, "batch"]) -> PerRow:
    """Returns (Δ + 1 − k)/(Δ + 1), the mean of the k-th largest of Δ uniform times below 1."""
    return jnp.maximum(missing + 1 - inserted, 0.5) / (missing + 1)


def read_narrowly(model: Inserter, state: InsertionState) -> GapStates:
    """Reads each row that has not stopped, at the narrowest of a few widths that holds it."""
    method, text = model.method, state.text
    running = ~state.stopped
    if not can_skip():
        return method.read_counts(model, text, state.noise, running)
    lengths = pass_length(text.tokens, slots_of(method.needs, text.tokens, text.open_gaps))
    widths = insertion.buffer_widths(slotted_length(model.task.room))
    gaps: Any = None
    for shorter, width in itertools.pairwise([0, *widths]):
        rows = running & (shorter < lengths) & (lengths <= width)
        narrow = model._replace(task=dataclasses.replace(model.task, pass_width=width))
        part = method.read_counts(narrow, text, state.noise, rows)
        gaps = part if gaps is None else token_rows.where_rows(rows, part, gaps)
    return gaps
