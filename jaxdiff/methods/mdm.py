"""Masked diffusion with the continuous-time bound (Sahoo et al., 2024; Shi et al., 2024).

At time t each token of the canvas `y </s> <pad>…` is masked with probability t. The best
prediction for a masked canvas does not depend on t, so the network is not told it. With a
`block_size`, each block has a time of its own: see `diffusion.blocks`. Published models are
`joint`: see `diffusion.joint`.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import blocks, schedules
from jaxdiff.diffusion.joint import JointDiffusion
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.sampling import exposure_bias
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser
from jaxdiff.sampling.confidence import Confidence
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.proposals import Guessing
from jaxdiff.sampling.unmask import ConfidentBlocks, RandomBlocks, Unmask
from jaxdiff.sampling.verified import VerifiedDenoiser
from jaxdiff.types import (
    Batch,
    Canvas,
    CanvasLayout,
    Estimate,
    Hidden,
    Index,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Places,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide, round_up
from jaxdiff.utils.randomness import fold, uniform


def gold_canvas(method: "Mdm", task: Task, batch: Batch) -> Canvas:
    """Returns the clean text as the network is to predict it, in whole blocks if there are any.

    After a target that was cut there are only masks.
    """
    target = batch.target
    if method.block_size:
        width = target.ids.shape[1] + 1
        spare = round_up(width, blocks.size_within(task, method.block_size)) - width
        target = target._replace(ids=jnp.pad(target.ids, ((0, 0), (0, spare))))
    ended = token_rows.terminate(target, task.vocabulary)
    gold = token_rows.fill_with_end(ended, task.vocabulary).ids if method.shifted else ended.ids
    return jnp.where(batch.known(gold.shape[1]), gold, task.vocabulary.mask_id)


def denoise(
    method: "Mdm",
    task: Task,
    net: Network,
    memory: Memory,
    canvas: Canvas,
    rows: Bool[Array, "batch"] | None = None,
    dropout: Keys | None = None,
) -> Hidden:
    """Returns the state that predicts each place, in `rows` or all. `<s>` is read first."""
    inputs = token_rows.prepend(task.vocabulary.bos, token_rows.whole(canvas))
    hidden = decode_rows(rows, net, memory, inputs, dropout=dropout)
    return hidden[:, :-1] if method.shifted else hidden[:, 1:]


def scored_places(method: "Mdm", task: Task, batch: Batch, width: int) -> Places:
    """Returns the places up to the end of the block that holds `</s>`, or of a cut target."""
    size = blocks.size_within(task, method.block_size)
    end = jnp.minimum(size * ceil_divide(batch.target.length + 1, size), task.room + 1)
    return (jnp.arange(width) < end[:, None]) & batch.known(width)


def token_losses(
    method: "Mdm",
    task: Task,
    net: Network,
    memory: Memory,
    gold: Canvas,
    masked: Places,
    dropout: Keys | None = None,
    read: Canvas | None = None,
) -> Float[Array, "batch canvas"]:
    """Returns −log p(x_i | x_t) where `masked`, or else 0. `read` replaces the gold tokens."""
    clean = gold if read is None else read
    noisy = jnp.where(masked, task.vocabulary.mask_id, clean)
    if method.block_size:
        size = blocks.size_within(task, method.block_size)
        hidden = blocks.read_all(task, net, memory, clean, noisy, size, method.shifted, dropout)
    else:
        hidden = denoise(method, task, net, memory, noisy, dropout=dropout)
    return cross_entropy(hidden, net.head(), gold, masked)


def loss(
    method: "Mdm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """Returns −Σ_masked log p(x_i | x_t) / (t + `weight_offset`), at a uniform t a block."""
    tokens = (batch.target.length + batch.has_end).astype(float)
    if method.joint:
        diffusion = JointDiffusion(task, net, method.block_size, method.shifted)
        total = diffusion.loss(batch, keys, method.weight_offset)
        return Loss(total, tokens, {}, {})
    gold = gold_canvas(method, task, batch)
    width = gold.shape[1]
    size = blocks.size_within(task, method.block_size) if method.block_size else width
    t = jnp.repeat(schedules.training_time(fold(keys, "time"), width // size), size, axis=1)
    masked = uniform(fold(keys, "mask"), width) >= 1 - t
    masked &= scored_places(method, task, batch, width)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    losses = token_losses(method, task, net, memory, gold, masked, fold(keys, "dropout"))
    total = (losses / (t + method.weight_offset)).sum(axis=1)
    return Loss(total, tokens, {}, {})


def likelihood(method: "Mdm", task: Task, net: Network, batch: Batch) -> Estimate:
    """Returns the bound with t integrated out, which limits its variance (Ou et al., 2025).

    A block of L places has k masks, k uniform on 1 … L, and adds −L/k · Σ_masked log p(x_i | x_t).
    """
    if method.joint:
        diffusion = JointDiffusion(task, net, method.block_size, method.shifted)
        return diffusion.likelihood(batch)
    gold = gold_canvas(method, task, batch)
    memory = net.encode(batch.source)
    size = blocks.size_within(task, method.block_size)
    by_block = len(gold), -1, size
    scored = scored_places(method, task, batch, gold.shape[1]).reshape(by_block)
    places = scored.sum(axis=2)

    def estimate(keys: Keys, level: Float[Array, "batch"]) -> Float[Array, "batch"]:
        count = jnp.clip(jnp.ceil(level[:, None] * places), 1, size)
        draws = uniform(fold(keys, "mask"), gold.shape[1]).reshape(by_block)
        ranks = jnp.where(scored, draws, jnp.inf).argsort(axis=2).argsort(axis=2)
        masked = scored & (ranks < count[..., None])
        losses = token_losses(method, task, net, memory, gold, masked.reshape(gold.shape))
        return (places / count * losses.reshape(by_block).sum(axis=2)).sum(axis=1)

    return estimate


def path_losses(
    method: "Mdm", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """Returns the loss a mask on one of its own drafts, and on the gold text masked alike."""
    gold = gold_canvas(method, task, batch)
    memory = net.encode(batch.source)
    options = method.options(greedy=True, steps=exposure_bias.STEPS)
    prompt = token_rows.blank_prompt(task, batch.source)
    own = exposure_bias.random_preview(method.sampler(task, net, prompt, options), keys)
    mask = task.vocabulary.mask_id
    spare = max(gold.shape[1] - own.shape[1], 0)
    own = jnp.pad(own, ((0, 0), (0, spare)), constant_values=mask)[:, : gold.shape[1]]
    # Only the first block with a mask is being written.
    block = jnp.arange(gold.shape[1]) // blocks.size_within(task, method.block_size)
    masked = (own == mask) & (block == block[(own == mask).argmax(axis=1)][:, None])
    masked &= scored_places(method, task, batch, gold.shape[1])

    def score(read: Canvas) -> Float[Array, "batch"]:
        losses = token_losses(method, task, net, memory, gold, masked, read=read)
        return losses.sum(axis=1) / jnp.maximum(masked.sum(axis=1), 1)

    return jax.lax.map(score, jnp.stack([own, gold]))


@dataclass(frozen=True)
class RandomOrder(CanvasSampler, algorithm="random_order"):
    """`sampler=paper`: a step from t to s reveals each mask with probability (t − s)/t."""

    def step(self, model: Denoiser, state: Canvas, index: Index, keys: Keys) -> Canvas:
        chance = 1 / (self.steps - index)
        revealed = (state == model.mask) & (uniform(fold(keys, "reveal"), state.shape[1]) < chance)
        hidden = model.read(state, revealed.any(axis=1))
        return jnp.where(revealed, model.choose(self, fold(keys, "token"), revealed, hidden), state)

    def done(self, model: Denoiser, state: Canvas) -> Bool[Array, "batch"]:
        return (state != model.mask).all(axis=1)

    def so_far(self, model: Denoiser, state: Canvas) -> tuple[Tokens, Int[Array, "batch"]]:
        return self.with_settled(model, state, state != model.mask)


@register_method("mdm")
@dataclass(frozen=True)
class Mdm(WithSamplers):
    """The config's `method` section."""

    title: ClassVar[str] = "Masked diffusion with the continuous-time bound"
    revises: ClassVar[bool] = False
    sample_defaults: ClassVar = {"sampler": "paper", "steps": 1024}
    is_exact: ClassVar[bool] = False

    weight_offset: float = 0.0
    shifted: bool = False  # a token is predicted at the position before it, as in pretraining
    block_size: int = 0  # 0 is the whole canvas, with no cache
    joint: bool = False  # the source and the text are one sequence, as in a published model

    loss = loss
    likelihood = likelihood
    path_losses = path_losses
    denoise = denoise

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")
        require(self.block_size >= 0, "method.block_size must not be negative.")
        require(
            not (self.joint and self.shifted and self.block_size),
            "A published model whose outputs are shifted cannot be trained in blocks.",
        )

    @property
    def needs(self) -> Needs:
        """Shifted and without blocks, it may have a causal network."""
        if self.block_size:
            return Needs(causal=False, extra_tokens=("mask",), caches=True, reads_blocks=True)
        causal = None if self.predicts_next_token else False
        return Needs(causal, extra_tokens=("mask",), full_canvas=True, reads_blocks=self.joint)

    @property
    def samplers(self) -> dict[str, type]:
        """Its samplers by name. Only those for blocks can read a model that has them."""
        if self.joint:
            return {"unmask": Unmask}
        if self.block_size:
            return {"confidence": ConfidentBlocks, "paper": RandomBlocks, "unmask": Unmask}
        on_a_canvas = {"confidence": Confidence, "paper": RandomOrder}
        return on_a_canvas | {"verified": VerifiedDenoiser, "unmask": Unmask}

    @property
    def predicts_next_token(self) -> bool:
        """Whether a causal network that it trained can also write from left to right."""
        return self.shifted and not (self.block_size or self.joint)

    def canvas_layout(self, task: Task) -> CanvasLayout:
        """Returns the layout `y </s> …`, in whole blocks."""
        if self.joint:
            return CanvasLayout(task.room + 1, starts_with_bos=False, filler=task.vocabulary.eos)
        width = round_up(task.room + 1, blocks.size_within(task, self.block_size))
        filler = task.vocabulary.eos if self.shifted else task.vocabulary.pad
        return CanvasLayout(width, starts_with_bos=False, filler=filler)

    def opening(self, task: Task) -> tuple[int, ...]:
        """Returns the tokens from which it writes from left to right."""
        return (task.vocabulary.bos,)

    def guessing(self, task: Task) -> Guessing:
        """Returns how its masks guess ahead under `verified`."""
        return Guessing(task.vocabulary.mask_id)
