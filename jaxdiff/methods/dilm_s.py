"""DILM-S (Patel et al., 2026): Poisson deletion, and at most one insertion a step."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.diffusion.gaps import (
    GapStates,
    around,
    every_gap,
    insertion_needs,
    joint_cross_entropy,
    log_shares,
    pass_length,
    read_gaps,
)
from jaxdiff.diffusion.schedules import Noise
from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.skipping import project_where
from jaxdiff.ops.vocabulary_head import log_normalizer
from jaxdiff.sampling import confident_insertion, insertion, thinning
from jaxdiff.sampling.insertion import GapHead, Proposal
from jaxdiff.sampling.numbers import steerable
from jaxdiff.settings import only_with
from jaxdiff.types import (
    Batch,
    Deletion,
    Estimate,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Words,
)
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class DilmSOptions(insertion.JointChoice, confident_insertion.ConfidenceOptions):
    """The config's `sample` section."""

    steps: int = 1024
    rate_multiplier: float = only_with(1.0, sampler="paper")
    sampler: str = "paper"
    min_count: float = only_with(0.0, sampler="confidence")

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, ("paper", "jumps", "confidence"))
        require(self.rate_multiplier > 0, "rate_multiplier must be above 0.")
        super().__post_init__()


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


def read(
    method: "DilmS",
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    t: Float[Array, "batch"],
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
) -> GapStates:
    """A pass at time t. With slots, the head gives Δ̂ as a factor of min(σ̄, the mean length)."""
    if not method.gap_slots:
        return read_gaps(task, net, memory, tokens, t, dropout, rows)
    gaps = read_gaps(task, net, memory, tokens, t, dropout, rows, every_gap(tokens))
    total_noise = noise_schedule(method, task).total(jnp.maximum(t, schedules.SMALLEST_TIME))
    return around(gaps, jnp.minimum(total_noise, task.mean_target))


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
    gaps = read(method, task, net, memory, deletion.remaining, t, fold(keys, "dropout"))

    empty_factor = jnp.exp(noising.log_empty_factor(clean.length, noise.total(t), noise.final))
    factor = jnp.where(deletion.remaining.length == 0, empty_factor, 1.0)
    weight = noise.rate(t) / noise.total(t) * t / (t + method.weight_offset)

    deleted = deletion.deleted.sum(axis=1)
    log_expected = jax.nn.logsumexp(gaps.scalars, axis=1)
    count_loss = weight * (jnp.exp(log_expected) - factor * deleted * log_expected)
    token_loss = weight * factor * joint_cross_entropy(gaps, net.head(), clean, deletion)
    terms = {"count_loss": count_loss, "token_loss": token_loss}
    return Loss(count_loss + token_loss, clean.length + 1.0, terms, {})


def likelihood(method: "DilmS", task: Task, net: Network, batch: Batch) -> Estimate:
    """∫ σ/σ̄ · [Δ̂ − f·d·(1 + log(Δ̂/f)) − f·Σ_deleted log p̂(gap, token)] dt, as in `loss`.

    The sampler starts from the empty text, so only deletions that end there are drawn. Below the
    smallest time of training, the model's rate stays what it is there.
    """
    clean = batch.target
    noise = noise_schedule(method, task)
    memory = net.encode(batch.source)
    pad = task.vocabulary.pad

    def estimate(keys: Keys, level: Float[Array, "batch"]) -> Float[Array, "batch"]:
        t, dt = schedules.scoring_time(level)
        total = jnp.maximum(noise.total(t), 1e-30)
        deletion = noising.emptying_deletion(keys, clean, total, noise.final, pad)
        gaps = read(method, task, net, memory, deletion.remaining, t)
        log_empty = noising.log_empty_factor(clean.length, total, noise.final)
        log_factor = jnp.where(deletion.remaining.length == 0, log_empty, 0.0)
        slowing = total / noise.total(jnp.maximum(t, schedules.SMALLEST_TIME))
        log_expected = jax.nn.logsumexp(gaps.scalars, axis=1) + jnp.log(slowing)
        of_counts = deletion.deleted.sum(axis=1) * (1 + log_expected - log_factor)
        of_tokens = joint_cross_entropy(gaps, net.head(), clean, deletion)
        divergence = jnp.exp(log_expected) + jnp.exp(log_factor) * (of_tokens - of_counts)
        return noise.rate(t) / total * divergence * dt

    return estimate


