"""`sampler=confidence`: each pass keeps its most confident tokens, and masks the rest.

It follows Mask-Predict (Ghazvininejad et al., 2019), with a threshold as in Fast-dLLM (Wu et al.,
2025) and a look-ahead as in Jacobi decoding (Santilli et al., 2023).
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.sampling.drafts import DraftOptions
from jaxdiff.sampling.forms import FormHead, so_far
from jaxdiff.sampling.numbers import is_on, limited, with_numbers
from jaxdiff.sampling.options import SamplerOptions
from jaxdiff.sampling.rules import Rules
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.settings import only_with
from jaxdiff.types import Canvas, Hidden, Keys, Output, Places, Sampler, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform

Scores = Float[Array, "batch canvas"]
Counts = Int[Array, "batch"]
# From the canvas to read, the places wanted and keys: a token for each, and its log-probability.
Predict = Callable[[Canvas, Places, Keys], tuple[Canvas, Scores]]


# Under these a causal network goes on until its text has settled. A preset whose sampler is
# `verified` holds them, for when it gives way to this one.
UNTIL_SETTLED = {"steps": 256, "lookahead": 3}


@dataclass(frozen=True, kw_only=True)
class UnmaskingOptions(SamplerOptions, DraftOptions):
    """The sampler options that the methods on a canvas share."""

    samplers: ClassVar[tuple[str, ...]] = ("paper", "confidence", "verified")
    of_the_canvas: ClassVar[tuple[str, ...]] = (
        *("steps", "threshold", "patience", "lookahead", "candidates", "merge_repeats"),
    )

    sampler: str = "paper"
    threshold: float = only_with(1.0, sampler="confidence")
    patience: int = only_with(0, sampler="confidence")
    lookahead: int = only_with(0, sampler=("confidence", "jacobi"))
    candidates: int = 1
    min_length: int = 0
    max_length: int = 0

    def __post_init__(self) -> None:
        SamplerOptions.__post_init__(self)
        require_choice("sampler", self.sampler, self.samplers)
        self.check_drafts(self.sampler)
        require(self.min_length >= 0, "min_length must not be negative.")
        require(
            self.max_length == 0 or self.max_length >= max(3, self.min_length),
            "max_length counts the start and end tokens, and must be at least 3 and min_length.",
        )
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")
        require(
            min(self.patience, self.lookahead) >= 0, "patience and lookahead must not be negative."
        )
        require(
            self.candidates == 1 or self.candidates >= 3,
            "candidates must be 1, or 3 or more: two always tie.",
        )
        require(
            self.sampler in ("confidence", "verified") or (self.threshold, self.patience) == (1, 0),
            "threshold and patience apply only with sampler=confidence.",
        )
        require(
            self.sampler in ("confidence", "jacobi", "verified") or not self.lookahead,
            "lookahead applies only with sampler=confidence or jacobi.",
        )

    @classmethod
    def giving_way(cls, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """`verified` has no canvas, so an option of the canvas asks for the confidence sampler."""
        asked = ", ".join(name for name in cls.of_the_canvas if name in given)
        if given.get("sampler") == "verified":
            require(not asked, f"sampler=verified has no canvas, and so takes no {asked}.")
        return {"sampler": "confidence"} if asked and own["sampler"] == "verified" else {}

    def as_rules(self, opening: int) -> Rules:
        """The lengths, for a decoder that is given so many tokens before the text."""
        lengths = {
            name: jnp.maximum(length + opening - 2, 0)
            for name in ("min_length", "max_length")
            if is_on(length := getattr(self, name))
        }
        return with_numbers(Rules(), lengths)


class Unmasking(NamedTuple):
    """What stays the same from pass to pass."""

    options: UnmaskingOptions
    num_steps: int
    vocabulary: Vocabulary
    predict: Predict
    revises: bool  # whether the network learned to correct the tokens that it reads


class State(NamedTuple):
    """The latest prediction for every place, and how much of it stands."""

    guess: Canvas
    kept: Places  # shown to the next pass
    committed: Places  # kept, and never predicted again
    unchanged: Counts  # passes in a row that left the guess as it was
    done: Bool[Array, "batch"]
    changing: Bool[Array, "batch"]  # whether the last pass changed the text
    token_keys: Keys


def sampler(
    unmasking: Unmasking, given: Canvas, read_output: Callable[[Canvas], Output]
) -> Sampler:
    """Fills the masks of `given`. `read_output` turns the last guess into text."""
    mask = unmasking.vocabulary.mask_id
    return Sampler(
        steps=unmasking.num_steps,
        init=functools.partial(init, given, mask),
        step=functools.partial(step, unmasking),
        finish=functools.partial(finish, unmasking, read_output),
        done=lambda state: state.done,
        draft=lambda state: token_rows.whole(shown(state, unmasking.vocabulary)),
        candidates=unmasking.options.candidates,
        so_far=lambda state: so_far(read_output, state.guess, state.committed, mask),
    )


def init(given: Canvas, mask: int) -> State:
    """What is given is committed. The keys are replaced in the first pass."""
    rows = len(given)
    return State(
        guess=given,
        kept=given != mask,
        committed=given != mask,
        unchanged=jnp.zeros(rows, jnp.int32),
        done=jnp.zeros(rows, bool),
        changing=jnp.zeros(rows, bool),
        token_keys=jax.random.split(jax.random.key(0), rows),
    )


def step(unmasking: Unmasking, state: State, index: Int[Array, ""], keys: Keys) -> State:
    """One pass: predicts what is not committed, and chooses what the next pass may see."""
    options, num_steps, vocabulary, predict, revises = unmasking

    # A token that may be revised keeps its first noise, or a drawn text could never settle.
    token_keys = jnp.where(revises & (index > 0), state.token_keys, fold(keys, "token"))
    wanted = ~state.committed & ~state.done[:, None]
    tokens, confidence = predict(shown(state, vocabulary), wanted, token_keys)
    guess = jnp.where(wanted, tokens, state.guess)
    is_same = guess == state.guess

    # Rounding can put a log-probability above 0, where a threshold of 1 must still commit nothing.
    is_sure = jnp.minimum(confidence, 0) > jnp.log(options.threshold)
    committed = state.committed | is_sure
    noise = ranking_noise(fold(keys, "order"), guess.shape[1], options.candidates)
    scores = jnp.where(committed, jnp.inf, confidence + noise)

    is_text = text_places(guess, vocabulary)
    length = is_text.sum(axis=1)
    count = tokens_to_keep(length, (is_text & state.committed).sum(axis=1), index, num_steps)
    keeps_all = count >= length
    kept = most_confident(scores, is_text, count) | keeps_all[:, None]
    kept |= lookahead_places(state.kept & is_same, options.lookahead)
    if not revises:
        kept = without_early_padding(kept, guess, state.committed, vocabulary)
        committed = kept

    unchanged = jnp.where(is_same.all(axis=1), state.unchanged + 1, 0)
    is_fixed_point = (unchanged > 0) & keeps_all & (kept == state.kept).all(axis=1)
    is_out_of_patience = unchanged >= limited(num_steps, options.patience)
    done = state.done | committed.all(axis=1) | is_fixed_point | is_out_of_patience

    is_or_was_text = is_text | text_places(state.guess, vocabulary)
    changing = (is_or_was_text & ~is_same).any(axis=1)
    return State(guess, kept | done[:, None], committed, unchanged, done, changing, token_keys)


def finish(unmasking: Unmasking, read_output: Callable[[Canvas], Output], state: State) -> Output:
    """A text that was still being revised when the steps ran out is unfinished."""
    tokens, unfinished = read_output(state.guess)
    was_cut_short = unmasking.revises & state.changing & ~state.done
    return Output(tokens, unfinished | was_cut_short)


def predict_with(
    read: Callable[[Canvas, Bool[Array, "batch"]], Hidden],
    head: FormHead,
    choice: TokenChoice,
    canvas: Canvas,
    wanted: Places,
    keys: Keys,
) -> tuple[Canvas, Scores]:
    """A `Predict` once its first three arguments are given. `read` is a pass over some rows."""
    hidden = read(canvas, wanted.any(axis=1))
    return head.apply(
        wanted, lambda places, head: choice.choose_with_confidence(keys, places, hidden, head)
    )


def shown(state: State, vocabulary: Vocabulary) -> Canvas:
    """What the next pass reads."""
    return jnp.where(state.kept, state.guess, vocabulary.mask_id)


def tokens_to_keep(
    length: Counts, committed: Counts, index: Int[Array, ""], num_steps: int
) -> Counts:
    """How many the pass after step i of N sees: ⌈(i + 1)·length/N⌉, and more than this one did."""
    scheduled = ceil_divide((index + 1) * length, num_steps)
    seen_so_far = jnp.maximum(index, committed)
    return jnp.maximum(scheduled, seen_so_far + 1)


def most_confident(scores: Scores, is_text: Places, count: Counts) -> Places:
    """The `count` best places of the text, and any other place that scores as high."""
    descending = -jnp.sort(jnp.where(is_text, -scores, jnp.inf), axis=1)
    lowest_kept = jnp.take_along_axis(descending, count[:, None] - 1, axis=1, mode="clip")
    return scores >= lowest_kept


def lookahead_places(confirmed: Places, lookahead: int) -> Places:
    """The prefix that a pass read and predicted again, and `lookahead` more places, if any."""
    settled = jnp.cumprod(confirmed, axis=1).sum(axis=1, keepdims=True)
    return (jnp.arange(confirmed.shape[1]) < settled + lookahead) & (lookahead > 0)


def without_early_padding(
    kept: Places, guess: Canvas, committed: Places, vocabulary: Vocabulary
) -> Places:
    """Padding that stays for good must wait until `</s>` is kept, or it would cut texts short."""
    is_text = text_places(guess, vocabulary)
    has_ended = (kept & is_text & (guess == vocabulary.eos)).any(axis=1, keepdims=True)
    return kept & (is_text | has_ended | committed)


def ranking_noise(keys: Keys, width: int, candidates: int) -> Scores:
    """Gumbel noise, by which candidates differ. A row's first has none: it is the plain output."""
    gumbel = -jnp.log(-jnp.log(jnp.maximum(uniform(keys, width), 1e-7)))
    is_first = jnp.arange(len(keys)) % candidates == 0
    return jnp.where(is_first[:, None], 0, gumbel)


def text_places(guess: Canvas, vocabulary: Vocabulary) -> Places:
    """Up to the first `</s>` and with it. Padding and blanks are too easy to take a turn."""
    is_end = guess == vocabulary.eos
    ends_before = jnp.cumsum(is_end, axis=1) - is_end
    fillers = [token for token in (vocabulary.pad, vocabulary.blank) if token is not None]
    return (ends_before == 0) & ~jnp.isin(guess, jnp.array(fillers))
