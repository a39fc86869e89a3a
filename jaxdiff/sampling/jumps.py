"""`sampler=jumps`: from one insertion's time to the next, by thinning (Ogata, 1981).

Under Poisson deletion, insertions come at the rate Δ̂ per unit of −log σ̄. While a text stays as it
is Δ̂ can only fall, so its last value bounds it. A time is proposed at the bound's rate, and the
pass there accepts it with probability Δ̂ over the bound. No grid of times is needed.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.ops.skipping import only_if
from jaxdiff.sampling import insertion
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.insertion import GrowingText, Inserter, Insertions, SingleInsertion
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Count, Index, Keys, Output
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

PerRow = Float[Array, "batch"]
Rows = Bool[Array, "batch"]
Hazards = Float[Array, "batch levels"]

_LEVELS = 32  # of noise, at which the empty text is read
_HEADROOM = 1.0  # by which Δ̂ is taken to rise at most when a token is inserted


class JumpState(NamedTuple):
    """The text, and the time that is proposed next."""

    text: GrowingText
    noise: PerRow  # σ̄ at that time; 0 once the row has stopped
    bound: PerRow  # on Δ̂ there; 0 for the empty text, whose first jump is always accepted
    hazards: Hazards  # of the empty text


@dataclass(frozen=True)
class Jumps(SingleInsertion, algorithm="jumps"):
    """Takes at most 2n + 1 passes for n tokens, after a survey of the empty text.

    The method gives `start_noise`, the σ̄ at which each row begins, and `read_at_noise`.
    """

    steps: int = traced(1024)

    def init(self, model: Inserter) -> JumpState:
        # Nothing bounds a draft's Δ̂, so its first pass only measures it.
        bound = jnp.where(model.prompt.given.length > 0, jnp.inf, 0.0)
        return JumpState(
            super().init(model), model.method.start_noise(model), bound, _survey(model)
        )

    def step(self, model: Inserter, state: JumpState, index: Index, keys: Keys) -> JumpState:
        """Reads the text at the proposed time, perhaps inserts a token, and proposes the next."""
        index = jnp.ravel(index)
        given = model.prompt.given.length
        is_draft = given > 0
        start = model.method.start_noise(model)
        first_noise = first_jump(uniform(fold(keys, "first")), state.hazards, start)
        noise = jnp.where((index == 0) & ~is_draft, first_noise, state.noise)

        # A time is accepted if Δ̂ reaches this. Each token added earns two more passes.
        threshold = uniform(fold(keys, "accept")) * state.bound
        is_last_chance = index >= 2 * (state.text.tokens.length - given) + is_draft

        def decide(text: GrowingText) -> Insertions:
            gaps = model.method.read_at_noise(model, text.tokens, noise, noise > 0)
            missing = gaps.missing()
            # With no pass to spare, Δ̂ stands in for the chance that anything is missing.
            is_forced = is_last_chance & (uniform(fold(keys, "last")) < missing)
            wanted = (noise > 0) & ((threshold <= missing) | is_forced)
            inserts, ids = self.choose_pair(keys, wanted, gaps.hidden, model.head, text)
            return Insertions(inserts, ids, jnp.zeros_like(missing), missing)

        insertions = insertion.at_narrowest(state.text, decide)
        missing = insertions.missing
        text = insertion.insert(model.task, state.text, insertions)
        inserted = insertions.inserts.any(axis=1)

        # A token that was inserted on the last chance is dated to when it would have come.
        was_early = inserted & ~(threshold <= missing)
        delay = uniform(fold(keys, "delay")) ** (1 / jnp.maximum(missing, 1))
        noise = jnp.where(was_early, noise * delay, noise)

        # The empty text's Δ̂ is no count of what is missing, but its first jump is near σ̄ = length.
        missing = jnp.where(state.bound == 0, noise + 2 * jnp.sqrt(noise), missing)
        ratio, bound = next_proposal(uniform(fold(keys, "time")), missing + _HEADROOM * inserted)
        goes_on = (noise > 0) & (inserted | ~is_last_chance) & (text.pending == 0)
        return JumpState(text, jnp.where(goes_on, noise * ratio, 0.0), bound, state.hazards)

    def finish(self, model: Inserter, state: JumpState) -> Output:
        """A row is unfinished if it had not stopped, or a token found no room."""
        return Output(state.text.tokens, (state.noise > 0) | (state.text.pending > 0))

    def done(self, model: Inserter, state: JumpState) -> Rows:
        return state.noise == 0

    def max_steps(self, model: Inserter) -> Count:
        return cap(2 * model.task.room + 2, self.steps)


def next_proposal(survival: PerRow, bound: PerRow) -> tuple[PerRow, PerRow]:
    """Draws the next time by inversion, given that Δ̂ ≤ `bound` now.

    At a rate b ≥ 1, nothing comes before σ̄ has shrunk by the ratio r with probability r^b. A mean
    b < 1 falls slowest when one token or none is missing, and there that probability is 1 − b + br.

    Args:
        survival: A uniform draw of that probability.
        bound: b.

    Returns:
        r, which is 0 for never, and the bound on Δ̂ at that time.
    """
    bound = jnp.maximum(bound, 1e-9)
    survival = jnp.maximum(survival, 1e-7)
    excess = jnp.maximum(survival - (1 - bound), 0)
    ratio = jnp.where(bound < 1, excess / bound, survival ** (1 / bound))
    return ratio, jnp.where(bound < 1, excess / survival, bound)


def empty_text_hazards(model: Inserter) -> Hazards:
    """Returns the empty text's rate, which rises as the noise falls, integrated level by level.

    The levels are even in u = √(σ̄/σ̄_start), where the first jump has the same spread for any
    length. By the midpoint rule, ∫ Δ̂ d(−log σ̄) over one is 2·Δ̂·du/u.
    """
    start = model.method.start_noise(model)
    empty = token_rows.empty_like(model.prompt.given)
    midpoints = 1 - (jnp.arange(_LEVELS) + 0.5) / _LEVELS

    def rate_at(root: Float[Array, ""]) -> PerRow:
        return model.method.read_at_noise(model, empty, start * root**2, None).missing()

    rates = jax.lax.map(rate_at, midpoints, batch_size=8).T
    return 2 * rates / (midpoints * _LEVELS)


def first_jump(quantile: PerRow, hazards: Hazards, start: PerRow) -> PerRow:
    """Returns the σ̄ by which the first jump has come with probability `quantile`."""
    needed = -jnp.log1p(-quantile)
    before = jnp.cumsum(hazards, axis=1) - hazards
    share_of_each_level = (needed[:, None] - before) / jnp.maximum(hazards, 1e-30)
    levels_crossed = jnp.clip(share_of_each_level, 0, 1).sum(axis=1)
    return start * (1 - levels_crossed / _LEVELS) ** 2


def median_start(model: Inserter) -> PerRow:
    """Returns the median σ̄ of the empty text's first jump. A draft starts where it is."""
    start = model.method.start_noise(model)
    median = first_jump(jnp.full_like(start, 0.5), _survey(model), start)
    return jnp.where(model.prompt.given.length == 0, median, start)


def _survey(model: Inserter) -> Hazards:
    is_empty = model.prompt.given.length == 0
    return only_if(is_empty.any(), functools.partial(empty_text_hazards, model))
