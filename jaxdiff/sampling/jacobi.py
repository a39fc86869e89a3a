"""`sampler=jacobi`: a causal denoiser's canvas settles from the left, several tokens a pass.

Tokens that are guessed in one pass do not see each other, and may not agree. So no guess stands
until a later pass has read it after its final prefix and found it likely enough. This is Jacobi
decoding (Santilli et al., 2023), with masks past the guesses, and with the approximate acceptance
of Stern et al. (2018).

All that follows a refused guess was predicted from it. So a pass also reads, beside the canvas, a
branch of masks from each guess's place on, which has the next guesses if that one is refused.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdiff.ops.skipping import argmax_where, read_rows
from jaxdiff.ops.vocabulary_head import logits_at
from jaxdiff.sampling.forms import FormHead, so_far
from jaxdiff.sampling.numbers import limited
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import (
    Canvas,
    Count,
    Head,
    Hidden,
    Keys,
    Memory,
    Output,
    Places,
    Sampler,
    Vocabulary,
    WindowNetwork,
)
from jaxdiff.utils import token_rows

BRANCHES = 3  # for so many of the first guesses
BRANCH_LENGTH = 3
# For each mask of the branches: the guess at which its branch starts, and its depth there.
_BRANCH, _DEPTH = np.divmod(np.arange(BRANCHES * BRANCH_LENGTH), BRANCH_LENGTH)


class Process(NamedTuple):
    """What stays the same from pass to pass."""

    net: WindowNetwork
    memory: Memory
    opening: int  # the token from which the first place is predicted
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
    width = guesses.shape[1]
    position = jnp.arange(width)
    hidden, places = read(process, guesses, state.settled, running)

    # Only the last pass needs tokens further on than the next one could read.
    is_last = index == process.num_steps - 1
    ahead = places - state.settled[:, None]
    wanted = (ahead >= 0) & ((ahead < 2 * process.lookahead + 2) | is_last) & running[:, None]

    def choose(some: Places, head: Head) -> Canvas:
        return process.choice.choose_where(keys, some, hidden, head)

    chosen = jnp.where(wanted, process.head.at(places).apply(wanted, choose), mask)
    given = jnp.take_along_axis(process.given, places, axis=1)
    chosen = jnp.where(given == mask, chosen, given)

    is_kept = _first(state, 0) | stands(process, hidden[:, :width], guesses, chosen[:, :width])
    accepted = _leading(is_kept)
    slots = best_informed(guesses != mask, state.settled, accepted)
    predicted = jnp.take_along_axis(chosen, slots, axis=1)
    canvas = jnp.where(position < accepted[:, None], guesses, predicted)
    settled = jnp.minimum(accepted + 1, width)

    states = jnp.take_along_axis(hidden, slots[..., None], axis=1)
    canvas = with_closing_token(process, canvas, settled, states, running & is_last)
    canvas = without_guessed_repeats(canvas, settled, mask)
    return JacobiState(
        jnp.where(running[:, None], canvas, state.canvas),
        jnp.where(running, settled, state.settled),
    )


def read(
    process: Process, guesses: Canvas, settled: Int[Array, "batch"], rows: Bool[Array, "batch"]
) -> tuple[Hidden, Int[Array, "batch slots"]]:
    """Returns the states of the canvas and then of the branches, and the place that each predicts.

    The state for place i reads the token at i − 1. A branch sees the canvas before its guess, and
    its own masks, just as if the canvas had masks from that guess on.
    """
    batch, width = guesses.shape
    position = jnp.broadcast_to(jnp.arange(width), (batch, width))
    last_seen = jnp.concatenate([position, settled[:, None] + _BRANCH], axis=1)  # on the canvas
    branch = np.concatenate([np.full(width, -1), _BRANCH])
    depth = np.concatenate([np.zeros(width, int), _DEPTH + 1])
    sees_canvas = (depth == 0) & (last_seen[:, None, :] <= last_seen[:, :, None])
    sees_its_branch = (branch == branch[:, None]) & (depth > 0) & (depth <= depth[:, None])
    places = jnp.minimum(last_seen + depth, width - 1)

    ids = jnp.full(places.shape, process.vocabulary.mask_id)
    ids = ids.at[:, 0].set(process.opening).at[:, 1:width].set(guesses[:, :-1])
    inputs = process.memory, ids, places, sees_canvas | sees_its_branch
    return read_rows(rows, lambda *part: process.net(*part)[0], inputs, len(depth)), places


def best_informed(
    is_filled: Places, settled: Int[Array, "batch"], accepted: Int[Array, "batch"]
) -> Int[Array, "batch length"]:
    """Returns the state of `read` that is to predict each place: after a refusal, its branch's."""
    width = is_filled.shape[1]
    position = jnp.arange(width)
    depth = position - accepted[:, None] - 1
    branch = (accepted - settled)[:, None]
    was_refused = (is_filled & (depth == -1)).any(axis=1, keepdims=True)
    in_branch = was_refused & (branch < BRANCHES) & (depth >= 0) & (depth < BRANCH_LENGTH)
    return jnp.where(in_branch, width + branch * BRANCH_LENGTH + depth, position)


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


def with_closing_token(
    process: Process,
    canvas: Canvas,
    settled: Int[Array, "batch"],
    hidden: Hidden,
    rows: Bool[Array, "batch"],
) -> Canvas:
    """In `rows`, moves a guessed `</s>` one place on, and gives its place the likeliest text token.

    `</s>` fills the canvas, so its probability is that of having ended by then. It therefore beats
    a text's last token, such as a full stop, whose own is spread over several places.
    """
    vocabulary = process.vocabulary
    position = jnp.arange(canvas.shape[1])
    end = _leading(canvas != vocabulary.eos)[:, None]
    is_free = process.given == vocabulary.mask_id
    closes = (position == end) & (end >= settled[:, None]) & is_free & rows[:, None]
    closes &= position < len(position) - 1
    canvas = jnp.where(closes, argmax_where(closes, hidden, process.head.text_only), canvas)
    return jnp.where(jnp.roll(closes, 1, axis=1), vocabulary.eos, canvas)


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
