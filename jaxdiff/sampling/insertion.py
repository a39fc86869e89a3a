"""What the insertion methods share. The network reads `<s>` and the tokens; its state i stands for gap i."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.schedules import SMALLEST_TIME
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import can_skip, decode_rows, only_if
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Deletion, Head, Hidden, Keys, Memory, Network, Output, Prompt, Task, Tokens
from jaxdiff.utils import randomness, token_rows

Gaps = Bool[Array, "batch gaps"]
T = TypeVar("T")


class GapStates(NamedTuple):
    hidden: Hidden
    exists: Gaps
    scalars: Float[Array, "batch gaps"]  # -inf where there is no gap

    def missing(self) -> Float[Array, "batch"]:
        """Δ̂, where the scalars are the logs of each gap's expected count."""
        return jnp.exp(self.scalars).sum(axis=1)


def read_gaps(
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    time: Array | None,
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
) -> GapStates:
    """If `rows` is given, the result means nothing in the others."""
    inputs = token_rows.prepend(task.vocabulary.bos, tokens)
    time = None if time is None else jnp.maximum(time, SMALLEST_TIME)  # Training never goes below it.
    hidden, exists = decode_rows(rows, net, memory, inputs, time, dropout), token_rows.in_use(inputs)
    return GapStates(hidden, exists, jnp.where(exists, net.scalar(hidden), -jnp.inf))


def deleted_logits(gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion) -> Float[Array, "batch"]:
    """The sum, over the deleted tokens, of each one's logit in its gap."""
    hidden = jnp.take_along_axis(gaps.hidden, deletion.gap[..., None], axis=1)
    return jnp.where(deletion.deleted, vocabulary_head.logits_at(hidden, head, clean.ids), 0.0).sum(axis=1)


def joint_cross_entropy(gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion) -> Float[Array, "batch"]:
    """Summed over the deleted tokens, under one softmax over all (gap, token) pairs."""
    normalizer = jax.nn.logsumexp(vocabulary_head.log_normalizer(gaps.hidden, head), axis=1, where=gaps.exists)
    return deletion.deleted.sum(axis=1) * normalizer - deleted_logits(gaps, head, clean, deletion)


class State(NamedTuple):
    tokens: Tokens
    open_gaps: Gaps
    owed: Float[Array, "batch"]  # tokens that were due, but for which there was no step or no room


class Proposal(NamedTuple):
    inserts: Gaps
    ids: Int[Array, "batch gaps"]
    owed: Float[Array, "batch"]  # tokens that were due beyond these


def start(prompt: Prompt) -> State:
    return State(prompt.given, prompt.open_gaps, jnp.zeros(len(prompt.expected)))


def finish(state: State) -> Output:
    return Output(state.tokens, state.owed >= 0.5)


def expected_tokens(task: Task, prompt: Prompt) -> Float[Array, "batch"]:
    """The user's figure, or else what an average target has beyond the given tokens, and at least one a gap."""
    default = jnp.maximum(task.mean_target - prompt.given.length, prompt.open_gaps.sum(axis=1))
    return jnp.where(prompt.expected > 0, prompt.expected, default)


def propose(state: State, compute: Callable[[Tokens, Gaps], Proposal]) -> Proposal:
    """Runs `compute` on the narrowest of a few widths that holds every row."""
    return propose_with(state, lambda *text: (compute(*text), None))[0]


def propose_with(state: State, compute: Callable[[Tokens, Gaps], tuple[Proposal, T]]) -> tuple[Proposal, T]:
    """The same, with a second result whose shape does not depend on the width."""
    full = state.open_gaps.shape[1]
    widths = buffer_widths(full) if can_skip() else [full]

    def at(width: int) -> tuple[Proposal, T]:
        (inserts, ids, owed), other = compute(token_rows.trim(state.tokens, width - 1), state.open_gaps[:, :width])
        padding = ((0, 0), (0, full - width))
        return Proposal(jnp.pad(inserts, padding), jnp.pad(ids, padding), owed), other

    branch = (jnp.array(widths) <= state.tokens.length.max()).sum()
    return jax.lax.switch(branch, [functools.partial(at, width) for width in widths])


def buffer_widths(full: int) -> list[int]:
    return [width for width in ((full + 1) * eighths // 8 for eighths in (1, 2, 3, 4, 6)) if width >= 16] + [full]


def insert(task: Task, state: State, proposal: Proposal) -> State:
    """Both gaps beside a new token are open."""
    tokens, room = state.tokens, state.tokens.ids.shape[1]
    inserts = proposal.inserts & (jnp.cumsum(proposal.inserts, axis=1) <= room - tokens.length[:, None])
    keep = token_rows.interleave(inserts, token_rows.in_use(tokens))
    grown = token_rows.compact(token_rows.interleave(proposal.ids, tokens.ids), keep, task.vocabulary.pad)
    open_after = token_rows.compact(token_rows.interleave(inserts, state.open_gaps[:, 1:]), keep, False).ids
    open_gaps = jnp.concatenate([state.open_gaps[:, :1], open_after[:, :room]], axis=1)
    owed = state.owed + proposal.owed + (proposal.inserts & ~inserts).sum(axis=1)
    return State(token_rows.trim(grown, room), open_gaps, owed)


@dataclass(frozen=True)
class JointChoice(TokenChoice):
    """Draws one (gap, token) pair from the joint softmax: the gap by its summed probability, then the token."""

    greedy_gap: bool = False

    def choose_pair(
        self, keys: Keys, wanted: Bool[Array, "batch"], hidden: Hidden, head: Head, open_gaps: Gaps
    ) -> tuple[Gaps, Int[Array, "batch gaps"]]:
        def choose() -> tuple[Gaps, Array]:
            scores = jnp.where(open_gaps, vocabulary_head.log_normalizer(hidden, head), -jnp.inf)
            gap = (
                scores.argmax(axis=1) if self.greedy_gap else randomness.position(randomness.fold(keys, "gap"), scores)
            )
            token = self.choose(randomness.fold(keys, "token"), hidden[jnp.arange(len(gap)), gap], head)
            inserts = wanted[:, None] & (jnp.arange(open_gaps.shape[1]) == gap[:, None])
            return inserts, jnp.broadcast_to(token[:, None], inserts.shape)

        return only_if(wanted.any(), choose)  # Either way, a row that is not wanted gets no insertion.
