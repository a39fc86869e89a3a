"""Absorbing-mask diffusion with the continuous-time bound: at time t a token is masked with probability t."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff import canvas, noising, schedules
from jaxdiff.errors import require
from jaxdiff.methods import own_path
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.randomness import fold, uniform
from jaxdiff.token_choice import TokenChoice
from jaxdiff.types import Batch, Keys, Loss, Needs, Network, Output, Prompt, Sampler, Task, Tokens

Canvas = Int[Array, "batch canvas"]


@dataclass(frozen=True)
class MdmOptions(TokenChoice):
    steps: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")


@dataclass(frozen=True)
class Mdm:
    """The best prediction for a masked canvas does not depend on t, so the network is not told it."""

    title: ClassVar[str] = "Masked diffusion with the continuous-time bound"
    options: ClassVar[type] = MdmOptions
    needs: ClassVar[Needs] = Needs(extra_tokens=("mask",), full_canvas=True)

    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        assert task.vocabulary.mask is not None
        gold, t = canvas.terminate(batch.target, task.vocabulary).ids, schedules.training_time(fold(keys, "time"))
        kept = noising.survivors(fold(keys, "mask"), 1 - t, gold.shape[1])
        memory = net.encode(batch.source, fold(keys, "encoder"))
        inputs = _inputs(task, jnp.where(kept, gold, task.vocabulary.mask))
        hidden = net.decode(memory, inputs, dropout=fold(keys, "dropout"))[:, 1:]
        total = jnp.where(kept, 0.0, cross_entropy(hidden, net.head(), gold)).sum(axis=1) / (t + self.weight_offset)
        return Loss(total, batch.target.length + 1.0, {}, {})

    def path_losses(self, task: Task, net: Network, batch: Batch, keys: Keys) -> Float[Array, "2 batch"]:
        gold, memory = canvas.terminate(batch.target, task.vocabulary).ids, net.encode(batch.source)
        options = MdmOptions(greedy=True, steps=own_path.STEPS)
        own = own_path.random_draft(self.sampler(task, net, own_path.blank_prompt(task, batch.source), options), keys)
        assert task.vocabulary.mask is not None
        masked = own == task.vocabulary.mask

        def score(ids: Canvas) -> Array:
            losses = cross_entropy(net.decode(memory, _inputs(task, ids))[:, 1:], net.head(), gold)
            return jnp.where(masked, losses, 0.0).sum(axis=1) / jnp.maximum(masked.sum(axis=1), 1)

        return jax.lax.map(score, jnp.stack([own, jnp.where(masked, own, gold)]))

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: MdmOptions) -> Sampler:
        vocabulary, mask = task.vocabulary, task.vocabulary.mask
        assert mask is not None
        memory, head = net.encode(prompt.source), forbid(net.head(), [mask, vocabulary.bos])

        def init() -> Canvas:
            return jnp.full((len(prompt.source.ids), task.room + 1), mask, jnp.int32)

        def step(ids: Canvas, index: Int[Array, ""], keys: Keys) -> Canvas:
            # (t - s)/t on an even grid; it is 1 in the last step.
            revealed = (ids == mask) & (uniform(fold(keys, "reveal"), ids.shape[1]) < 1 / (options.steps - index))
            hidden = decode_rows(revealed.any(axis=1), net, memory, _inputs(task, ids))[:, 1:]
            chosen = options.choose_where(fold(keys, "token"), revealed, hidden, head)
            return jnp.where(revealed, chosen, ids)

        def finish(ids: Canvas) -> Output:
            return Output(canvas.read_text(ids, vocabulary), ~canvas.has_end(ids, vocabulary))

        return Sampler(options.steps, init, step, finish, lambda ids: (ids != mask).all(axis=1), canvas.whole)


def _inputs(task: Task, ids: Canvas) -> Tokens:
    return canvas.prepend(task.vocabulary.bos, canvas.whole(ids))
