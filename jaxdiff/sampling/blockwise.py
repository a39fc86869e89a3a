"""Unmasks one block after another, and stops at the block that holds the end token.

Each row stands at a block of its own. Revealing one random place a pass is the reverse process in
continuous time (Zheng et al., 2025), so with as many steps as a block has places it is exact.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion import blocks
from jaxdiff.errors import require
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser, Scores
from jaxdiff.sampling.confidence import is_above, ranking_noise
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Cache, Canvas, Count, Hidden, Index, Keys, Output, Places, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform

Counts = Int[Array, "batch"]


class BlockState(NamedTuple):
    """The canvas is a whole number of blocks, and filled up to each row's `block`."""

    canvas: Canvas
    block: Counts
    taken: Counts  # passes at that block
    done: Bool[Array, "batch"]
    cache: Cache


@dataclass(frozen=True)
class Blockwise(CanvasSampler):
    """Reveals the places of a block in a random order. `steps` counts the passes of one block."""

    def init(self, model: Denoiser) -> BlockState:
        rows, width = model.given.shape
        zeros = jnp.zeros(rows, jnp.int32)
        cache = model.net.start_cache(model.memory, width + 1)
        return BlockState(model.given, zeros, zeros, zeros > 0, cache)

    def step(self, model: Denoiser, state: BlockState, index: Index, keys: Keys) -> BlockState:
        """Reveals ⌈masks / passes left⌉ places of each row's block, and moves on if it is whole."""
        method, task, net, memory, *_ = model
        size = blocks.size_within(task, method.block_size)
        start = size * state.block
        places = start[:, None] + jnp.arange(size)
        block = jnp.take_along_axis(state.canvas, places, axis=1)
        wanted = to_fill(task, block, places) & ~state.done[:, None]
        count = ceil_divide(wanted.sum(axis=1), jnp.ravel(cap(size, self.steps)) - state.taken)
        hidden, cache = blocks.read_one(
            task, net, memory, size, method.shifted, state.canvas, state.block, state.cache
        )
        revealed, tokens = self.reveal(model.at(places), keys, wanted, hidden, count)
        block = jnp.where(revealed, tokens, block)

        is_whole = ~to_fill(task, block, places).any(axis=1)
        is_last = token_rows.has_end(block, task.vocabulary) | (start + size > task.room)
        return BlockState(
            canvas=write_rows(state.canvas, block, start, axis=1),
            block=state.block + (is_whole & ~is_last),
            taken=jnp.where(is_whole, 0, state.taken + 1),
            done=is_whole & is_last,
            cache=cache,
        )

    def reveal(
        self, model: Denoiser, keys: Keys, wanted: Places, hidden: Hidden, count: Counts
    ) -> tuple[Places, Canvas]:
        """Returns `count` of the wanted places of a block, and their tokens."""
        revealed = best_places(uniform(fold(keys, "order"), wanted.shape[1]), wanted, count)
        return revealed, model.choose(self, fold(keys, "token"), revealed, hidden)

    def finish(self, model: Denoiser, state: BlockState) -> Output:
        return self.read_output(model, state.canvas[:, : model.task.room + 1])

    def done(self, model: Denoiser, state: BlockState) -> Bool[Array, "batch"]:
        return state.done

    def preview(self, model: Denoiser, state: BlockState) -> Tokens:
        width = model.task.room + 1
        size = blocks.size_within(model.task, model.method.block_size)
        return Tokens(state.canvas[:, :width], jnp.minimum(size * (state.block + 1), width))

    def so_far(self, model: Denoiser, state: BlockState) -> tuple[Tokens, Counts]:
        canvas = state.canvas[:, : model.task.room + 1]
        return self.with_settled(model, canvas, canvas != model.mask)

    def max_steps(self, model: Denoiser) -> Count:
        size = blocks.size_within(model.task, model.method.block_size)
        return model.given.shape[1] // size * cap(size, self.steps)

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        return None if getattr(method, "block_size", 0) else "needs a method.block_size"


@dataclass(frozen=True)
class BlockwiseConfidence(Blockwise):
    """Reveals a block's surest places first, and any token that is likelier than `threshold`."""

    threshold: float = traced(1.0)

    def reveal(
        self, model: Denoiser, keys: Keys, wanted: Places, hidden: Hidden, count: Counts
    ) -> tuple[Places, Canvas]:
        tokens, confidence = model.choose_with_confidence(self, fold(keys, "token"), wanted, hidden)
        noise = ranking_noise(fold(keys, "order"), wanted.shape[1], self.candidates)
        is_sure = wanted & is_above(confidence, self.threshold)
        return best_places(confidence + noise, wanted, count) | is_sure, tokens

    def check(self) -> None:
        super().check()
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")


def to_fill(task: Task, block: Canvas, places: Int[Array, "batch size"]) -> Places:
    """Returns the masks that may yet be text: those on the canvas that no end token precedes."""
    vocabulary = task.vocabulary
    is_masked = block == vocabulary.mask_id
    return is_masked & token_rows.before_end(block, vocabulary) & (places <= task.room)


def best_places(scores: Scores, among: Places, count: Counts) -> Places:
    """Returns the `count` places of `among` that score highest."""
    ranks = jnp.where(among, -scores, jnp.inf).argsort(axis=1).argsort(axis=1)
    return among & (ranks < count[:, None])
