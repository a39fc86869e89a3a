"""What the insertion samplers share: a text that grows in a buffer of fixed width."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion.gaps import Gaps, GapStates, log_shares
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import can_skip, only_if
from jaxdiff.sampling.base import Conditioned, SamplerSpec
from jaxdiff.types import Head, Hidden, Keys, Memory, Network, Output, Prompt, Task, Tokens, Words
from jaxdiff.utils import randomness, token_rows

T = TypeVar("T")


class GrowingText(NamedTuple):
    """The text so far."""

    tokens: Tokens
    open_gaps: Gaps
    pending: Float[Array, "batch"]  # tokens that were due, but had no step or no room
    word_ends: Gaps | None = None  # the gaps right after a given word


class Insertions(NamedTuple):
    """One step's insertions: at most one token a gap."""

    inserts: Gaps
    ids: Int[Array, "batch gaps"]
    pending: Float[Array, "batch"]  # tokens that were due beyond these
    missing: Any = None  # each row's Δ̂ before them, for a sampler that needs it


class GapHead(NamedTuple):
    """The vocabulary projection, which after a given word has no token that would change it."""

    head: Head
    words: Words | None

    @classmethod
    def of(cls, task: Task, head: Head, words: Words | None) -> "GapHead":
        """Returns a head without control tokens. A table's spare rows spell nothing."""
        if words is not None:
            spare = jnp.arange(len(words.joins), len(head.bias))
            words = words._replace(
                joins=jnp.pad(words.joins, (0, len(spare)), constant_values=True),
                spelling=jnp.concatenate([words.spelling, spare]),
            )
        return cls(vocabulary_head.forbid(head, task.vocabulary.control), words)

    @property
    def spelling(self) -> Int[Array, "vocabulary"]:
        """Without `words`, every token is a word of its own."""
        return jnp.arange(len(self.head.bias)) if self.words is None else self.words.spelling

    @property
    def joins(self) -> Bool[Array, "vocabulary"]:
        """The tokens that become part of a word before them. Without `words`, none does."""
        return jnp.zeros(len(self.head.bias), bool) if self.words is None else self.words.joins

    def apply(self, text: GrowingText, wanted: Gaps, choose: Callable[[Gaps, Head], T]) -> T:
        """Returns `choose(gaps, head)`, with the head that suits each of the `wanted` gaps."""
        if self.words is None:
            return choose(wanted, self.head)
        guarded = guarded_gaps(text.tokens, text.word_ends, self.words)
        apart = replace(self.head, bias=jnp.where(self.words.joins, -jnp.inf, self.head.bias))
        select = functools.partial(jnp.where, guarded)
        return jax.tree.map(
            select, choose(wanted & guarded, apart), choose(wanted & ~guarded, self.head)
        )


def guarded_gaps(tokens: Tokens, word_ends: Gaps | None, words: Words) -> Gaps:
    """Returns the gaps that no white space parts from a given word, where 3 must not gain `.5`."""
    assert word_ends is not None
    number = jnp.arange(word_ends.shape[1])
    starts = jnp.take(words.starts, tokens.ids, mode="clip")
    follows_start = jnp.pad(starts, ((0, 0), (1, 0)))
    last_end = jax.lax.cummax(jnp.where(word_ends, number, -1), axis=1)
    last_start = jax.lax.cummax(jnp.where(follows_start, number, 0), axis=1)
    return last_end >= last_start


class Inserter(NamedTuple):
    """An insertion model with its prompts, as an InsertionSampler's functions get it."""

    method: Any
    task: Task
    net: Network
    prompt: Prompt
    memory: Memory
    head: GapHead


@dataclass(frozen=True)
class InsertionSampler(SamplerSpec):
    """A sampler whose state is a GrowingText, or holds one."""

    def init(self, model: Inserter) -> Any:
        prompt = model.prompt
        word_ends = None if model.head.words is None else model.head.words.ends
        return GrowingText(
            prompt.given, prompt.open_gaps, jnp.zeros(len(prompt.expected)), word_ends
        )

    def finish(self, model: Inserter, state: Any) -> Output:
        """An output is unfinished once half a token is pending."""
        return Output(state.tokens, state.pending >= 0.5)

    def prepare(self, model: Conditioned) -> Inserter:
        method, task, net, prompt, memory, words = model
        return Inserter(method, task, net, prompt, memory, GapHead.of(task, net.head(), words))

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        is_its_own = isinstance(self, tuple(getattr(method, "samplers", {}).values()))
        return None if is_its_own else "belongs to another method than this model's"

    @property
    def compares_words(self) -> bool:
        """Whether it needs to know which tokens spell the same word."""
        return False


