"""The few-step sampler of the methods that work on a canvas: each pass keeps its surest tokens, and masks the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.types import Keys, Memory, Network, Output, Prompt, Sampler, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

Canvas = Int[Array, "batch canvas"]
Places = Bool[Array, "batch canvas"]
# From the canvas to read, the places wanted and the keys: a token for each of them, and its log-probability.
Predict = Callable[[Canvas, Places, Keys], tuple[Canvas, Float[Array, "batch canvas"]]]


@dataclass(frozen=True, kw_only=True)
class UnmaskingOptions:
    samplers: ClassVar[tuple[str, ...]] = ("paper", "confidence")

    sampler: str = "paper"
    threshold: float = field(default=1.0, metadata={"sampler": "confidence"})
    patience: int = field(default=0, metadata={"sampler": "confidence"})
    lookahead: int = field(default=0, metadata={"sampler": "confidence"})
    candidates: int = 1

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, self.samplers)
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")
        require(min(self.patience, self.lookahead) >= 0, "patience and lookahead must not be negative.")
        require(self.candidates == 1 or self.candidates >= 3, "candidates must be 1, or 3 or more: two always tie.")
        require(
            self.sampler == "confidence" or (self.threshold, self.patience, self.lookahead) == (1, 0, 0),
            "threshold, patience and lookahead apply only with sampler=confidence.",
        )

    def encode(self, net: Network, prompt: Prompt) -> Memory:
        """Once a source, for all of its candidates."""
        return jax.tree.map(lambda x: jnp.repeat(x, self.candidates, axis=0), net.encode(prompt.source))


class State(NamedTuple):
    guess: Canvas
    kept: Places  # shown to the next pass
    committed: Places  # kept, and never predicted again
    unchanged: Int[Array, "batch"]  # passes in a row that left the guess as it was
    done: Bool[Array, "batch"]
    changing: Bool[Array, "batch"]  # whether the last pass changed the text
    token_keys: Keys


def by_confidence(
    options: UnmaskingOptions,
    steps: int,
    blank: Canvas,
    vocabulary: Vocabulary,
    predict: Predict,
    finish: Callable[[Canvas], Output],
    revises: bool,
) -> Sampler:
    """`blank` is the canvas of masks. `revises` says whether the network learned to correct the tokens it reads."""
    # The first candidate is the plain output; noise in the order of unmasking makes the others differ from it.
    is_varied = (jnp.arange(len(blank)) % options.candidates > 0)[:, None]

    def shown(state: State) -> Canvas:
        return jnp.where(state.kept, state.guess, blank)

    def init() -> State:
        nowhere, rows = jnp.zeros(blank.shape, bool), len(blank)
        no_row, no_keys = jnp.zeros(rows, bool), jax.random.split(jax.random.key(0), rows)
        return State(blank, nowhere, nowhere, jnp.zeros(rows, jnp.int32), no_row, no_row, no_keys)

    def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
        wanted = ~state.committed & ~state.done[:, None]
        # A token that may be revised keeps its first noise, or a drawn text could never settle.
        token_keys = jnp.where(revises & (index > 0), state.token_keys, fold(keys, "token"))
        tokens, confidence = predict(shown(state), wanted, token_keys)
        guess = jnp.where(wanted, tokens, state.guess)
        committed = state.committed | (jnp.minimum(confidence, 0) > jnp.log(options.threshold))
        gumbel = -jnp.log(-jnp.log(jnp.maximum(uniform(fold(keys, "order"), blank.shape[1]), 1e-7)))
        scores = jnp.where(committed, jnp.inf, confidence + jnp.where(is_varied, gumbel, 0))

        text = _text_places(guess, vocabulary)
        due = -(-(index + 1) * text.sum(axis=1) // steps)
        count = jnp.maximum(due, jnp.maximum(index, (text & state.committed).sum(axis=1)) + 1)
        ranked = -jnp.sort(jnp.where(text, -scores, jnp.inf), axis=1)
        cut = jnp.take_along_axis(ranked, count[:, None] - 1, axis=1, mode="clip")
        is_whole = count >= text.sum(axis=1)
        settled = jnp.cumprod(state.kept & (guess == state.guess), axis=1).sum(axis=1, keepdims=True)
        is_next = (jnp.arange(blank.shape[1]) < settled + options.lookahead) & (options.lookahead > 0)
        kept = (scores >= cut) | is_whole[:, None] | is_next
        if not revises:  # Padding that stays for good must wait for `</s>`, or it would cut texts short.
            has_ended = (kept & text & (guess == vocabulary.eos)).any(axis=1, keepdims=True)
            committed = kept = kept & (text | has_ended | state.committed)

        unchanged = jnp.where((guess == state.guess).all(axis=1), state.unchanged + 1, 0)
        is_fixed = committed.all(axis=1) | ((unchanged > 0) & is_whole & (state.kept == kept).all(axis=1))
        done = state.done | is_fixed | (unchanged >= (options.patience or steps))
        changing = ((guess != state.guess) & (text | _text_places(state.guess, vocabulary))).any(axis=1)
        return State(guess, kept | done[:, None], committed, unchanged, done, changing, token_keys)

    def finish_state(state: State) -> Output:
        tokens, unfinished = finish(state.guess)
        return Output(tokens, unfinished | (revises & state.changing & ~state.done))

    return Sampler(
        steps,
        init,
        step,
        finish_state,
        lambda state: state.done,
        lambda state: token_rows.whole(shown(state)),
        options.candidates,
    )


def _text_places(guess: Canvas, vocabulary: Vocabulary) -> Places:
    """Up to the first `</s>`. Padding and blanks are easy to be sure of, and would use up the early passes."""
    is_end = guess == vocabulary.eos
    fillers = jnp.array([token for token in (vocabulary.pad, vocabulary.blank) if token is not None])
    return (jnp.cumsum(is_end, axis=1) == is_end) & ~jnp.isin(guess, fillers)
