"""What the insertion samplers share: a text that grows in a buffer of fixed width."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.gaps import Gaps
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import can_skip, only_if
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Head, Hidden, Keys, Output, Prompt, Task, Tokens
from jaxdiff.utils import randomness, token_rows

T = TypeVar("T")


class State(NamedTuple):
    """The text so far."""

    tokens: Tokens
    open_gaps: Gaps
    pending: Float[Array, "batch"]  # tokens that were due, but had no step or no room


class Proposal(NamedTuple):
    """One step's insertions: at most one token a gap."""

    inserts: Gaps
    ids: Int[Array, "batch gaps"]
    pending: Float[Array, "batch"]  # tokens that were due beyond these


def start(prompt: Prompt) -> State:
    """The given tokens, if any."""
    return State(prompt.given, prompt.open_gaps, jnp.zeros(len(prompt.expected)))


def finish(state: State) -> Output:
    """An output is unfinished once half a token is pending."""
    return Output(state.tokens, state.pending >= 0.5)


def expected_tokens(task: Task, prompt: Prompt) -> Float[Array, "batch"]:
    """The user's figure, or else enough to reach the mean length, and one a gap at least."""
    default = jnp.maximum(task.mean_target - prompt.given.length, prompt.open_gaps.sum(axis=1))
    return jnp.where(prompt.expected > 0, prompt.expected, default)


def advance(
    task: Task,
    compute: Callable[[Int[Array, ""], Keys, Tokens, Gaps], Proposal],
    state: State,
    index: Int[Array, ""],
    keys: Keys,
) -> State:
    """A sampler's step: inserts what `compute(index, keys, tokens, open_gaps)` proposes."""
    return insert(task, state, propose(state, functools.partial(compute, index, keys)))


def propose(state: State, compute: Callable[[Tokens, Gaps], Proposal]) -> Proposal:
    """Runs `compute` on the narrowest of a few widths that holds every row."""
    return propose_with(state, lambda *text: (compute(*text), None))[0]


def propose_with(
    state: State, compute: Callable[[Tokens, Gaps], tuple[Proposal, T]]
) -> tuple[Proposal, T]:
    """As `propose`, with a second result whose shape does not depend on the width."""
    full = state.open_gaps.shape[1]
    widths = buffer_widths(full) if can_skip() else [full]

    def at(width: int) -> tuple[Proposal, T]:
        tokens = token_rows.trim(state.tokens, width - 1)
        (inserts, ids, pending), other = compute(tokens, state.open_gaps[:, :width])
        padding = ((0, 0), (0, full - width))
        return Proposal(jnp.pad(inserts, padding), jnp.pad(ids, padding), pending), other

    too_narrow = (jnp.array(widths) <= state.tokens.length.max()).sum()
    return jax.lax.switch(too_narrow, [functools.partial(at, width) for width in widths])


def buffer_widths(full: int) -> list[int]:
    """The numbers of gaps that a step is compiled for."""
    narrower = [(full + 1) * eighths // 8 for eighths in (1, 2, 3, 4, 6)]
    return [*(width for width in narrower if width >= 16), full]


def insert(task: Task, state: State, proposal: Proposal) -> State:
    """Makes the insertions that fit, from the left. Both gaps beside a new token are open."""
    tokens = state.tokens
    capacity = tokens.ids.shape[1]
    fits = jnp.cumsum(proposal.inserts, axis=1) <= capacity - tokens.length[:, None]
    inserts = proposal.inserts & fits

    keep = token_rows.interleave(inserts, token_rows.in_use(tokens))
    grown = token_rows.compact(
        token_rows.interleave(proposal.ids, tokens.ids), keep, task.vocabulary.pad
    )
    is_open_after = token_rows.interleave(inserts, state.open_gaps[:, 1:])
    is_open_after = token_rows.compact(is_open_after, keep, False).ids[:, :capacity]
    open_gaps = jnp.concatenate([state.open_gaps[:, :1], is_open_after], axis=1)
    pending = state.pending + proposal.pending + (proposal.inserts & ~fits).sum(axis=1)
    return State(token_rows.trim(grown, capacity), open_gaps, pending)


@dataclass(frozen=True)
class JointChoice(TokenChoice):
    """The options of the samplers that insert one token a step."""

    greedy_gap: bool = False

    def choose_pair(
        self, keys: Keys, wanted: Bool[Array, "batch"], hidden: Hidden, head: Head, open_gaps: Gaps
    ) -> tuple[Gaps, Int[Array, "batch gaps"]]:
        """Draws from the joint softmax: a gap by its summed probability, and then its token.

        Returns a Proposal's `inserts` and `ids`. A row that is not `wanted` gets no insertion.
        """

        def choose() -> tuple[Gaps, Array]:
            scores = jnp.where(open_gaps, vocabulary_head.log_normalizer(hidden, head), -jnp.inf)
            if self.greedy_gap:
                gap = scores.argmax(axis=1)
            else:
                gap = randomness.position(randomness.fold(keys, "gap"), scores)
            in_gap = hidden[jnp.arange(len(gap)), gap]
            token = self.choose(randomness.fold(keys, "token"), in_gap, head)
            inserts = wanted[:, None] & (jnp.arange(open_gaps.shape[1]) == gap[:, None])
            return inserts, jnp.broadcast_to(token[:, None], inserts.shape)

        return only_if(wanted.any(), choose)
