"""`sampler=jacobi`: a causal denoiser's text settles from the left, several tokens a pass.

Masks guess the next tokens in parallel. Those guesses do not see each other, and may not agree. So
none stands until a later pass has read it after its final prefix and found it likely enough. This
is Jacobi decoding (Santilli et al., 2023), with the approximate acceptance of Stern et al. (2018).
The pass is that of `speculative`, and nothing is looked up.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops import skipping, tuned, vocabulary_head
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling.base import cap, has_sampler
from jaxdiff.sampling.canvas import check_lengths
from jaxdiff.sampling.left_to_right import Decoding, Ids, Lengths, Scores
from jaxdiff.sampling.proposals import Proposer
from jaxdiff.sampling.speculative import NOT_IN_EXPORTS, Speculative, SpeculativeState
from jaxdiff.sampling.token_choice import is_on, traced
from jaxdiff.types import Count, Index, Keys, Output, Tokens
from jaxdiff.utils import token_rows


@dataclass(frozen=True)
class Jacobi(Speculative, algorithm="jacobi"):
    """Settles one token a pass at least. If the passes run out, the last guesses all the rest."""

    steps: int = traced(200, off=200)
    greedy: bool = True
    lookahead: int = 3  # how many guesses a pass reads; -1 reads those that the batch can afford
    tolerance: float = traced(0.0)  # the nats by which a guess may fall short of the best token
    merge_repeats: bool = False

    served_numbers: ClassVar = ("top_k", "top_p", "min_p", "min_length", "steps")
    lacks: ClassVar = NOT_IN_EXPORTS

    def proposer(self, model: Decoding) -> Proposer:
        guessing = model.method.guessing(model.task)
        guesses = self.lookahead
        if guesses < 0 and self.may_run_out(model):  # Passes are then scarcer than time.
            guesses = guessing.masks
        elif guesses < 0:
            rows = model.task.shaping_rows or len(model.end)
            guesses = tuned.lookahead(rows, guessing.masks, model.head.table.size)
        guesses = min(guesses, model.opening_length + model.num_steps - 2)
        return Proposer(window=guesses, masks=guesses, mask=guessing.mask, in_order=True)

    def choose_against(
        self,
        model: Decoding,
        keys: Keys,
        logits: Float[Array, "batch vocabulary"],
        draft: Int[Array, "batch"],
    ) -> Int[Array, "batch"]:
        """Returns the guess where log p(guess) > log p(best) − tolerance, and otherwise the best.

        A draw has no tolerance, so the text is then an exact sample from left to right.
        """
        best = self.pick(keys, logits)[:, None]
        guess = draft[:, None]
        shortfall = token_rows.take(logits, best) - token_rows.take(logits, guess)
        # A text ends only where the network itself would end it.
        is_text = (guess >= 0) & token_rows.is_text(guess, model.task.vocabulary)
        return jnp.where(is_text & (shortfall < self.tolerance), guess, best)[:, 0]

    def step(self, model: Decoding, state: Any, index: Index, keys: Keys) -> SpeculativeState:
        """Checks the guesses and guesses on, or in a row's last pass guesses the rest."""
        if not self.may_run_out(model):
            return super().step(model, state, index, keys)
        is_last = jnp.ravel(index == self.steps - 1) & ~self.done(model, state)
        rest = skipping.only_if(is_last.any(), lambda: self.guess_the_rest(model, state, keys))
        checked = super().step(model, self.abandon(model, state, is_last), index, keys)
        return checked._replace(
            ids=jnp.where(is_last[:, None], rest, checked.ids),
            length=jnp.where(is_last, state.length, checked.length),
        )

    def guess_the_rest(self, model: Decoding, state: SpeculativeState, keys: Keys) -> Ids:
        """Returns the ids after one pass over a canvas of the settled tokens, and then masks."""
        vocabulary = model.task.vocabulary
        batch, width = len(state.ids), model.opening_length + model.num_steps
        places = jnp.broadcast_to(jnp.arange(1, width), (batch, width - 1))
        known = jnp.maximum(state.length, model.fixed.length)[:, None]
        is_open = places >= known
        canvas = jnp.where(
            is_open, vocabulary.mask_id, model.or_fixed(places, state.ids[:, 1:width])
        )
        hidden = model.method.denoise(model.task, model.net, model.memory, canvas)
        guesses = self.choose_where(keys, is_open, hidden, model.head)

        # `</s>` fills the canvas, so its probability is that of having ended by then. It therefore
        # beats a text's last token, such as a full stop, which gets its place back here.
        ends = is_open & (guesses == vocabulary.eos)
        needs_text = ends & (jnp.cumsum(ends, axis=1) == 1) & (places > known)
        needs_text |= ends & (places < self.min_length)
        text_head = vocabulary_head.forbid(model.head, vocabulary.control)
        guesses = jnp.where(
            needs_text, skipping.argmax_where(needs_text, hidden, text_head), guesses
        )
        has_ended = jnp.cumsum(ends & (places >= self.min_length), axis=1) > needs_text
        canvas = jnp.where(is_open, jnp.where(has_ended, vocabulary.eos, guesses), canvas)

        # A mask that is unsure of its place names the token before it.
        is_repeat = (places > known) & token_rows.repeats(canvas)
        canvas = token_rows.compact(canvas, ~is_repeat, vocabulary.pad).ids
        return write_rows(state.ids, canvas, 1, axis=1)

    def may_run_out(self, model: Decoding) -> bool:
        """Returns whether `steps` may be fewer than a text needs at a token a pass."""
        return is_on(self.steps, off=Jacobi.steps) or bool(self.steps < super().max_steps(model))

    def max_steps(self, model: Decoding) -> Count:
        return cap(super().max_steps(model), self.steps)

    def most_tokens(self) -> Count:
        return 0  # Its `steps` count passes.

    def finish(self, model: Decoding, state: Any) -> Output:
        tokens, unfinished = super().finish(model, state)
        return Output(self.merged(model, tokens), unfinished | ~self.done(model, state))

    def so_far(self, model: Decoding, state: Any) -> tuple[Tokens, Lengths]:
        text, settled = super().so_far(model, state)
        return self.merged(model, text), self.merged(model, text._replace(length=settled)).length

    def log_probabilities(self, model: Decoding, state: Any) -> Scores | None:
        is_checked = not (self.merge_repeats or self.may_run_out(model))
        return super().log_probabilities(model, state) if is_checked else None

    def merged(self, model: Decoding, text: Tokens) -> Tokens:
        """Returns the text, under `merge_repeats` without repeats after its prefix."""
        if not self.merge_repeats:
            return text
        in_prefix = token_rows.in_use(
            text._replace(length=model.fixed.length - model.opening_length)
        )
        keep: Bool[Array, "batch length"] = in_prefix | ~token_rows.repeats(text.ids)
        return token_rows.compact(
            text.ids, keep & token_rows.in_use(text), model.task.vocabulary.pad
        )

    def check(self) -> None:
        super().check()
        check_lengths(self.min_length, self.max_length, self.merge_repeats)
        require(self.steps >= 1, "steps must be at least 1.")
        require(self.lookahead >= -1, "lookahead must not be negative, except -1 for automatic.")
        require(self.tolerance >= 0, "tolerance must not be negative.")
        require(self.greedy or not self.tolerance, "tolerance applies only with greedy tokens.")

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        reason = super().cannot_run(method, causal)
        return reason if reason or has_sampler(method, Jacobi) else "needs a two_step model"
