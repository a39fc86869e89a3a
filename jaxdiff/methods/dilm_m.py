"""DILM-M (Patel et al., 2026): each token survives with probability 1 - t, and every gap may grow in a step."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.errors import require
from jaxdiff.ops.vocabulary_head import forbid, log_normalizer
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import Gaps, Proposal, State
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Batch, Deletion, Keys, Loss, Needs, Network, Prompt, Sampler, Task, Tokens
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class DilmMOptions(TokenChoice):
    steps: int = 1024
    min_count: float = 0.0
    grid_power: float = 1.0  # above 1, the steps get finer towards the end

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")
        require(0 <= self.min_count < 1, "min_count must be at least 0 and below 1.")
        require(1 <= self.grid_power <= 4, "grid_power must be from 1 to 4.")


@dataclass(frozen=True)
class DilmM:
    title: ClassVar[str] = "DILM-M, a diffusion model that may insert in every gap at once (Patel et al., 2026)"
    options: ClassVar[type] = DilmMOptions
    needs: ClassVar[Needs] = Needs(timed=True, scalar_head=True, infills=True)

    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")

    def delete(self, task: Task, clean: Tokens, keys: Keys) -> Deletion:
        t = schedules.training_time(fold(keys, "time"))
        return noising.binomial_deletion(fold(keys, "delete"), clean, 1 - t, task.vocabulary.pad)

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        clean, head, t = batch.target, net.head(), schedules.training_time(fold(keys, "time"))
        deletion = self.delete(task, clean, keys).within(task.room)
        memory = net.encode(batch.source, fold(keys, "encoder"))
        gaps = insertion.read_gaps(task, net, memory, deletion.remaining, t, fold(keys, "dropout"))

        counts, weight = noising.gap_counts(deletion), 1 / (t + self.weight_offset)
        count = weight * (jnp.exp(gaps.scalars) - counts * jnp.where(gaps.exists, gaps.scalars, 0.0)).sum(axis=1)
        normalizers = (counts * log_normalizer(gaps.hidden, head)).sum(axis=1)
        token = weight * (normalizers - insertion.deleted_logits(gaps, head, clean, deletion))
        return Loss(count + token, clean.length + 1.0, {"count_loss": count, "token_loss": token}, {})

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: DilmMOptions) -> Sampler:
        memory, head = net.encode(prompt.source), forbid(net.head(), task.vocabulary.control)
        expected = insertion.expected_tokens(task, prompt)
        start_time = expected / (expected + prompt.given.length)

        def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
            t, s = schedules.step_times(start_time, index, options.steps, options.grid_power)

            def compute(tokens: Tokens, open_gaps: Gaps) -> Proposal:
                gaps = insertion.read_gaps(task, net, memory, tokens, t)
                # What closed gaps lack goes to the open ones, so that the total is the one that fits the time.
                missing = gaps.missing()[:, None] * jax.nn.softmax(gaps.scalars, where=open_gaps)
                chance = jnp.where(missing >= options.min_count, missing, 0.0) * (1 - s / t)[:, None]
                inserts = uniform(fold(keys, "insert"), chance.shape[1]) < chance
                ids = options.choose_where(fold(keys, "token"), inserts, gaps.hidden, head)
                return Proposal(inserts, ids, jnp.maximum(chance - 1, 0).sum(axis=1))

            return insertion.insert(task, state, insertion.propose(state, compute))

        return Sampler(options.steps, lambda: insertion.start(prompt), step, insertion.finish)
