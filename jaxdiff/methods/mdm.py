"""Absorbing-mask diffusion with the continuous-time bound: at time t a token is masked with probability t."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.errors import require
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling import confidence, exposure_bias
from jaxdiff.sampling.confidence import Canvas, Places, UnmaskingOptions
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Batch, Hidden, Keys, Loss, Memory, Needs, Network, Output, Prompt, Sampler, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class MdmOptions(TokenChoice, UnmaskingOptions):
    steps: int = 1024

    def __post_init__(self) -> None:
        TokenChoice.__post_init__(self)
        UnmaskingOptions.__post_init__(self)
        require(self.steps >= 1, "steps must be at least 1.")


@dataclass(frozen=True)
class Mdm:
    """The best prediction for a masked canvas does not depend on t, so the network is not told it."""

    title: ClassVar[str] = "Masked diffusion with the continuous-time bound"
    options: ClassVar[type] = MdmOptions
    needs: ClassVar[Needs] = Needs(extra_tokens=("mask",), full_canvas=True)

    weight_offset: float = 0.0
    shifted: bool = False  # a token is predicted at the position before it, as in pretraining

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        assert task.vocabulary.mask is not None
        gold, t = self._gold(task, batch.target), schedules.training_time(fold(keys, "time"))
        kept = noising.survivors(fold(keys, "mask"), 1 - t, gold.shape[1])
        memory = net.encode(batch.source, fold(keys, "encoder"))
        hidden = self._read(task, net, memory, jnp.where(kept, gold, task.vocabulary.mask), fold(keys, "dropout"))
        total = jnp.where(kept, 0.0, cross_entropy(hidden, net.head(), gold)).sum(axis=1) / (t + self.weight_offset)
        return Loss(total, batch.target.length + 1.0, {}, {})

    def path_losses(self, task: Task, net: Network, batch: Batch, keys: Keys) -> Float[Array, "2 batch"]:
        gold, memory = self._gold(task, batch.target), net.encode(batch.source)
        options = MdmOptions(greedy=True, steps=exposure_bias.STEPS)
        own = exposure_bias.random_draft(
            self.sampler(task, net, exposure_bias.blank_prompt(task, batch.source), options), keys
        )
        assert task.vocabulary.mask is not None
        masked = own == task.vocabulary.mask

        def score(ids: Canvas) -> Array:
            losses = cross_entropy(self._read(task, net, memory, ids), net.head(), gold)
            return jnp.where(masked, losses, 0.0).sum(axis=1) / jnp.maximum(masked.sum(axis=1), 1)

        return jax.lax.map(score, jnp.stack([own, jnp.where(masked, own, gold)]))

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: MdmOptions) -> Sampler:
        vocabulary, mask = task.vocabulary, task.vocabulary.mask
        assert mask is not None
        memory, head = options.encode(net, prompt), forbid(net.head(), [mask, vocabulary.bos])
        blank = jnp.full((len(prompt.source.ids) * options.candidates, task.room + 1), mask, jnp.int32)

        def predict(shown: Canvas, wanted: Places, keys: Keys) -> tuple[Canvas, Array]:
            hidden = self._read(task, net, memory, shown, rows=wanted.any(axis=1))
            return options.choose_with_confidence(keys, wanted, hidden, head)

        def step(ids: Canvas, index: Int[Array, ""], keys: Keys) -> Canvas:
            # (t - s)/t on an even grid; it is 1 in the last step.
            revealed = (ids == mask) & (uniform(fold(keys, "reveal"), ids.shape[1]) < 1 / (options.steps - index))
            hidden = self._read(task, net, memory, ids, rows=revealed.any(axis=1))
            chosen = options.choose_where(fold(keys, "token"), revealed, hidden, head)
            return jnp.where(revealed, chosen, ids)

        def finish(ids: Canvas) -> Output:
            return Output(token_rows.read_text(ids, vocabulary), ~token_rows.has_end(ids, vocabulary))

        def done(ids: Canvas) -> Bool[Array, "batch"]:
            return (ids != mask).all(axis=1)

        if options.sampler == "confidence":
            return confidence.by_confidence(options, options.steps, blank, vocabulary, predict, finish, revises=False)
        return Sampler(options.steps, lambda: blank, step, finish, done, token_rows.whole, options.candidates)

    def _gold(self, task: Task, target: Tokens) -> Canvas:
        ended = token_rows.terminate(target, task.vocabulary)
        return (token_rows.fill_with_end(ended, task.vocabulary) if self.shifted else ended).ids

    def _read(
        self,
        task: Task,
        net: Network,
        memory: Memory,
        ids: Canvas,
        dropout: Keys | None = None,
        rows: Bool[Array, "batch"] | None = None,
    ) -> Hidden:
        hidden = decode_rows(
            rows, net, memory, token_rows.prepend(task.vocabulary.bos, token_rows.whole(ids)), dropout=dropout
        )
        return hidden[:, :-1] if self.shifted else hidden[:, 1:]
