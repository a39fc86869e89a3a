"""DILM-S (Patel et al., 2026): Poisson deletion, and at most one insertion a step."""

from dataclasses import dataclass, field
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.errors import require, require_choice
from jaxdiff.ops.vocabulary_head import forbid
from jaxdiff.sampling import insertion, thinning
from jaxdiff.sampling.insertion import Gaps, GapStates, Proposal, State
from jaxdiff.types import Batch, Deletion, Keys, Loss, Needs, Network, Prompt, Sampler, Task, Tokens
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class DilmSOptions(insertion.JointChoice):
    steps: int = 1024
    rate_multiplier: float = field(default=1.0, metadata={"sampler": "paper"})
    sampler: str = "paper"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")
        require(self.rate_multiplier > 0, "rate_multiplier must be above 0.")
        require_choice("sampler", self.sampler, ("paper", "jumps"))
        require(
            self.sampler == "paper" or self.rate_multiplier == 1, "rate_multiplier applies only with sampler=paper."
        )


@dataclass(frozen=True)
class DilmS:
    title: ClassVar[str] = "DILM-S, a diffusion model that inserts one token a step (Patel et al., 2026)"
    options: ClassVar[type] = DilmSOptions
    needs: ClassVar[Needs] = Needs(timed=True, scalar_head=True, infills=True)

    schedule: str = "power"
    total_noise: float = 0.0  # of the power schedule at t = 1; 0 derives it from the longest target
    power: float = 2.0
    sigma_min: float = 5.0  # of the geometric schedule
    sigma_max: float = 500.0
    weight_offset: float = 0.0

    def __post_init__(self) -> None:
        require_choice("method.schedule", self.schedule, ("power", "geometric"))
        require(self.total_noise >= 0, "method.total_noise must not be negative.")
        require(1 <= self.power <= 8, "method.power must be from 1 to 8.")
        require(0 < self.sigma_min < self.sigma_max, "method.sigma_min must be above 0 and below method.sigma_max.")
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")

    def noise(self, task: Task) -> schedules.PowerNoise | schedules.GeometricNoise:
        if self.schedule == "geometric":
            return schedules.GeometricNoise(self.sigma_min, self.sigma_max)
        return schedules.PowerNoise(self.total_noise or schedules.noise_to_empty(task.longest_target), self.power)

    def delete(self, task: Task, clean: Tokens, keys: Keys) -> Deletion:
        total_noise = self.noise(task).total(schedules.training_time(fold(keys, "time")))
        return noising.poisson_deletion(fold(keys, "delete"), clean, total_noise, task.vocabulary.pad)

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        noise, clean, t = self.noise(task), batch.target, schedules.training_time(fold(keys, "time"))
        deletion = self.delete(task, clean, keys).within(task.room)
        memory = net.encode(batch.source, fold(keys, "encoder"))
        gaps = insertion.read_gaps(task, net, memory, deletion.remaining, t, fold(keys, "dropout"))

        # The empty state also holds all the draws that would have deleted more tokens than there are.
        empty_factor = jnp.exp(noising.log_empty_factor(clean.length, noise.total(t), noise.final))
        factor = jnp.where(deletion.remaining.length == 0, empty_factor, 1.0)
        weight = noise.rate(t) / noise.total(t) * t / (t + self.weight_offset)
        log_count = jax.nn.logsumexp(gaps.scalars, axis=1)
        count = weight * (jnp.exp(log_count) - factor * deletion.deleted.sum(axis=1) * log_count)
        token = weight * factor * insertion.joint_cross_entropy(gaps, net.head(), clean, deletion)
        return Loss(count + token, clean.length + 1.0, {"count_loss": count, "token_loss": token}, {})

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: DilmSOptions) -> Sampler:
        noise, memory, head = self.noise(task), net.encode(prompt.source), forbid(net.head(), task.vocabulary.control)
        infill_time = jnp.minimum(noise.time_of(insertion.expected_tokens(task, prompt)), 1.0)
        start_time = jnp.where(prompt.given.length > 0, infill_time, 1.0)

        def read(tokens: Tokens, total: Float[Array, "batch"], rows: Bool[Array, "batch"] | None) -> GapStates:
            return insertion.read_gaps(task, net, memory, tokens, noise.time_of(total), rows=rows)

        if options.sampler == "jumps":
            return thinning.sampler(task, prompt, read, noise.total(start_time), options, head, options.steps)

        def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
            t, s = schedules.step_times(start_time, index, options.steps)

            def compute(tokens: Tokens, open_gaps: Gaps) -> Proposal:
                gaps = insertion.read_gaps(task, net, memory, tokens, t)
                chance = options.rate_multiplier * gaps.missing() * (1 - noise.total(s) / noise.total(t))
                wanted = uniform(fold(keys, "insert")) < chance
                return Proposal(
                    *options.choose_pair(keys, wanted, gaps.hidden, head, open_gaps), jnp.maximum(chance - 1, 0)
                )

            return insertion.insert(task, state, insertion.propose(state, compute))

        return Sampler(options.steps, lambda: insertion.start(prompt), step, insertion.finish)
