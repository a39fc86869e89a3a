"""Masked diffusion with the continuous-time bound (Sahoo et al., 2024; Shi et al., 2024).

At time t each token of the canvas `y </s> <pad>…` is masked with probability t. The best
prediction for a masked canvas does not depend on t, so the network is not told it.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling import confidence, drafts, exposure_bias, left_to_right, mbr
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import (
    Batch,
    Canvas,
    Head,
    Hidden,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Prompt,
    Sampler,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class MdmOptions(TokenChoice, confidence.UnmaskingOptions):
    """The config's `sample` section."""

    steps: int = 1024

    def __post_init__(self) -> None:
        TokenChoice.__post_init__(self)
        confidence.UnmaskingOptions.__post_init__(self)
        require(self.steps >= 1, "steps must be at least 1.")


def gold_canvas(method: "Mdm", task: Task, target: Tokens) -> Canvas:
    """The clean text as the network is to predict it."""
    ended = token_rows.terminate(target, task.vocabulary)
    return token_rows.fill_with_end(ended, task.vocabulary).ids if method.shifted else ended.ids


def denoise(
    method: "Mdm",
    task: Task,
    net: Network,
    memory: Memory,
    canvas: Canvas,
    rows: Bool[Array, "batch"] | None = None,
    dropout: Keys | None = None,
) -> Hidden:
    """The state that predicts each place, in `rows` or all. The network reads `<s>` first."""
    inputs = token_rows.prepend(task.vocabulary.bos, token_rows.whole(canvas))
    hidden = decode_rows(rows, net, memory, inputs, dropout=dropout)
    return hidden[:, :-1] if method.shifted else hidden[:, 1:]


def loss(
    method: "Mdm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """−1/(t + ε) · Σ_masked log p(x_i | x_t), at a uniform time t. ε is `weight_offset`."""
    gold = gold_canvas(method, task, batch.target)
    t = schedules.training_time(fold(keys, "time"))
    kept = noising.survivors(fold(keys, "mask"), 1 - t, gold.shape[1])
    noisy = jnp.where(kept, gold, task.vocabulary.mask_id)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    hidden = denoise(method, task, net, memory, noisy, dropout=fold(keys, "dropout"))
    losses = jnp.where(kept, 0.0, cross_entropy(hidden, net.head(), gold))
    return Loss(losses.sum(axis=1) / (t + method.weight_offset), batch.target.length + 1.0, {}, {})


def path_losses(
    method: "Mdm", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """The loss a masked token on one of its own drafts, and on the gold text under those masks."""
    gold = gold_canvas(method, task, batch.target)
    memory = net.encode(batch.source)
    options = MdmOptions(greedy=True, steps=exposure_bias.STEPS)
    prompt = token_rows.blank_prompt(task, batch.source)
    own = exposure_bias.random_draft(sampler(method, task, net, prompt, options), keys)
    masked = own == task.vocabulary.mask_id

    def score(canvas: Canvas) -> Float[Array, "batch"]:
        losses = cross_entropy(denoise(method, task, net, memory, canvas), net.head(), gold)
        return jnp.where(masked, losses, 0.0).sum(axis=1) / jnp.maximum(masked.sum(axis=1), 1)

    return jax.lax.map(score, jnp.stack([own, jnp.where(masked, own, gold)]))


def sampler(
    method: "Mdm", task: Task, net: Network, prompt: Prompt, options: MdmOptions
) -> Sampler:
    """Reveals tokens at random, or by confidence. Neither changes a token once it is revealed.

    Under `verified` the network writes from left to right.
    """
    vocabulary = task.vocabulary
    mask = vocabulary.mask_id
    if options.sampler == "verified":
        decoding = left_to_right.start(task, net, prompt.source, opening=[vocabulary.bos])
        guessing = drafts.Guessing(mask, drafts.UNTRAINED_MASKS, is_trained=False)
        return drafts.sampler(decoding, options, options, guessing)
    memory = mbr.repeat_rows(net.encode(prompt.source), options.candidates)
    head = forbid(net.head(), [mask, vocabulary.bos])
    masks = jnp.full((len(prompt.source.ids) * options.candidates, task.room + 1), mask, jnp.int32)
    read = functools.partial(denoise, method, task, net, memory)
    read_output = functools.partial(token_rows.read_output, vocabulary=vocabulary)
    if options.sampler == "confidence":
        predict = functools.partial(confidence.predict_with, read, head, options)
        unmasking = confidence.Unmasking(options, options.steps, vocabulary, predict, revises=False)
        return confidence.sampler(unmasking, masks, read_output)
    return Sampler(
        steps=options.steps,
        init=lambda: masks,
        step=functools.partial(reveal, read, head, options, mask),
        finish=read_output,
        done=lambda canvas: (canvas != mask).all(axis=1),
        draft=token_rows.whole,
        candidates=options.candidates,
    )


def reveal(
    read: Callable[[Canvas, Bool[Array, "batch"]], Hidden],
    head: Head,
    options: MdmOptions,
    mask: int,
    canvas: Canvas,
    index: Int[Array, ""],
    keys: Keys,
) -> Canvas:
    """A step from t to s reveals each mask with probability (t − s)/t, which ends at 1."""
    chance = 1 / (options.steps - index)
    revealed = (canvas == mask) & (uniform(fold(keys, "reveal"), canvas.shape[1]) < chance)
    hidden = read(canvas, revealed.any(axis=1))
    tokens = options.choose_where(fold(keys, "token"), revealed, hidden, head)
    return jnp.where(revealed, tokens, canvas)


@register_method("mdm")
@dataclass(frozen=True)
class Mdm:
    """The config's `method` section."""

    title: ClassVar[str] = "Masked diffusion with the continuous-time bound"
    options: ClassVar[type] = MdmOptions

    weight_offset: float = 0.0
    shifted: bool = False  # a token is predicted at the position before it, as in pretraining

    loss = loss
    path_losses = path_losses
    sampler = sampler

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")

    @property
    def needs(self) -> Needs:
        """Shifted, it may have a causal network."""
        causal = None if self.shifted else False
        return Needs(causal, extra_tokens=("mask",), full_canvas=True, verifies=self.shifted)
