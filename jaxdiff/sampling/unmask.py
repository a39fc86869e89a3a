"""`sampler=unmask`: fills one block of masks after another, and never changes a revealed token.

The samplers of LLaDA, Dream, A2D, SDAR, MDLM and BD3-LM are all settings of this one. Revealing one
random place a pass is the reverse process in continuous time (Zheng et al., 2025).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.sampling import reveal
from jaxdiff.sampling.base import at_rows, cap
from jaxdiff.sampling.block_reader import BlockReader, Column
from jaxdiff.sampling.block_sampler import (
    BlockModel,
    BlockSampler,
    BlockState,
    Flags,
    Pass,
    has_ended,
    open_masks,
    with_one_end,
)
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser, Scores
from jaxdiff.sampling.confidence import is_above, ranking_noise
from jaxdiff.sampling.reveal import Counts
from jaxdiff.sampling.token_choice import is_on, traced
from jaxdiff.types import Canvas, Count, Hidden, Keys, Places
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

_ORDERS = "confidence", "margin", "entropy", "left_to_right", "random"
_SCHEDULES = "even", "fixed", "rounded", "linear"


class Predictions(NamedTuple):
    """For the places of a block. The figures are from before any temperature or cut-off."""

    tokens: Canvas
    confidence: Scores  # each token's log-probability
    margin: Scores
    entropy: Scores


@dataclass(frozen=True)
class Unmask(BlockSampler, algorithm="unmask"):
    """Reveals a block's masks in an `order`, over `steps` steps a block.

    A pass reveals the most that any rule allows: the `schedule`, the `threshold` (Wu et al., 2025)
    or the `entropy_bound` (Ben-Hamu et al., 2025).
    """

    order: str = "confidence"
    schedule: str = "even"
    threshold: float = traced(1.0)
    entropy_bound: float = traced(0.0, off=0.0)

    def init(self, model: BlockModel) -> BlockState:
        state = super().init(model)
        return state._replace(log_probabilities=jnp.zeros(state.canvas.shape))

    def open_block(self, model: BlockModel, block: Column) -> Counts:
        """Returns the steps that are left of the block's schedule."""
        return jnp.zeros(len(block), jnp.int32) + jnp.ravel(self.steps)

    def denoise_block(
        self, model: BlockModel, state: BlockState, read: Pass, active: Flags, keys: Keys
    ) -> tuple[BlockState, Flags]:
        """Reads each row's block, and reveals some of its masks."""
        reader = model.readers[0]
        hidden, caches = read(state.canvas, state.caches)
        places = state.block + jnp.arange(reader.size)
        masked = masks_at(model, state.canvas, places) & active[:, None]
        keys = fold(keys, state.passes)
        share = self._share(reader, state, masked, keys)
        revealed, predictions = self._reveal(model, keys, hidden, places, masked, share.masks)

        where = jnp.arange(len(places))[:, None], jnp.where(revealed, places, reader.width)
        canvas = state.canvas.at[where].set(predictions.tokens, mode="drop")
        scores = state.log_probabilities.at[where].set(predictions.confidence, mode="drop")
        steps_left = jnp.where(active, share.steps_left, state.in_block)
        state = state._replace(
            canvas=canvas, log_probabilities=scores, in_block=steps_left, caches=caches
        )
        is_whole = ~masks_at(model, canvas, places).any(axis=1)
        return state, is_whole | has_ended(model, canvas, open_masks(model, canvas))

    def steps_a_block(self, model: BlockModel) -> Count:
        return cap(model.readers[0].size, self.steps)

    def _share(
        self, reader: BlockReader, state: BlockState, masked: Places, keys: Keys
    ) -> reveal.Share:
        steps, steps_left = jnp.ravel(self.steps), state.in_block
        if self.schedule == "fixed":
            size = jnp.minimum(reader.size, reader.length - state.block)
            return reveal.fixed(size[:, 0], steps, steps_left)
        if self.schedule == "rounded":
            return reveal.rounded(masked.sum(axis=1), steps_left)
        if self.schedule == "linear" and self.order == "random":
            return reveal.binomial(fold(keys, "count"), masked, steps_left)
        if self.schedule == "linear":
            return reveal.linear(masked.sum(axis=1), steps, steps_left)
        return reveal.even(masked.sum(axis=1), steps_left)

    def _reveal(
        self,
        model: BlockModel,
        keys: Keys,
        hidden: Hidden,
        places: Int[Array, "batch size"],
        masked: Places,
        count: Counts,
    ) -> tuple[Places, Predictions]:
        """Returns the places to reveal, which are `count` or more, with their tokens."""
        size = places.shape[1]
        has_bound = is_on(self.entropy_bound)
        blind = {"left_to_right": -places, "random": uniform(fold(keys, "order"), size)}
        wanted = masked
        if self.order in blind and not has_bound:  # Only a threshold then looks at the other masks.
            wanted &= reveal.best_places(blind[self.order], masked, count) | (self.threshold < 1)
        predictions = self._predict(model.denoiser, fold(keys, "token"), hidden, places, wanted)

        noise = ranking_noise(fold(keys, "order"), size, self.candidates)
        informed = {
            "confidence": predictions.confidence + noise,
            "margin": predictions.margin + noise,
            "entropy": noise - predictions.entropy,
        }
        scores = (blind | informed)[self.order]
        if has_bound:
            most = reveal.within_entropy_bound(
                scores, masked, predictions.entropy, self.entropy_bound
            )
            count = jnp.maximum(count, most)
        is_sure = masked & is_above(predictions.confidence, self.threshold)
        return reveal.best_places(scores, masked, count) | is_sure, predictions

    def _predict(
        self, model: Denoiser, keys: Keys, hidden: Hidden, places: Array, wanted: Places
    ) -> Predictions:
        """Projects the `wanted` states alone. Elsewhere the result means nothing."""
        vocabulary = model.task.vocabulary
        ids = jnp.arange(model.head.bias.size)
        is_control = jnp.isin(ids, jnp.array(vocabulary.control + model.task.ends))

        def predict(rows: Int[Array, "few"], columns: Int[Array, "few"]) -> Predictions:
            logits = vocabulary_head.logits(hidden[rows, columns], model.head)
            forbidden = ids == model.mask
            if model.needs_text is not None:
                needs_text = token_rows.take(model.needs_text, places)[rows, columns]
                forbidden |= needs_text[:, None] & is_control
            choice = at_rows(self, rows)
            tokens = choice.pick(fold(keys[rows], columns), jnp.where(forbidden, -jnp.inf, logits))
            scores = jax.nn.log_softmax(logits)
            confidence = token_rows.take(scores, tokens[:, None])[:, 0]
            unused = jnp.zeros_like(confidence)
            needs_entropy = self.order == "entropy" or is_on(self.entropy_bound)
            return Predictions(
                tokens=tokens,
                confidence=confidence,
                margin=reveal.margin(scores) if self.order == "margin" else unused,
                entropy=reveal.entropy(scores) if needs_entropy else unused,
            )

        return skipping.map_where(wanted, predict)

    def log_probabilities(self, model: BlockModel, state: BlockState) -> Scores:
        is_text = self.output_places(model.denoiser, with_one_end(model, state.canvas))
        return token_rows.compact(state.log_probabilities, is_text, 0).ids

    def check(self) -> None:
        super().check()
        require_choice("order", self.order, _ORDERS)
        require_choice("schedule", self.schedule, _SCHEDULES)
        require(self.entropy_bound >= 0, "entropy_bound must not be negative.")
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")


@dataclass(frozen=True)
class ConfidentBlocks(Unmask, algorithm="unmask"):
    """`sampler=confidence` for `mdm` with a `method.block_size`."""

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return CanvasSampler.defaults() | {"threshold": cls.threshold}


@dataclass(frozen=True)
class RandomBlocks(Unmask, algorithm="unmask"):
    """`sampler=paper` for `mdm` with a `method.block_size`. It is exact with a step a place."""

    order: str = "random"

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return CanvasSampler.defaults()


def masks_at(model: BlockModel, canvas: Canvas, places: Int[Array, "batch size"]) -> Places:
    """Returns which of `places` are still to be filled.

    A published model also fills those after an end token, as under its authors' sampler.
    """
    masks = open_masks(model, canvas)
    if not model.denoiser.method.joint:
        masks &= token_rows.before_end(canvas, model.denoiser.task.vocabulary)
    return token_rows.take(masks, places) & (places >= 0) & (places < canvas.shape[1])
