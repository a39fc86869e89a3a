"""Semi-autoregressive sampling: one block of masks after another, with the model's KV cache.

This file moves from block to block. A subclass says how the open block is denoised.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion import blocks, joint
from jaxdiff.errors import require_choice
from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.base import Conditioned, cap, check_one_limit, has_sampler
from jaxdiff.sampling.block_reader import BlockReader, Column, Mode
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser
from jaxdiff.sampling.token_choice import is_on, traced
from jaxdiff.types import (
    Cache,
    Canvas,
    Count,
    Hidden,
    Index,
    Keys,
    Memory,
    Network,
    Output,
    Places,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.token_rows import where_rows

Flags = Bool[Array, "batch"]
Caches = tuple[Cache, ...]  # one for each reader
# One pass over a canvas. It returns the states that predict the open block, and the new caches.
Pass = Callable[[Canvas, Caches], tuple[Hidden, Caches]]
_Read = Callable[[BlockReader, Canvas, Cache], tuple[Hidden, Cache]]  # one reader's part of it


class BlockModel(NamedTuple):
    """A model with its prompts, and the means to read it a block at a time."""

    denoiser: Denoiser
    readers: tuple[BlockReader, ...]  # Under guidance, the second has its prompt masked.


class BlockState(NamedTuple):
    """Each row stands at a block of its own."""

    canvas: Canvas
    log_probabilities: Any  # of the canvas's tokens, or None if the subclass keeps none
    block: Column  # its first place, which is negative if it begins within the prompt
    in_block: Any  # the subclass's own state, which starts afresh with each block
    is_first: Flags  # whether the next pass is the block's first
    passes: Int[Array, "batch"]
    done: Flags
    caches: Caches


@dataclass(frozen=True)
class BlockSampler(CanvasSampler):
    """Denoises the blocks from left to right, in up to `steps` steps each."""

    max_new_tokens: int = traced(0)
    block_size: int = 0  # 0 is the model's own, or else the whole text
    guidance: float = traced(0.0, off=0.0)
    cache: str = "none"  # under full attention, where a cache is an approximation
    attention: str = "auto"
    pad_prompt: bool = False  # If so, causal blocks are counted as if the prompt filled whole ones.

    same_keys: ClassVar[bool] = True  # Rows may wait, and so count their own passes.

    def open_block(self, model: BlockModel, block: Column) -> Any:
        """Returns `in_block` before the first step on the block that begins at this place."""
        raise NotImplementedError

    def denoise_block(
        self, model: BlockModel, state: BlockState, read: Pass, active: Flags, keys: Keys
    ) -> tuple[BlockState, Flags]:
        """Returns the state after a step of the `active` rows, and whose block that finished."""
        raise NotImplementedError

    def steps_a_block(self, model: BlockModel) -> Count:
        """Returns the most steps that a block can take."""
        return self.steps

    def init(self, model: BlockModel) -> BlockState:
        canvas = model.denoiser.given
        reader = model.readers[0]
        masks = open_masks(model, canvas)
        block = -reader.offset if reader.is_exact else _first_block_with(masks, reader.size)
        return BlockState(
            canvas=canvas,
            log_probabilities=None,
            block=block,
            in_block=self.open_block(model, block),
            is_first=jnp.ones(len(canvas), bool),
            passes=jnp.zeros(len(canvas), jnp.int32),
            done=has_ended(model, canvas, masks),
            caches=tuple(reader.first_cache() for reader in model.readers),
        )

    def step(self, model: BlockModel, state: BlockState, index: Index, keys: Keys) -> BlockState:
        """Takes a step on each row's block, from as few tokens as the cache allows."""
        waits = self.waits(model, state)
        active = ~state.done if waits is None else ~state.done & ~waits

        def read(reader: BlockReader, canvas: Canvas, cache: Cache) -> tuple[Hidden, Cache]:
            return reader.read(canvas, state.block, state.is_first[:, None], active[:, None], cache)

        return self._step(model, state, read, active, keys)

    def waits(self, model: BlockModel, state: BlockState) -> Flags | None:
        return state.is_first if model.readers[0].is_approximate else None

    def refresh(self, model: BlockModel, state: BlockState, index: Index, keys: Keys) -> BlockState:
        """Takes a block's first step, which reads everything and stores its keys and values."""

        def read(reader: BlockReader, canvas: Canvas, cache: Cache) -> tuple[Hidden, Cache]:
            return reader.read_all(canvas, state.block, ~state.done[:, None], cache)

        return self._step(model, state, read, ~state.done, keys)

    def _step(
        self, model: BlockModel, state: BlockState, read: _Read, active: Flags, keys: Keys
    ) -> BlockState:
        """Returns the state after a step, in which a row whose block is finished has moved on."""

        def guided(canvas: Canvas, caches: Caches) -> tuple[Hidden, Caches]:
            """Returns states whose logits are u + (1 + w)(l − u), where u has the prompt masked."""
            pairs = zip(model.readers, caches, strict=True)
            reads = [read(reader, canvas, cache) for reader, cache in pairs]
            (hidden, *unprompted), caches = zip(*reads, strict=True)
            if unprompted:  # Logits are linear in the states.
                hidden += jnp.expand_dims(self.guidance, -1) * (hidden - unprompted[0])
            return hidden, caches

        reader = model.readers[0]
        state, is_finished = self.denoise_block(model, state, guided, active, keys)
        is_finished &= active

        block_end = state.block + reader.size
        later_masks = open_masks(model, state.canvas) & (jnp.arange(reader.width) >= block_end)
        is_last = has_ended(model, state.canvas, later_masks)
        if reader.mode == "causal":  # It learned nothing past a block that ends its text.
            tokens = token_rows.take(state.canvas, state.block + jnp.arange(reader.size))
            is_last |= token_rows.has_end(tokens, model.denoiser.task.vocabulary)

        # An exact cache must take in every block, even one that was given.
        following = block_end if reader.is_exact else _first_block_with(later_masks, reader.size)
        moves_on = is_finished & ~is_last
        return state._replace(
            block=where_rows(moves_on, following, state.block),
            in_block=where_rows(moves_on, self.open_block(model, following), state.in_block),
            is_first=jnp.where(active, is_finished, state.is_first),
            passes=state.passes + active,
            done=state.done | (is_finished & is_last),
        )

    def finish(self, model: BlockModel, state: BlockState) -> Output:
        return self.read_output(model.denoiser, with_one_end(model, state.canvas))

    def done(self, model: BlockModel, state: BlockState) -> Bool[Array, "batch"]:
        return state.done

    def abandon(self, model: BlockModel, state: BlockState, rows: Bool[Array, "batch"]) -> Any:
        return state._replace(done=state.done | rows)

    def preview(self, model: BlockModel, state: BlockState) -> Tokens:
        """Returns as much of the canvas as the network sees."""
        reader = model.readers[0]
        seen = reader.length
        if reader.is_exact:
            seen = jnp.minimum(seen, state.block + reader.size)
        return Tokens(with_one_end(model, state.canvas), seen[:, 0])

    def so_far(self, model: BlockModel, state: BlockState) -> tuple[Tokens, Int[Array, "batch"]]:
        canvas = with_one_end(model, state.canvas)
        return self.with_settled(model.denoiser, canvas, canvas != model.denoiser.mask)

    def max_steps(self, model: BlockModel) -> Count:
        reader = model.readers[0]
        return (ceil_divide(reader.width, reader.size) + 1) * self.steps_a_block(model)

    def encode(self, method: Any, task: Task, net: Network, source: Tokens) -> tuple[Memory, ...]:
        """Returns a memory for each reader. A published model reads its prompt with the text."""
        sources = self._sources(task, source)
        return tuple(net.encode(token_rows.empty_like(x) if method.joint else x) for x in sources)

    def prepare(self, model: Conditioned) -> Any:
        method, task, net, prompt, memories, _ = model
        denoiser = super().prepare(model)
        mode = self.mode(method)
        size = self.size(method, task)
        start = prompt.source.length[:, None]
        offset = jnp.zeros_like(start)
        if method.joint:
            if mode == "block_causal" and not self.pad_prompt:
                offset = start % size
            denoiser, length = self._on_a_sequence(denoiser, model, size, offset)
            leads = self._sources(task, prompt.source)
        else:
            length = jnp.full_like(start, task.room + 1)
            if task.shared_positions:
                length = jnp.minimum(length, task.shared_positions - 1 - start)
            start_token = token_rows.whole(jnp.full_like(start, task.vocabulary.bos))
            leads = [start_token] * len(memories)
        width = denoiser.given.shape[1]
        readers = (
            BlockReader(
                net, memory, lead, length, offset, width, size, method.shifted, mode, method.joint
            )
            for memory, lead in zip(memories, leads, strict=True)
        )
        return BlockModel(denoiser, tuple(readers))

    def most_tokens(self, model: Conditioned, width: int) -> Count:
        """As in `transformers`, `max_length` counts the prompt of a published model."""
        task, prompt = model.task, model.prompt
        most = super().most_tokens(model, width)
        if task.stock:
            longest = cap(task.stock.positions, self.max_length)
            most = jnp.minimum(longest - prompt.source.length[:, None], width)
        given = prompt.given.length[:, None]
        return jnp.minimum(most, given + cap(width, self.max_new_tokens))

    def writes_on(self, method: Any) -> bool:
        return method.joint or bool(method.block_size)

    def mode(self, method: Any) -> Mode:
        """Returns how the network attends, and so what can be cached."""
        if method.block_size and not method.joint:
            return "causal"
        if self.attention == "block_causal" or (self.attention == "auto" and method.block_size):
            return "block_causal"
        return self.cache  # type: ignore[return-value]

    def size(self, method: Any, task: Task) -> int:
        """Returns the size of a block. It outgrows the canvas only where the prompt has blocks."""
        size = self.block_size or method.block_size
        return size if self.mode(method) == "block_causal" else blocks.size_within(task, size)

    def _sources(self, task: Task, source: Tokens) -> list[Tokens]:
        """Returns the source, and under guidance also masks in its place."""
        masks = source._replace(ids=jnp.full_like(source.ids, task.vocabulary.mask_id))
        return [source, masks] if is_on(self.guidance) else [source]

    def _on_a_sequence(
        self, denoiser: Denoiser, model: Conditioned, size: int, offset: Column
    ) -> tuple[Denoiser, Column]:
        """Returns a published model's canvas, and how much of it the network sees.

        That is the new tokens and no more, or a draft and its end token. Blocks that are counted
        from the prompt's first token are always whole, and the text is cut afterwards.
        """
        task, prompt = model.task, model.prompt
        assert task.stock
        is_draft = ~prompt.open_gaps.any(axis=1, keepdims=True)
        length = jnp.where(is_draft, prompt.given.length[:, None] + 1, denoiser.longest)
        given = jnp.where(jnp.arange(task.room + 1) < length, denoiser.given, denoiser.mask)
        if self.mode(model.method) == "block_causal" and not self.pad_prompt:
            length = size * ceil_divide(offset + length, size) - offset
            given = jnp.pad(given, ((0, 0), (0, size - 1)), constant_values=denoiser.mask)
        length = jnp.minimum(length, task.stock.positions - prompt.source.length[:, None])
        head = vocabulary_head.forbid(joint.head_of(task, model.net), ())
        return denoiser._replace(given=given, head=head), length

    def check(self) -> None:
        super().check()
        require_choice("cache", self.cache, ("none", "prefix", "dual"))
        require_choice("attention", self.attention, ("auto", "full", "block_causal"))
        self.require_not_negative("max_new_tokens", "block_size", "guidance")
        check_one_limit(self.max_length, self.max_new_tokens)

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        if not has_sampler(method, BlockSampler):
            return "needs an mdm model, or a published diffusion model"
        if not method.joint and (self.attention != "auto" or self.pad_prompt):
            return "takes attention and pad_prompt only for a published diffusion model"
        if self.attention == "block_causal" and not (self.block_size or method.block_size):
            return "needs a block_size for attention=block_causal"
        if causal and not (method.block_size or method.joint) and self.cache != "none":
            return "has no cache for a causal network. sampler=verified has an exact one"
        return None


def with_one_end(model: BlockModel, canvas: Canvas) -> Canvas:
    """Returns the canvas with `</s>` for every token that ends a text, such as an end of turn."""
    task = model.denoiser.task
    return jnp.where(jnp.isin(canvas, jnp.array(task.ends)), task.vocabulary.eos, canvas)


def open_masks(model: BlockModel, canvas: Canvas) -> Places:
    """Returns the masks that the network sees."""
    return (canvas == model.denoiser.mask) & (jnp.arange(canvas.shape[1]) < model.readers[0].length)


def has_ended(model: BlockModel, canvas: Canvas, masks: Places) -> Flags:
    """Returns whether none of these masks comes before the first end token."""
    is_text = token_rows.before_end(with_one_end(model, canvas), model.denoiser.task.vocabulary)
    return ~(masks & is_text).any(axis=1)


def _first_block_with(masks: Places, size: int) -> Column:
    """Returns the first place of the first block that has one of these masks."""
    first = masks.argmax(axis=1, keepdims=True)
    return first - first % size
