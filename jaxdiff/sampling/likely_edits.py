"""`sampler=confidence` for `edit`: makes every likely edit at once, and stops when none is left."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion.edits import EditCounts, EditedText, Edits
from jaxdiff.diffusion.schedules import Time
from jaxdiff.errors import require
from jaxdiff.sampling.editing import EditSampler, EditState, new_tokens
from jaxdiff.sampling.insertion import GapHead, Inserter
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Index, Keys

_EARLIEST_TIME = 0.1


@dataclass(frozen=True)
class LikelyEdits(EditSampler):
    """Edits each token and gap whose expected number of edits is above `threshold`.

    No pass only confirms: one that expects to leave less than `threshold` of an edit is the last.
    """

    threshold: float = traced(0.5)

    def step(self, model: Inserter, state: EditState, index: Index, keys: Keys) -> EditState:
        counts = self.read(model, state, state.time)
        has_source = model.prompt.source.ids.shape[1] > 0
        thresholds = jnp.broadcast_to(self.threshold, counts.states.shape[:2])
        chosen, left = self.choose_edits(
            keys, model.head, state.text, counts, thresholds, ~state.done, has_source
        )
        text, overflows = self.apply(model, state, chosen)
        has_edited = (chosen.deletes | chosen.substitutes).any(axis=1) | chosen.inserts.any(axis=1)
        done = state.done | overflows | ~has_edited | (left <= jnp.ravel(self.threshold))
        unfinished = jnp.where(state.done, state.unfinished, overflows | ~done)
        return EditState(text, time_after(state.time, counts, left), done, unfinished)

    def choose_edits(
        self,
        keys: Keys,
        head: GapHead,
        text: EditedText,
        counts: EditCounts,
        thresholds: Float[Array, "batch 2*length+1"],  # of each gap and token in turn
        rows: Bool[Array, "batch"],
        has_source: bool,
    ) -> tuple[Edits, Float[Array, "batch"]]:
        """Returns the likely edits of these rows, and how many more are expected after them.

        Those are the edits that were not made, and one for each that was made and is wrong.
        In a source, an insertion's very token must be likely. In new text, no one token is.
        """
        delete, substitute, insert = counts.expected()
        changes = rows[:, None] & (jnp.minimum(delete + substitute, 1) > thresholds[:, 1::2])
        deletes = changes & (delete >= substitute)
        substitutes = changes & ~deletes
        inserts = rows[:, None] & (jnp.minimum(insert, 1) > thresholds[:, ::2])
        ids, chances = new_tokens(self, keys, head, text, counts, substitutes, inserts)

        is_right = jnp.where(deletes, delete, substitute * chances[:, 1::2])
        of_tokens = jnp.where(changes, jnp.maximum(1 - is_right, 0), delete + substitute)
        is_right = jnp.minimum(insert * chances[:, ::2], 1)
        if has_source:
            inserts &= is_right > thresholds[:, ::2]
        of_gaps = jnp.where(inserts, jnp.maximum(insert, 1) - is_right, insert)
        left = of_tokens.sum(axis=1) + of_gaps.sum(axis=1)
        return Edits(deletes, substitutes, inserts, ids), left

    def done(self, model: Inserter, state: EditState) -> Bool[Array, "batch"]:
        return state.done

    def check(self) -> None:
        super().check()
        require(0 < self.threshold <= 1, "threshold must be above 0, and at most 1.")


def time_after(t: Time, counts: EditCounts, left: Float[Array, "batch"]) -> Time:
    """Returns the time at which so many edits are `left`. It falls in step with their number."""
    return jnp.clip(t * left / jnp.maximum(counts.total(), 1e-6), _EARLIEST_TIME, 1)