@steerable
def sampler(
    method: "DilmS",
    task: Task,
    net: Network,
    prompt: Prompt,
    options: DilmSOptions,
    words: Words | None = None,
) -> Sampler:
    """The empty text starts at t = 1, and a draft that is to gain k tokens where σ̄ = k."""
    noise = noise_schedule(method, task)
    memory = net.encode(prompt.source)
    head = GapHead.of(task, net.head(), words)
    infill_time = jnp.minimum(noise.time_of(insertion.expected_tokens(task, prompt)), 1.0)
    start_time = jnp.where(prompt.given.length > 0, infill_time, 1.0)
    if options.sampler == "paper":
        compute = functools.partial(propose, method, task, net, memory, head, options, start_time)
        return Sampler(
            steps=options.steps,
            init=functools.partial(insertion.start, prompt, words),
            step=functools.partial(insertion.advance, task, compute),
            finish=insertion.finish,
        )
    read_text = functools.partial(read_at_noise, method, task, net, memory)
    process = thinning.Process(task, prompt, read_text, head, options, noise.total(start_time))
    if options.sampler == "jumps":
        return thinning.sampler(process, options.steps)
    inserting = confident_insertion.Process(
        task=task,
        prompt=prompt,
        read=functools.partial(read_each_gap, method, net, memory, head),
        pass_length=lambda text: pass_length(
            text.tokens, every_gap(text.tokens) if method.gap_slots else None
        ),
        head=head,
        options=options,
        start=thinning.median_start(process),
    )
    return confident_insertion.sampler(inserting)


def propose(
    method: "DilmS",
    task: Task,
    net: Network,
    memory: Memory,
    head: GapHead,
    options: DilmSOptions,
    start_time: Float[Array, "batch"],
    index: Int[Array, ""],
    keys: Keys,
    text: insertion.State,
) -> Proposal:
    """The paper's step from t to s inserts one token with probability min(1, Δ̂·(1 − σ̄_s/σ̄_t))."""
    noise = noise_schedule(method, task)
    t, s = schedules.step_times(start_time, index, options.steps)
    gaps = read(method, task, net, memory, text.tokens, t)
    chance = options.rate_multiplier * gaps.missing() * (1 - noise.total(s) / noise.total(t))
    wanted = uniform(fold(keys, "insert")) < chance
    inserts, ids = options.choose_pair(keys, wanted, gaps.hidden, head, text)
    return Proposal(inserts, ids, pending=jnp.maximum(chance - 1, 0))


def read_at_noise(
    method: "DilmS",
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    total_noise: Float[Array, "batch"],
    rows: Bool[Array, "batch"] | None,
) -> GapStates:
    """A pass at the time when σ̄ is `total_noise`."""
    t = noise_schedule(method, task).time_of(total_noise)
    return read(method, task, net, memory, tokens, t, rows=rows)


def read_each_gap(
    method: "DilmS",
    net: Network,
    memory: Memory,
    head: GapHead,
    task: Task,
    text: insertion.State,
    total_noise: Float[Array, "batch"],
    rows: Bool[Array, "batch"],
) -> GapStates:
    """Δ̂_i = Δ̂·p̂(gap i). The empty text's Δ̂ is no count, but its first jump is near σ̄ = length."""
    gaps = read_at_noise(method, task, net, memory, text.tokens, total_noise, rows)
    missing = jnp.where(text.tokens.length == 0, total_noise, gaps.missing())
    of_each_gap = project_where(
        log_normalizer, text.open_gaps & rows[:, None], gaps.hidden, head.head
    )
    return gaps._replace(scalars=log_shares(missing, of_each_gap, text.open_gaps))


@register_method("dilm_s")
@dataclass(frozen=True)
class DilmS:
    """The config's `method` section."""

    title: ClassVar[str] = (
        "DILM-S, a diffusion model that inserts one token a step (Patel et al., 2026)"
    )
    options: ClassVar[type] = DilmSOptions
    is_exact: ClassVar[bool] = False

    schedule: str = "power"
    total_noise: float = only_with(0.0, schedule="power")  # σ̄(1); 0 goes by the longest target
    power: float = only_with(2.0, schedule="power")
    sigma_min: float = only_with(5.0, schedule="geometric")
    sigma_max: float = only_with(500.0, schedule="geometric")
    weight_offset: float = 0.0
    gap_slots: bool = False

    delete = delete
    loss = loss
    likelihood = likelihood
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

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""
        return insertion_needs(timed=True, gap_slots=self.gap_slots)
