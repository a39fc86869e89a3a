"""`sampler=jumps`: from one insertion's time to the next, by thinning (Ogata, 1981).

Under Poisson deletion, insertions come at the rate Δ̂ per unit of −log σ̄. While a text stays as it
is Δ̂ can only fall, so its last value bounds it. A time is proposed at the bound's rate, and the
pass there accepts it with probability Δ̂ over the bound. No grid of times is needed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.gaps import GapStates
from jaxdiff.ops.skipping import only_if
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import GapHead, JointChoice, Proposal
from jaxdiff.sampling.numbers import limited
from jaxdiff.types import Keys, Output, Prompt, Sampler, Task, Tokens
from jaxdiff.utils.randomness import fold, uniform

PerRow = Float[Array, "batch"]
Rows = Bool[Array, "batch"]
Hazards = Float[Array, "batch levels"]
# A pass over a text at a total noise σ̄, for some rows or all.
Read = Callable[[Tokens, PerRow, Rows | None], GapStates]

_LEVELS = 32  # of noise, at which the empty text is read
_HEADROOM = 1.0  # by which Δ̂ is taken to rise at most when a token is inserted


class Process(NamedTuple):
    """What stays the same from step to step."""

    task: Task
    prompt: Prompt
    read: Read
    head: GapHead
    choice: JointChoice
    start: PerRow  # the σ̄ at which each row begins


class State(NamedTuple):
    """The text, and the time that is proposed next."""

    text: insertion.State
    noise: PerRow  # σ̄ at that time; 0 once the row has stopped
    bound: PerRow  # on Δ̂ there; 0 for the empty text, whose first jump is always accepted
    hazards: Hazards  # of the empty text


def sampler(process: Process, max_steps: int) -> Sampler:
    """An output of n tokens takes at most 2n + 1 passes, after the empty text has been surveyed."""
    return Sampler(
        steps=limited(2 * process.task.room + 2, max_steps),
        init=functools.partial(init, process),
        step=functools.partial(step, process),
        finish=finish,
        done=lambda state: state.noise == 0,
    )


def init(process: Process) -> State:
    """Nothing bounds a draft's Δ̂, so its first pass only measures it."""
    bound = jnp.where(process.prompt.given.length > 0, jnp.inf, 0.0)
    text = insertion.start(process.prompt, process.head.words)
    return State(text, process.start, bound, _survey(process))


def step(process: Process, state: State, index: Int[Array, ""], keys: Keys) -> State:
    """Reads the text at the proposed time, perhaps inserts a token, and proposes the next time."""
    given = process.prompt.given.length
    is_draft = given > 0
    first_noise = first_jump(uniform(fold(keys, "first")), state.hazards, process.start)
    noise = jnp.where((index == 0) & ~is_draft, first_noise, state.noise)

    # A proposal is accepted if Δ̂ reaches this. Each token added earns two more passes.
    threshold = uniform(fold(keys, "accept")) * state.bound
    added = state.text.tokens.length - given
    is_last_chance = index >= 2 * added + is_draft
    decide = functools.partial(_decide, process, keys, noise, threshold, is_last_chance)
    proposal, missing = insertion.propose_with(state.text, decide)
    text = insertion.insert(process.task, state.text, proposal)
    inserted = proposal.inserts.any(axis=1)

    # A token that was inserted on the last chance is dated to when it would have come.
    was_early = inserted & ~(threshold <= missing)
    delay = uniform(fold(keys, "delay")) ** (1 / jnp.maximum(missing, 1))
    noise = jnp.where(was_early, noise * delay, noise)

    # The empty text's Δ̂ is no count of what is missing, but its first jump is near σ̄ = length.
    was_empty = state.bound == 0
    missing = jnp.where(was_empty, noise + 2 * jnp.sqrt(noise), missing)
    ratio, bound = next_proposal(uniform(fold(keys, "time")), missing + _HEADROOM * inserted)
    goes_on = (noise > 0) & (inserted | ~is_last_chance) & (text.pending == 0)
    return State(text, jnp.where(goes_on, noise * ratio, 0.0), bound, state.hazards)


def finish(state: State) -> Output:
    """A row is unfinished if it had not stopped, or a token found no room."""
    return Output(state.text.tokens, (state.noise > 0) | (state.text.pending > 0))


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


def empty_text_hazards(process: Process) -> Hazards:
    """The empty text's rate rises as the noise falls, so it is integrated level by level.

    The levels are even in u = √(σ̄/σ̄_start), where the first jump has the same spread for any
    length. By the midpoint rule, ∫ Δ̂ d(−log σ̄) over one is 2·Δ̂·du/u.
    """
    given = process.prompt.given
    empty = Tokens(given.ids[:, :0], jnp.zeros_like(given.length))
    midpoints = 1 - (jnp.arange(_LEVELS) + 0.5) / _LEVELS

    def rate_at(root: Float[Array, ""]) -> PerRow:
        return process.read(empty, process.start * root**2, None).missing()

    rates = jax.lax.map(rate_at, midpoints, batch_size=8).T
    return 2 * rates / (midpoints * _LEVELS)


def first_jump(quantile: PerRow, hazards: Hazards, start: PerRow) -> PerRow:
    """The σ̄ by which the first jump has come with probability `quantile`."""
    needed = -jnp.log1p(-quantile)
    before = jnp.cumsum(hazards, axis=1) - hazards
    share_of_each_level = (needed[:, None] - before) / jnp.maximum(hazards, 1e-30)
    levels_crossed = jnp.clip(share_of_each_level, 0, 1).sum(axis=1)
    return start * (1 - levels_crossed / _LEVELS) ** 2


def median_start(process: Process) -> PerRow:
    """The σ̄ of the empty text's first jump, at its median. A draft starts where it is."""
    median = first_jump(jnp.full_like(process.start, 0.5), _survey(process), process.start)
    return jnp.where(process.prompt.given.length == 0, median, process.start)


def _survey(process: Process) -> Hazards:
    is_empty = process.prompt.given.length == 0
    return only_if(is_empty.any(), functools.partial(empty_text_hazards, process))


def _decide(
    process: Process,
    keys: Keys,
    noise: PerRow,
    threshold: PerRow,
    is_last_chance: Rows,
    text: insertion.State,
) -> tuple[Proposal, PerRow]:
    """The pass: what to insert, and Δ̂."""
    is_running = noise > 0
    gaps = process.read(text.tokens, noise, is_running)
    missing = gaps.missing()
    is_accepted = threshold <= missing
    # With no pass to spare, Δ̂ stands in for the chance that anything is missing.
    is_forced = is_last_chance & (uniform(fold(keys, "last")) < missing)
    wanted = is_running & (is_accepted | is_forced)
    inserts, ids = process.choice.choose_pair(keys, wanted, gaps.hidden, process.head, text)
    return Proposal(inserts, ids, jnp.zeros_like(missing)), missing
