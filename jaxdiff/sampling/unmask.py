"""`sampler=unmask`: fills one block of masks after another, and never changes a revealed token.

The samplers of LLaDA, Dream, A2D, SDAR, MDLM and BD3-LM are all settings of this one. Revealing one
random place a pass is the reverse process in continuous time (Zheng et al., 2025).
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.diffusion import blocks, joint
from jaxdiff.errors import require, require_choice
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.sampling import reveal
from jaxdiff.sampling.base import Conditioned, at_rows, cap
from jaxdiff.sampling.block_reader import BlockReader, Column, Mode
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser, Scores
from jaxdiff.sampling.confidence import is_above, ranking_noise
from jaxdiff.sampling.reveal import Counts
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
from jaxdiff.utils.randomness import fold, uniform

_CHOICES = {
    "order": ("confidence", "margin", "entropy", "left_to_right", "random"),
    "schedule": ("even", "fixed", "rounded", "linear"),
    "cache": ("none", "prefix", "dual"),
    "attention": ("auto", "full", "block_causal"),
}


class Unmasking(NamedTuple):
    """What stays the same from pass to pass."""

    denoiser: Denoiser
    readers: tuple[BlockReader, ...]  # Under guidance, the second has its prompt masked.


class UnmaskState(NamedTuple):
    """Each row stands at a block of its own."""

    canvas: Canvas
    log_probabilities: Scores  # of the revealed tokens
    block: Column  # its first place, which is negative if it begins within the prompt
    steps_left: Counts  # of the block's schedule
    is_first: Bool[Array, "batch"]  # whether the next pass is the block's first
    passes: Counts
    done: Bool[Array, "batch"]
    caches: tuple[Cache, ...]  # one for each reader


class Predictions(NamedTuple):
    """For the places of a block. The figures are from before any temperature or cut-off."""

    tokens: Canvas
    confidence: Scores  # each token's log-probability
    margin: Scores
    entropy: Scores


@dataclass(frozen=True)
class Unmask(CanvasSampler):
    """Reveals a block's masks in an `order`, over `steps` steps a block.

    A pass reveals the most that any rule allows: the `schedule`, the `threshold` (Wu et al., 2025)
    or the `entropy_bound` (Ben-Hamu et al., 2025).
    """

    max_new_tokens: int = traced(0)
    block_size: int = 0  # 0 is the model's own, or else the whole text
    order: str = "confidence"
    schedule: str = "even"
    threshold: float = traced(1.0)
    entropy_bound: float = traced(0.0, off=0.0)
    guidance: float = traced(0.0, off=0.0)
    cache: str = "none"  # under full attention, where a cache is an approximation
    attention: str = "auto"
    pad_prompt: bool = False  # If so, causal blocks are counted as if the prompt filled whole ones.

    same_keys: ClassVar[bool] = True  # Rows may wait, and so count their own passes.

    def init(self, model: Unmasking) -> UnmaskState:
        canvas = model.denoiser.given
        zeros = jnp.zeros(len(canvas), jnp.int32)
        reader = model.readers[0]
        return UnmaskState(
            canvas=canvas,
            log_probabilities=jnp.zeros(canvas.shape),
            block=-reader.offset if reader.is_exact else first_open_block(model, canvas),
            steps_left=zeros + jnp.ravel(self.steps),
            is_first=zeros == 0,
            passes=zeros,
            done=has_ended(model, canvas),
            caches=tuple(reader.first_cache() for reader in model.readers),
        )

    def step(self, model: Unmasking, state: UnmaskState, index: Index, keys: Keys) -> UnmaskState:
        """Reads each row's block, and reveals some of its masks."""
        waits = self.waits(model, state)
        active = ~state.done if waits is None else ~state.done & ~waits
        reads = [
            reader.read(state.canvas, state.block, state.is_first[:, None], active[:, None], cache)
            for reader, cache in zip(model.readers, state.caches, strict=True)
        ]
        return self._after(reads, model, state, active, keys)

    def waits(self, model: Unmasking, state: UnmaskState) -> Bool[Array, "batch"] | None:
        return state.is_first if model.readers[0].is_approximate else None

    def refresh(
        self, model: Unmasking, state: UnmaskState, index: Index, keys: Keys
    ) -> UnmaskState:
        """Takes a block's first step, which reads everything and stores its keys and values."""
        reads = [
            reader.read_all(state.canvas, state.block, ~state.done[:, None], cache)
            for reader, cache in zip(model.readers, state.caches, strict=True)
        ]
        return self._after(reads, model, state, ~state.done, keys)

    def _after(
        self,
        reads: list[tuple[Hidden, Cache]],
        model: Unmasking,
        state: UnmaskState,
        active: Bool[Array, "batch"],
        keys: Keys,
    ) -> UnmaskState:
        """Returns the state after a pass, in which a row whose block is whole has moved on."""
        reader = model.readers[0]
        (hidden, *unprompted), caches = zip(*reads, strict=True)
        if unprompted:  # Logits are linear in the states, so this gives u + (1 + w)(l − u).
            hidden += jnp.expand_dims(self.guidance, -1) * (hidden - unprompted[0])

        places = state.block + jnp.arange(reader.size)
        masked = masks_at(model, state.canvas, places) & active[:, None]
        keys = fold(keys, state.passes)
        share = self._share(reader, state, masked, keys)
        revealed, predictions = self._reveal(model, keys, hidden, places, masked, share.masks)

        where = jnp.arange(len(places))[:, None], jnp.where(revealed, places, reader.width)
        canvas = state.canvas.at[where].set(predictions.tokens, mode="drop")
        scores = state.log_probabilities.at[where].set(predictions.confidence, mode="drop")

        is_whole = active & ~masks_at(model, canvas, places).any(axis=1)
        done = has_ended(model, canvas)
        if reader.mode == "causal":  # It learned nothing past a block that ends its text.
            block = token_rows.take(canvas, places)
            done |= is_whole & token_rows.has_end(block, model.denoiser.task.vocabulary)
        # An exact cache must take in every block, even one that was given.
        following = (
            state.block + reader.size if reader.is_exact else first_open_block(model, canvas)
        )
        steps_left = jnp.where(active, share.steps_left, state.steps_left)
        return UnmaskState(
            canvas=canvas,
            log_probabilities=scores,
            block=jnp.where((is_whole & ~done)[:, None], following, state.block),
            steps_left=jnp.where(is_whole, jnp.ravel(self.steps), steps_left),
            is_first=jnp.where(active, is_whole, state.is_first),
            passes=state.passes + active,
            done=state.done | done,
            caches=caches,
        )

    def _share(
        self, reader: BlockReader, state: UnmaskState, masked: Places, keys: Keys
    ) -> reveal.Share:
        steps = jnp.ravel(self.steps)
        if self.schedule == "fixed":
            size = jnp.minimum(reader.size, reader.length - state.block)
            return reveal.fixed(size[:, 0], steps, state.steps_left)
        if self.schedule == "rounded":
            return reveal.rounded(masked.sum(axis=1), state.steps_left)
        if self.schedule == "linear" and self.order == "random":
            return reveal.binomial(fold(keys, "count"), masked, state.steps_left)
        if self.schedule == "linear":
            return reveal.linear(masked.sum(axis=1), steps, state.steps_left)
        return reveal.even(masked.sum(axis=1), state.steps_left)

    def _reveal(
        self,
        model: Unmasking,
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

    def finish(self, model: Unmasking, state: UnmaskState) -> Output:
        return self.read_output(model.denoiser, with_one_end(model, state.canvas))

    def done(self, model: Unmasking, state: UnmaskState) -> Bool[Array, "batch"]:
        return state.done

    def abandon(self, model: Unmasking, state: UnmaskState, rows: Bool[Array, "batch"]) -> Any:
        return state._replace(done=state.done | rows)

    def preview(self, model: Unmasking, state: UnmaskState) -> Tokens:
        """Returns as much of the canvas as the network sees."""
        reader = model.readers[0]
        seen = reader.length
        if reader.is_exact:
            seen = jnp.minimum(seen, state.block + reader.size)
        return Tokens(with_one_end(model, state.canvas), seen[:, 0])

    def so_far(self, model: Unmasking, state: UnmaskState) -> tuple[Tokens, Counts]:
        canvas = with_one_end(model, state.canvas)
        return self.with_settled(model.denoiser, canvas, canvas != model.denoiser.mask)

    def log_probabilities(self, model: Unmasking, state: UnmaskState) -> Scores:
        is_text = self.output_places(model.denoiser, with_one_end(model, state.canvas))
        return token_rows.compact(state.log_probabilities, is_text, 0).ids

    def max_steps(self, model: Unmasking) -> Count:
        reader = model.readers[0]
        return (ceil_divide(reader.width, reader.size) + 1) * cap(reader.size, self.steps)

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
        return Unmasking(denoiser, tuple(readers))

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
        for name, choices in _CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for name in ("max_new_tokens", "block_size", "entropy_bound", "guidance"):
            require(getattr(self, name) >= 0, f"{name} must not be negative.")
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1.")
        require(
            not (self.max_length and self.max_new_tokens),
            "Give max_length or max_new_tokens, and not both.",
        )

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        if not hasattr(method, "joint"):
            return "needs an mdm model, or a published diffusion model"
        if not method.joint and (self.attention != "auto" or self.pad_prompt):
            return "takes attention and pad_prompt only for a published diffusion model"
        if self.attention == "block_causal" and not (self.block_size or method.block_size):
            return "needs a block_size for attention=block_causal"
        if causal and not (method.block_size or method.joint) and self.cache != "none":
            return "has no cache for a causal network. sampler=verified has an exact one"
        return None


@dataclass(frozen=True)
class ConfidentBlocks(Unmask):
    """`sampler=confidence` for `mdm` with a `method.block_size`."""

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return CanvasSampler.defaults() | {"threshold": cls.threshold}


@dataclass(frozen=True)
class RandomBlocks(Unmask):
    """`sampler=paper` for `mdm` with a `method.block_size`. It is exact with a step a place."""

    order: str = "random"

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return CanvasSampler.defaults()


def with_one_end(model: Unmasking, canvas: Canvas) -> Canvas:
    """Returns the canvas with `</s>` for every token that ends a text, such as an end of turn."""
    task = model.denoiser.task
    return jnp.where(jnp.isin(canvas, jnp.array(task.ends)), task.vocabulary.eos, canvas)


def open_masks(model: Unmasking, canvas: Canvas) -> Places:
    """Returns the masks that the network sees."""
    return (canvas == model.denoiser.mask) & (jnp.arange(canvas.shape[1]) < model.readers[0].length)


def has_ended(model: Unmasking, canvas: Canvas) -> Bool[Array, "batch"]:
    """Returns whether no mask is left before the first end token."""
    is_text = token_rows.before_end(with_one_end(model, canvas), model.denoiser.task.vocabulary)
    return ~(open_masks(model, canvas) & is_text).any(axis=1)


def masks_at(model: Unmasking, canvas: Canvas, places: Int[Array, "batch size"]) -> Places:
    """Returns which of `places` are still to be filled.

    A published model also fills those after an end token, as under its authors' sampler.
    """
    masks = open_masks(model, canvas)
    if not model.denoiser.method.joint:
        masks &= token_rows.before_end(canvas, model.denoiser.task.vocabulary)
    return token_rows.take(masks, places) & (places >= 0) & (places < canvas.shape[1])


def first_open_block(model: Unmasking, canvas: Canvas) -> Column:
    """Returns the first place of the first block that has a mask."""
    first = open_masks(model, canvas).argmax(axis=1, keepdims=True)
    return first - first % model.readers[0].size
