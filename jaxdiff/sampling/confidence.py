"""`sampler=confidence`: each pass keeps its most confident tokens, and masks the rest.

It follows Mask-Predict (Ghazvininejad et al., 2019), with a threshold as in Fast-dLLM (Wu et al.,
2025) and a look-ahead as in Jacobi decoding (Santilli et al., 2023).
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.errors import require
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser, Scores
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Canvas, Count, Index, Keys, Output, Places, Tokens, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform

Counts = Int[Array, "batch"]


class ConfidenceState(NamedTuple):
    """The latest prediction for every place, and how much of it stands."""

    guess: Canvas
    kept: Places  # shown to the next pass
    committed: Places  # kept, and never predicted again
    unchanged: Counts  # passes in a row that left the guess as it was
    done: Bool[Array, "batch"]
    changing: Bool[Array, "batch"]  # whether the last pass changed the text
    token_keys: Keys
    confidence: Scores  # each token's log-probability when it was last predicted; 0 if given


@dataclass(frozen=True)
class Confidence(CanvasSampler, algorithm="confidence"):
    """Unmasks the surest places first. A model that learned to revise may change them again."""

    threshold: float = traced(1.0)  # A token that is likelier is committed at once.
    patience: int = traced(0)  # It stops after so many passes that change nothing.
    lookahead: int = traced(0)  # It also unmasks so many places past the settled prefix.

    def init(self, model: Denoiser) -> ConfidenceState:
        rows = len(model.given)
        return ConfidenceState(
            guess=model.given,
            kept=model.given != model.mask,
            committed=model.given != model.mask,
            unchanged=jnp.zeros(rows, jnp.int32),
            done=jnp.zeros(rows, bool),
            changing=jnp.zeros(rows, bool),
            token_keys=jax.random.split(jax.random.key(0), rows),  # The first pass replaces them.
            confidence=jnp.zeros(model.given.shape),
        )

    def step(
        self, model: Denoiser, state: ConfidenceState, index: Index, keys: Keys
    ) -> ConfidenceState:
        """Predicts what is not committed, and chooses what the next pass may see."""
        vocabulary = model.task.vocabulary
        revises = model.method.revises
        index = jnp.ravel(index)
        steps = jnp.ravel(self.steps)

        # A token that may be revised keeps its first noise, or a drawn text could never settle.
        token_keys = jnp.where(revises & (index > 0), state.token_keys, fold(keys, "token"))
        wanted = ~state.committed & ~state.done[:, None]
        hidden = model.read(self.preview(model, state).ids, wanted.any(axis=1))
        tokens, confidence = model.choose_with_confidence(self, token_keys, wanted, hidden)
        guess = jnp.where(wanted, tokens, state.guess)
        is_same = guess == state.guess

        committed = state.committed | is_above(confidence, self.threshold)
        noise = ranking_noise(fold(keys, "order"), guess.shape[1], self.candidates)
        scores = jnp.where(committed, jnp.inf, confidence + noise)

        is_text = text_places(guess, vocabulary)
        length = is_text.sum(axis=1)
        count = tokens_to_keep(length, (is_text & state.committed).sum(axis=1), index, steps)
        keeps_all = count >= length
        kept = most_confident(scores, is_text, count) | keeps_all[:, None]
        kept |= lookahead_places(state.kept & is_same, self.lookahead)
        if not revises:
            kept = without_early_padding(kept, guess, state.committed, vocabulary)
            committed = kept

        unchanged = jnp.where(is_same.all(axis=1), state.unchanged + 1, 0)
        is_fixed_point = (unchanged > 0) & keeps_all & (kept == state.kept).all(axis=1)
        is_out_of_patience = unchanged >= cap(steps, jnp.ravel(self.patience))
        done = state.done | committed.all(axis=1) | is_fixed_point | is_out_of_patience

        is_or_was_text = is_text | text_places(state.guess, vocabulary)
        changing = (is_or_was_text & ~is_same).any(axis=1)
        kept |= done[:, None]
        confidence = jnp.where(wanted, confidence, state.confidence)
        return ConfidenceState(
            guess, kept, committed, unchanged, done, changing, token_keys, confidence
        )

    def finish(self, model: Denoiser, state: ConfidenceState) -> Output:
        """A text that was still being revised when the steps ran out is unfinished."""
        tokens, unfinished = self.read_output(model, state.guess)
        return Output(tokens, unfinished | (model.method.revises & state.changing & ~state.done))

    def done(self, model: Denoiser, state: ConfidenceState) -> Bool[Array, "batch"]:
        return state.done

    def preview(self, model: Denoiser, state: ConfidenceState) -> Tokens:
        return token_rows.whole(jnp.where(state.kept, state.guess, model.mask))

    def so_far(self, model: Denoiser, state: ConfidenceState) -> tuple[Tokens, Counts]:
        return self.with_settled(model, state.guess, state.committed)

    def log_probabilities(self, model: Denoiser, state: ConfidenceState) -> Scores:
        return token_rows.compact(state.confidence, self.output_places(model, state.guess), 0).ids

    def check(self) -> None:
        super().check()
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")
        require(self.patience >= 0, "patience must not be negative.")
        require(self.lookahead >= -1, "lookahead must not be negative, except -1 for automatic.")


def is_above(log_probability: Scores, threshold: float) -> Places:
    """Returns where p > threshold. Rounding can put log p above 0, which must not pass 1."""
    return jnp.minimum(log_probability, 0) > jnp.log(threshold)


def tokens_to_keep(length: Counts, committed: Counts, index: Counts, steps: Count) -> Counts:
    """Returns how many tokens step i of N keeps: ⌈(i + 1)·length/N⌉, and more than it was shown."""
    scheduled = ceil_divide((index + 1) * length, steps)
    seen_so_far = jnp.maximum(index, committed)
    return jnp.maximum(scheduled, seen_so_far + 1)


def most_confident(scores: Scores, is_text: Places, count: Counts) -> Places:
    """Returns the `count` best places of the text, and any other place that scores as high."""
    descending = -jnp.sort(jnp.where(is_text, -scores, jnp.inf), axis=1)
    lowest_kept = jnp.take_along_axis(descending, count[:, None] - 1, axis=1, mode="clip")
    return scores >= lowest_kept


def lookahead_places(confirmed: Places, lookahead: int) -> Places:
    """Returns the prefix that a pass predicted again, and `lookahead` more places, if any."""
    settled = jnp.cumprod(confirmed, axis=1).sum(axis=1, keepdims=True)
    return (jnp.arange(confirmed.shape[1]) < settled + lookahead) & (lookahead > 0)


def without_early_padding(
    kept: Places, guess: Canvas, committed: Places, vocabulary: Vocabulary
) -> Places:
    """Returns `kept` without the padding that comes before `</s>` does and would cut the text."""
    is_text = text_places(guess, vocabulary)
    has_ended = (kept & is_text & (guess == vocabulary.eos)).any(axis=1, keepdims=True)
    return kept & (is_text | has_ended | committed)


def ranking_noise(keys: Keys, width: int, candidates: int) -> Scores:
    """Returns the Gumbel noise by which candidates differ. Each prompt's first has none."""
    gumbel = -jnp.log(-jnp.log(jnp.maximum(uniform(keys, width), 1e-7)))
    is_first = jnp.arange(len(keys)) % candidates == 0
    return jnp.where(is_first[:, None], 0, gumbel)


def text_places(guess: Canvas, vocabulary: Vocabulary) -> Places:
    """Returns the places up to the first `</s>`, less padding and blanks, which are too easy."""
    is_end = guess == vocabulary.eos
    ends_before = jnp.cumsum(is_end, axis=1) - is_end
    fillers = [token for token in (vocabulary.pad, vocabulary.blank) if token is not None]
    return (ends_before == 0) & ~jnp.isin(guess, jnp.array(fillers))
