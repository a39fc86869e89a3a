"""`sampler=jacobi`: a causal denoiser's canvas settles from the left, several tokens a pass.

Tokens that are guessed in one pass do not see each other, and may not agree. So no guess stands
until a later pass has read it after its final prefix and found it likely enough. This is Jacobi
decoding (Santilli et al., 2023), with masks past the guesses, and with the approximate acceptance
of Stern et al. (2018).

All that follows a refused guess was predicted from it. So a pass also reads, beside the canvas, a
branch of masks from each guess's place on, which has the next guesses if that one is refused.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion.mask_groups import reading_windows
from jaxdiff.errors import require
from jaxdiff.ops.skipping import argmax_where, read_rows
from jaxdiff.ops.vocabulary_head import logits_at
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Canvas, Count, Hidden, Index, Keys, Output, Places, Tokens
from jaxdiff.utils import token_rows

BRANCHES = 3  # for so many of the first guesses
BRANCH_LENGTH = 3
# For each mask of the branches: the guess at which its branch starts, and its depth there.
_BRANCH, _DEPTH = np.divmod(np.arange(BRANCHES * BRANCH_LENGTH), BRANCH_LENGTH)


class JacobiState(NamedTuple):
    """The canvas holds a prefix that is final, then guesses, then masks."""

    canvas: Canvas
    settled: Int[Array, "batch"]  # the length of that prefix


@dataclass(frozen=True)
class Jacobi(CanvasSampler):
    """Settles one token a pass at least. If the passes run out, the guesses end the text."""

    steps: int = traced(200)
    greedy: bool = True
    lookahead: int = traced(3)  # how many guesses a pass reads
    tolerance: float = traced(0.0)  # the nats by which a guess may fall short of the best token

    left_to_right: ClassVar[bool] = True
    same_keys: ClassVar[bool] = True  # A place must draw one token, or no guess would stand.

    def init(self, model: Denoiser) -> JacobiState:
        canvas = model.given.at[:, 0].set(model.task.vocabulary.bos)
        return JacobiState(canvas, _count_leading(canvas != model.mask))

    def step(self, model: Denoiser, state: JacobiState, index: Index, keys: Keys) -> JacobiState:
        """Accepts guesses from the left, settles the token after them, and guesses on."""
        running = ~self.done(model, state)[:, None]
        guesses = self.preview(model, state).ids
        width = guesses.shape[1]
        hidden, places = read(model, guesses, state.settled, running[:, 0])

        # Only the last pass needs tokens further on than the next one could read.
        is_last = index == self.steps - 1
        ahead = places - state.settled[:, None]
        wanted = (ahead >= 0) & ((ahead < 2 * self.lookahead + 2) | is_last) & running
        chosen = jnp.where(wanted, model.at(places).choose(self, keys, wanted, hidden), model.mask)
        given = jnp.take_along_axis(model.given, places, axis=1)
        chosen = jnp.where(given == model.mask, chosen, given)

        stands = self.accepts(model, hidden[:, :width], guesses, chosen[:, :width])
        accepted = _count_leading(_settled_places(state) | stands)
        slots = best_informed(guesses != model.mask, state.settled, accepted)
        predicted = jnp.take_along_axis(chosen, slots, axis=1)
        canvas = jnp.where(jnp.arange(width) < accepted[:, None], guesses, predicted)
        settled = jnp.minimum(accepted + 1, width)

        states = jnp.take_along_axis(hidden, slots[..., None], axis=1)
        canvas = with_closing_token(model, canvas, settled, states, running & is_last)
        canvas = without_guessed_repeats(canvas, settled, model.mask)
        return JacobiState(
            jnp.where(running, canvas, state.canvas),
            jnp.where(running[:, 0], settled, state.settled),
        )

    def accepts(self, model: Denoiser, hidden: Hidden, guesses: Canvas, chosen: Canvas) -> Places:
        """Returns where log p(guess) ≥ log p(chosen) − tolerance, given the guesses to the left.

        A draw has no tolerance, so the text is then an exact sample from left to right.
        """
        is_guess = guesses != model.mask
        if not self.greedy:
            return is_guess & (guesses == chosen)
        shortfall = logits_at(hidden, model.head, chosen) - logits_at(hidden, model.head, guesses)
        is_close = (shortfall < self.tolerance) & (model.given == model.mask)
        # A text ends only where the network itself would end it.
        is_close &= token_rows.is_text(guesses, model.task.vocabulary)
        return is_guess & ((guesses == chosen) | is_close)

    def finish(self, model: Denoiser, state: JacobiState) -> Output:
        tokens, unfinished = self.read_output(model, state.canvas)
        return Output(tokens, unfinished | ~self.done(model, state))

    def done(self, model: Denoiser, state: JacobiState) -> Bool[Array, "batch"]:
        is_settled = _settled_places(state)
        has_ended = (is_settled & (state.canvas == model.task.vocabulary.eos)).any(axis=1)
        return has_ended | is_settled.all(axis=1)

    def preview(self, model: Denoiser, state: JacobiState) -> Tokens:
        is_shown = _settled_places(state, more=self.lookahead)
        return token_rows.whole(jnp.where(is_shown, state.canvas, model.mask))

    def so_far(self, model: Denoiser, state: JacobiState) -> tuple[Tokens, Int[Array, "batch"]]:
        return self.with_settled(model, state.canvas, _settled_places(state))

    def max_steps(self, model: Denoiser) -> Count:
        return cap(model.given.shape[1], self.steps)

    def check(self) -> None:
        super().check()
        require(
            min(self.lookahead, self.tolerance) >= 0,
            "lookahead and tolerance must not be negative.",
        )
        require(self.greedy or not self.tolerance, "tolerance applies only with greedy tokens.")
        require(self.candidates == 1, "sampler=jacobi follows one text, and takes no candidates.")

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        reason = super().cannot_run(method, causal)
        return reason if reason or method.revises else "needs a two_step model"

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {key: x for key, x in super().defaults().items() if key != "candidates"}


def read(
    model: Denoiser, guesses: Canvas, settled: Int[Array, "batch"], rows: Bool[Array, "batch"]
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

    ids = jnp.full(places.shape, model.mask)
    ids = ids.at[:, 0].set(model.task.decoder_start).at[:, 1:width].set(guesses[:, :-1])
    inputs = model.memory, ids, places, sees_canvas | sees_its_branch
    net = reading_windows(model.net)
    return read_rows(rows, lambda *part: net(*part)[0], inputs, len(depth)), places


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


def with_closing_token(
    model: Denoiser, canvas: Canvas, settled: Array, hidden: Hidden, rows: Bool[Array, "batch 1"]
) -> Canvas:
    """In `rows`, moves a guessed `</s>` one place on, and gives its place the likeliest text token.

    `</s>` fills the canvas, so its probability is that of having ended by then. It therefore beats
    a text's last token, such as a full stop, whose own is spread over several places.
    """
    vocabulary = model.task.vocabulary
    position = jnp.arange(canvas.shape[1])
    end = _count_leading(canvas != vocabulary.eos)[:, None]
    is_free = model.given == vocabulary.mask_id
    closes = (position == end) & (end >= settled[:, None]) & is_free & rows
    closes &= position < len(position) - 1
    canvas = jnp.where(closes, argmax_where(closes, hidden, model.text_head), canvas)
    return jnp.where(jnp.roll(closes, 1, axis=1), vocabulary.eos, canvas)


def without_guessed_repeats(canvas: Canvas, settled: Int[Array, "batch"], mask: int) -> Canvas:
    """Drops each guess that repeats its neighbour, and moves the later ones up.

    A mask that is unsure of its place names the token before it. A true repeat is still written,
    by the pass that has read the first of the two.
    """
    is_guess = jnp.arange(canvas.shape[1]) >= settled[:, None]
    return token_rows.compact(canvas, ~(is_guess & token_rows.repeats(canvas)), mask).ids


def _settled_places(state: JacobiState, more: Count = 0) -> Places:
    return jnp.arange(state.canvas.shape[1]) < state.settled[:, None] + more


def _count_leading(flags: Places) -> Int[Array, "batch"]:
    """Returns how many flags are set before the first that is not."""
    return jnp.cumprod(flags, axis=1).sum(axis=1)
