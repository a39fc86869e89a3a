"""DILM-S (Patel et al., 2026): Poisson deletion, and at most one insertion a step."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.diffusion.gaps import Gaps, GapStates, joint_cross_entropy, read_gaps
from jaxdiff.diffusion.schedules import Noise
from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import forbid
from jaxdiff.sampling import insertion, thinning
from jaxdiff.sampling.insertion import Proposal
from jaxdiff.settings import only_with
from jaxdiff.types import (
    Batch,
    Deletion,
    Head,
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
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class DilmSOptions(insertion.JointChoice):
    """The config's `sample` section."""

    steps: int = 1024
    rate_multiplier: float = only_with(1.0, sampler="paper")
    sampler: str = "paper"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")
        require(self.rate_multiplier > 0, "rate_multiplier must be above 0.")
        require_choice("sampler", self.sampler, ("paper", "jumps"))
        require(
            self.sampler == "paper" or self.rate_multiplier == 1,
            "rate_multiplier applies only with sampler=paper.",
        )


def noise_schedule(method: "DilmS", task: Task) -> Noise:
    """σ̄(t), the mean number of deletions by time t."""
    if method.schedule == "geometric":
        return schedules.GeometricNoise(method.sigma_min, method.sigma_max)
    final = method.total_noise or schedules.noise_to_empty(task.longest_target)
    return schedules.PowerNoise(final, method.power)


def delete(method: "DilmS", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """At a uniform time t, d = min(Poisson(σ̄(t)), n) of the n tokens are deleted."""
    t = schedules.training_time(fold(keys, "time"))
    total_noise = noise_schedule(method, task).total(t)
    return noising.poisson_deletion(fold(keys, "delete"), clean, total_noise, task.vocabulary.pad)


def loss(
    method: "DilmS", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """σ/σ̄ · t/(t + ε) · [Δ̂ − f·d·log Δ̂ − f·Σ_deleted log p̂(gap, token)], where σ = dσ̄/dt.

    The network expects Δ̂ missing tokens, and ε is `weight_offset`. f is 1 unless nothing is left:
    the empty text also holds all the draws that would have deleted more tokens than there are.
    """
    clean = batch.target
    noise = noise_schedule(method, task)
    t = schedules.training_time(fold(keys, "time"))
    deletion = delete(method, task, clean, keys).within(task.room)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    gaps = read_gaps(task, net, memory, deletion.remaining, t, fold(keys, "dropout"))

    empty_factor = jnp.exp(noising.log_empty_factor(clean.length, noise.total(t), noise.final))
    factor = jnp.where(deletion.remaining.length == 0, empty_factor, 1.0)
    weight = noise.rate(t) / noise.total(t) * t / (t + method.weight_offset)

    deleted = deletion.deleted.sum(axis=1)
    log_expected = jax.nn.logsumexp(gaps.scalars, axis=1)
    count_loss = weight * (jnp.exp(log_expected) - factor * deleted * log_expected)
    token_loss = weight * factor * joint_cross_entropy(gaps, net.head(), clean, deletion)
    terms = {"count_loss": count_loss, "token_loss": token_loss}
    return Loss(count_loss + token_loss, clean.length + 1.0, terms, {})


def sampler(
    method: "DilmS", task: Task, net: Network, prompt: Prompt, options: DilmSOptions
) -> Sampler:
    """The empty text starts at t = 1, and a draft that is to gain k tokens where σ̄ = k."""
    noise = noise_schedule(method, task)
    memory = net.encode(prompt.source)
    head = forbid(net.head(), task.vocabulary.control)
    infill_time = jnp.minimum(noise.time_of(insertion.expected_tokens(task, prompt)), 1.0)
    start_time = jnp.where(prompt.given.length > 0, infill_time, 1.0)
    if options.sampler == "jumps":
        read = functools.partial(read_at_noise, task, net, memory, noise)
        process = thinning.Process(task, prompt, read, head, options, noise.total(start_time))
        return thinning.sampler(process, options.steps)
    compute = functools.partial(propose, task, net, memory, head, options, noise, start_time)
    return Sampler(
        steps=options.steps,
        init=functools.partial(insertion.start, prompt),
        step=functools.partial(insertion.advance, task, compute),
        finish=insertion.finish,
    )


def propose(
    task: Task,
    net: Network,
    memory: Memory,
    head: Head,
    options: DilmSOptions,
    noise: Noise,
    start_time: Float[Array, "batch"],
    index: Int[Array, ""],
    keys: Keys,
    tokens: Tokens,
    open_gaps: Gaps,
) -> Proposal:
    """The paper's step from t to s inserts one token with probability min(1, Δ̂·(1 − σ̄_s/σ̄_t))."""
    t, s = schedules.step_times(start_time, index, options.steps)
    gaps = read_gaps(task, net, memory, tokens, t)
    chance = options.rate_multiplier * gaps.missing() * (1 - noise.total(s) / noise.total(t))
    wanted = uniform(fold(keys, "insert")) < chance
    inserts, ids = options.choose_pair(keys, wanted, gaps.hidden, head, open_gaps)
    return Proposal(inserts, ids, pending=jnp.maximum(chance - 1, 0))


def read_at_noise(
    task: Task,
    net: Network,
    memory: Memory,
    noise: Noise,
    tokens: Tokens,
    total_noise: Float[Array, "batch"],
    rows: Bool[Array, "batch"] | None,
) -> GapStates:
    """A pass at the time when σ̄ is `total_noise`."""
    return read_gaps(task, net, memory, tokens, noise.time_of(total_noise), rows=rows)


@register_method("dilm_s")
@dataclass(frozen=True)
class DilmS:
    """The config's `method` section."""

    title: ClassVar[str] = (
        "DILM-S, a diffusion model that inserts one token a step (Patel et al., 2026)"
    )
    options: ClassVar[type] = DilmSOptions
    needs: ClassVar[Needs] = Needs(timed=True, scalar_head=True, infills=True)

    schedule: str = "power"
    total_noise: float = only_with(0.0, schedule="power")  # σ̄(1); 0 goes by the longest target
    power: float = only_with(2.0, schedule="power")
    sigma_min: float = only_with(5.0, schedule="geometric")
    sigma_max: float = only_with(500.0, schedule="geometric")
    weight_offset: float = 0.0

    delete = delete
    loss = loss
    sampler = sampler

    def __post_init__(self) -> None:
        require_choice("method.schedule", self.schedule, ("power", "geometric"))
        require(self.total_noise >= 0, "method.total_noise must not be negative.")
        require(1 <= self.power <= 8, "method.power must be from 1 to 8.")
        require(
            0 < self.sigma_min < self.sigma_max,
            "method.sigma_min must be above 0 and below method.sigma_max.",
        )
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")
