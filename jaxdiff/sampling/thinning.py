"""Under Poisson deletion, goes from one insertion's time to the next without a grid, by thinning (Ogata, 1981).

Insertions come at the rate Δ̂ per unit of -log σ̄. While a text stays as it is Δ̂ can only fall, so its last value bounds
it: a time is proposed at the bound's rate, and the pass there accepts it with probability Δ̂ over the bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.ops.skipping import only_if
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import Gaps, GapStates, Proposal
from jaxdiff.types import Head, Keys, Output, Prompt, Sampler, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

PerRow = Float[Array, "batch"]
Rows = Bool[Array, "batch"]
Read = Callable[[Tokens, PerRow, Rows | None], GapStates]  # a text at a total noise, for some rows or all

_SURVEYED = 32  # noise levels at which the empty text is read
_HEADROOM = 1.0  # by which Δ̂ is taken to rise at most when a token is inserted


class State(NamedTuple):
    text: insertion.State
    noise: PerRow  # σ̄ at the proposed time; 0 once the row has stopped
    bound: PerRow


def sampler(
    task: Task, prompt: Prompt, read: Read, start: PerRow, choice: insertion.JointChoice, head: Head, limit: int
) -> Sampler:
    """`start` is the total noise at which each row begins."""
    is_draft = prompt.given.length > 0
    hazards = only_if(~is_draft.all(), lambda: _survey(prompt, read, start))

    def init() -> State:
        # Nothing bounds a draft's Δ̂, so its first pass only measures it.
        return State(insertion.start(prompt), start, jnp.where(is_draft, jnp.inf, 0.0))

    def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
        noise = jnp.where((index == 0) & ~is_draft, _first_jump(fold(keys, "first"), hazards, start), state.noise)
        added = state.text.tokens.length - prompt.given.length
        is_last_chance = index >= 2 * added + is_draft

        def is_accepted(missing: PerRow) -> Rows:
            return uniform(fold(keys, "accept")) * state.bound <= missing

        def compute(tokens: Tokens, open_gaps: Gaps) -> tuple[Proposal, PerRow]:
            gaps = read(tokens, noise, noise > 0)
            missing = gaps.missing()
            # With no pass to spare, Δ̂ stands in for the chance that anything is missing.
            wanted = is_accepted(missing) | (is_last_chance & (uniform(fold(keys, "last")) < missing))
            pair = choice.choose_pair(keys, wanted & (noise > 0), gaps.hidden, head, open_gaps)
            return Proposal(*pair, jnp.zeros_like(missing)), missing

        proposal, missing = insertion.propose_with(state.text, compute)
        text, inserted = insertion.insert(task, state.text, proposal), proposal.inserts.any(axis=1)
        delay = uniform(fold(keys, "delay")) ** (1 / jnp.maximum(missing, 1))  # until such a token would have come
        noise = jnp.where(inserted & ~is_accepted(missing), noise * delay, noise)
        # The empty text's Δ̂ is no count of what is missing, but its first insertion comes near σ̄ = length.
        missing = jnp.where(state.bound == 0, noise + 2 * jnp.sqrt(noise), missing)
        ratio, bound = _propose(uniform(fold(keys, "time")), missing + _HEADROOM * inserted)
        goes_on = (noise > 0) & (inserted | ~is_last_chance) & (text.owed == 0)
        return State(text, jnp.where(goes_on, noise * ratio, 0.0), bound)

    def finish(state: State) -> Output:
        return Output(state.text.tokens, (state.noise > 0) | (state.text.owed > 0))

    return Sampler(min(limit, 2 * task.room + 2), init, step, finish, lambda state: state.noise == 0)


def _propose(survival: PerRow, most: PerRow) -> tuple[PerRow, PerRow]:
    """The next σ̄ over the present one, 0 for never, and the bound on Δ̂ there, if Δ̂ is at most `most` now.

    A mean below 1 falls slowest when one token or none is missing.
    """
    most, survival = jnp.maximum(most, 1e-9), jnp.maximum(survival, 1e-7)
    excess = jnp.maximum(survival - (1 - most), 0)
    return jnp.where(most < 1, excess / most, survival ** (1 / most)), jnp.where(most < 1, excess / survival, most)


def _survey(prompt: Prompt, read: Read, start: PerRow) -> Float[Array, "batch levels"]:
    """The empty text's rate rises as the noise falls, so it is integrated, over each of many levels.

    The levels are even in √σ̄, where the first jump has the same spread for any length.
    """
    empty, middles = token_rows.trim(prompt.given, 0), 1 - (jnp.arange(_SURVEYED) + 0.5) / _SURVEYED
    empty = empty._replace(length=jnp.zeros_like(empty.length))
    rates = jax.lax.map(lambda root: read(empty, start * root**2, None).missing(), middles, batch_size=8).T
    return 2 * rates / (middles * _SURVEYED)


def _first_jump(keys: Keys, hazards: Float[Array, "batch levels"], start: PerRow) -> PerRow:
    """The noise at which the integrated rate reaches an exponential draw."""
    needed = -jnp.log1p(-uniform(keys))
    before = jnp.cumsum(hazards, axis=1) - hazards
    crossed = jnp.clip((needed[:, None] - before) / jnp.maximum(hazards, 1e-30), 0, 1).sum(axis=1)
    return start * (1 - crossed / _SURVEYED) ** 2
