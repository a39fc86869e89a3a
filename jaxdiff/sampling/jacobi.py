"""`sampler=jacobi`: a causal denoiser's canvas settles from the left, several tokens a pass.

Tokens that are guessed in one pass do not see each other, and may not agree. So no guess stands
until a later pass has read it after its final prefix and found it likely enough. This is Jacobi
decoding (Santilli et al., 2023), with masks past the guesses, and with the approximate acceptance
of Stern et al. (2018).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.ops.vocabulary_head import logits_at
from jaxdiff.sampling.forms import FormHead, so_far
from jaxdiff.sampling.numbers import limited
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Canvas, Count, Head, Hidden, Keys, Output, Places, Sampler, Vocabulary
from jaxdiff.utils import token_rows


class Process(NamedTuple):
    """What stays the same from pass to pass."""

    read: Callable[[Canvas, Bool[Array, "batch"]], Hidden]  # a pass over some rows
    head: FormHead
    choice: TokenChoice
    vocabulary: Vocabulary
    given: Canvas  # with a mask at each place to fill
    num_steps: Count
    lookahead: Count  # how many guesses a pass reads
    tolerance: float  # in nats


class JacobiState(NamedTuple):
    """The canvas holds a prefix that is final, then guesses, then masks."""

    canvas: Canvas
    settled: Int[Array, "batch"]  # the length of that prefix


def sampler(process: Process, read_output: Callable[[Canvas], Output]) -> Sampler:
    """Every pass settles one token at least. If the passes run out, the guesses end the text."""
    mask = process.vocabulary.mask_id
    start = process.given.at[:, 0].set(process.vocabulary.bos)

    def finish(state: JacobiState) -> Output:
        tokens, unfinished = read_output(state.canvas)
        return Output(tokens, unfinished | ~is_done(process, state))

    return Sampler(
        steps=limited(start.shape[1], process.num_steps),
        init=lambda: JacobiState(start, _leading(start != mask)),
        step=functools.partial(step, process),
        finish=finish,
        done=functools.partial(is_done, process),
        draft=lambda state: token_rows.whole(shown(process, state)),
        same_keys=True,  # A place must draw the same token each time, or no guess would stand.
        so_far=lambda state: so_far(read_output, state.canvas, _first(state, 0), mask),
    )


def step(process: Process, state: JacobiState, index: Int[Array, ""], keys: Keys) -> JacobiState:
    """One pass: accepts guesses from the left, settles the token after them, and guesses on."""
    mask = process.vocabulary.mask_id
    running = ~is_done(process, state)
    guesses = shown(process, state)
    hidden = process.read(guesses, running)

    # Only the last pass needs tokens further on than the next one could read.
    is_last = index == process.num_steps - 1
    in_reach = _first(state, 2 * process.lookahead + 2) | is_last
    wanted = in_reach & ~_first(state, 0) & running[:, None]

    def choose(places: Places, head: Head) -> Canvas:
        return process.choice.choose_where(keys, places, hidden, head)

    chosen = jnp.where(wanted, process.head.apply(wanted, choose), mask)
    chosen = jnp.where(process.given == mask, chosen, process.given)

    accepted = _leading(_first(state, 0) | stands(process, hidden, guesses, chosen))
    position = jnp.arange(guesses.shape[1])
    canvas = jnp.where(position < accepted[:, None], guesses, chosen)
    settled = jnp.minimum(accepted + 1, len(position))
    canvas = without_guessed_repeats(canvas, settled, mask)
    return JacobiState(
        jnp.where(running[:, None], canvas, state.canvas),
        jnp.where(running, settled, state.settled),
    )


def stands(process: Process, hidden: Hidden, guesses: Canvas, chosen: Canvas) -> Places:
    """Returns where log p(guess) ≥ log p(chosen) − tolerance, given the guesses to the left.

    A draw has no tolerance, so the text is then an exact sample from left to right.
    """
    vocabulary = process.vocabulary
    is_guess = guesses != vocabulary.mask_id
    if not process.choice.greedy:
        return is_guess & (guesses == chosen)
    head = process.head.head
    shortfall = logits_at(hidden, head, chosen) - logits_at(hidden, head, guesses)
    is_close = (shortfall < process.tolerance) & (process.given == vocabulary.mask_id)
    # A text ends only where the network itself would end it.
    is_close &= token_rows.is_text(guesses, vocabulary)
    return is_guess & ((guesses == chosen) | is_close)


def without_guessed_repeats(canvas: Canvas, settled: Int[Array, "batch"], mask: int) -> Canvas:
    """Drops each guess that repeats its neighbour, and moves the later ones up.

    A mask that is unsure of its place names the token before it. A true repeat is still written,
    by the pass that has read the first of the two.
    """
    is_guess = jnp.arange(canvas.shape[1]) >= settled[:, None]
    return token_rows.compact(canvas, ~(is_guess & token_rows.repeats(canvas)), mask).ids


def shown(process: Process, state: JacobiState) -> Canvas:
    """Returns what the next pass reads."""
    return jnp.where(_first(state, process.lookahead), state.canvas, process.vocabulary.mask_id)


def is_done(process: Process, state: JacobiState) -> Bool[Array, "batch"]:
    """Returns whether each row has settled its `</s>`, or all of its canvas."""
    is_settled = _first(state, 0)
    has_ended = (is_settled & (state.canvas == process.vocabulary.eos)).any(axis=1)
    return has_ended | is_settled.all(axis=1)


def _first(state: JacobiState, more: Count) -> Places:
    """The settled places, and `more` after them."""
    return jnp.arange(state.canvas.shape[1]) < state.settled[:, None] + more


def _leading(flags: Places) -> Int[Array, "batch"]:
    """How many flags are set before the first that is not."""
    return jnp.cumprod(flags, axis=1).sum(axis=1)