def expected_tokens(task: Task, prompt: Prompt) -> Float[Array, "batch"]:
    """Returns the user's figure, or else what the mean length lacks, and one a gap at least."""
    default = jnp.maximum(task.mean_target - prompt.given.length, prompt.open_gaps.sum(axis=1))
    return jnp.where(prompt.expected > 0, prompt.expected, default)


def as_asked(prompt: Prompt, text: GrowingText, gaps: GapStates) -> GapStates:
    """Returns the counts, scaled to sum to what is left of any number that the user gave."""
    left = jnp.maximum(prompt.expected - (text.tokens.length - prompt.given.length), 0)
    scaled = log_shares(left, gaps.scalars, text.open_gaps)
    return gaps._replace(scalars=jnp.where(prompt.expected[:, None] > 0, scaled, gaps.scalars))


def at_narrowest(state: GrowingText, compute: Callable[[GrowingText], Insertions]) -> Insertions:
    """Returns `compute(state)`, run at the narrowest of a few widths that holds every row."""
    full = state.open_gaps.shape[1]
    widths = buffer_widths(full) if can_skip() else [full]

    def at(width: int) -> Insertions:
        narrow = state._replace(
            tokens=token_rows.trim(state.tokens, width - 1),
            open_gaps=state.open_gaps[:, :width],
            word_ends=None if state.word_ends is None else state.word_ends[:, :width],
        )
        inserts, ids, *by_row = compute(narrow)
        padding = ((0, 0), (0, full - width))
        return Insertions(jnp.pad(inserts, padding), jnp.pad(ids, padding), *by_row)

    too_narrow = (jnp.array(widths) <= state.tokens.length.max()).sum()
    return jax.lax.switch(too_narrow, [functools.partial(at, width) for width in widths])


def buffer_widths(full: int) -> list[int]:
    """Returns the numbers of gaps that a step is compiled for."""
    narrower = [(full + 1) * eighths // 8 for eighths in (1, 2, 3, 4, 6)]
    return [*(width for width in narrower if width >= 16), full]


def insert(task: Task, state: GrowingText, insertions: Insertions) -> GrowingText:
    """Makes the insertions that fit, from the left. Both gaps beside a new token are open."""
    tokens = state.tokens
    capacity = tokens.ids.shape[1]
    fits = jnp.cumsum(insertions.inserts, axis=1) <= capacity - tokens.length[:, None]
    inserts = insertions.inserts & fits

    keep = token_rows.interleave(inserts, token_rows.in_use(tokens))
    grown = token_rows.compact(
        token_rows.interleave(insertions.ids, tokens.ids), keep, task.vocabulary.pad
    )

    def moved(flags: Gaps, after_new: Gaps) -> Gaps:
        """Returns the flags after the insertions. A gap's stays with the token before it."""
        after_each = token_rows.interleave(after_new, flags[:, 1:])
        after_each = token_rows.compact(after_each, keep, False).ids[:, :capacity]
        return jnp.concatenate([flags[:, :1], after_each], axis=1)

    open_gaps = moved(state.open_gaps, inserts)
    word_ends = None if state.word_ends is None else moved(state.word_ends, jnp.zeros_like(inserts))
    pending = state.pending + insertions.pending + (insertions.inserts & ~fits).sum(axis=1)
    return GrowingText(token_rows.trim(grown, capacity), open_gaps, pending, word_ends)


@dataclass(frozen=True)
class SingleInsertion(InsertionSampler):
    """The base of the samplers that insert at most one token a step."""

    greedy_gap: bool = False

    def choose_pair(
        self,
        keys: Keys,
        wanted: Bool[Array, "batch"],
        hidden: Hidden,
        head: GapHead,
        text: GrowingText,
    ) -> tuple[Gaps, Int[Array, "batch gaps"]]:
        """Draws from the joint softmax: a gap by its summed probability, and then its token.

        Returns the Insertions' `inserts` and `ids`. A row that is not `wanted` gets no insertion.
        """

        def choose() -> tuple[Gaps, Array]:
            of_each_gap = vocabulary_head.log_normalizer(hidden, head.head)
            scores = jnp.where(text.open_gaps, of_each_gap, -jnp.inf)
            if self.greedy_gap:
                gap = scores.argmax(axis=1)
            else:
                gap = randomness.position(randomness.fold(keys, "gap"), scores)
            in_gap = hidden[jnp.arange(len(gap)), gap]
            inserts = wanted[:, None] & (jnp.arange(scores.shape[1]) == gap[:, None])

            def token_from(_: Gaps, head: Head) -> Int[Array, "batch gaps"]:
                token = self.choose(randomness.fold(keys, "token"), in_gap, head)
                return jnp.broadcast_to(token[:, None], inserts.shape)

            return inserts, head.apply(text, inserts, token_from)

        return only_if(wanted.any(), choose)
