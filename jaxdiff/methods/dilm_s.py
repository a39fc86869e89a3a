"""DILM-S (Patel et al., 2026): Poisson deletion, and at most one insertion a step."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import gaps as gap_reading
from jaxdiff.diffusion import noising, schedules
from jaxdiff.diffusion.gaps import GapStates, every_gap, joint_cross_entropy, read_gaps
from jaxdiff.diffusion.schedules import Noise
from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.skipping import project_where
from jaxdiff.ops.vocabulary_head import log_normalizer
from jaxdiff.sampling import insertion, jumps
from jaxdiff.sampling.insertion import GrowingText, Inserter, Insertions, SingleInsertion
from jaxdiff.sampling.insertion_confidence import InsertionConfidence
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.token_choice import traced
from jaxdiff.settings import only_with
from jaxdiff.types import (
    Batch,
    Deletion,
    Estimate,
    Index,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Task,
    Tokens,
)
from jaxdiff.utils.randomness import fold, uniform


def noise_schedule(method: "DilmS", task: Task) -> Noise:
    """Returns σ̄(t), the mean number of deletions by time t."""
    if method.schedule == "geometric":
        return schedules.GeometricNoise(method.sigma_min, method.sigma_max)
    final = method.total_noise or schedules.noise_to_empty(task.longest_target)
    return schedules.PowerNoise(final, method.power)


def delete(method: "DilmS", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """Deletes d = min(Poisson(σ̄(t)), n) of the n tokens, at a uniform time t."""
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
    """Returns a pass at time t. With slots, Δ̂ is a factor of min(σ̄, the mean length)."""
    if not method.gap_slots:
        return read_gaps(task, net, memory, tokens, t, dropout, rows)
    gaps = read_gaps(task, net, memory, tokens, t, dropout, rows, every_gap(tokens))
    total_noise = noise_schedule(method, task).total(jnp.maximum(t, schedules.SMALLEST_TIME))
    return gap_reading.around(gaps, jnp.minimum(total_noise, task.mean_target))


def loss(
    method: "DilmS", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """Returns σ/σ̄ · t/(t + ε) · [Δ̂ − f·d·log Δ̂ − f·Σ_deleted log p̂(gap, token)]; σ = dσ̄/dt.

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
    """Returns ∫ σ/σ̄ · [Δ̂ − f·d·(1 + log(Δ̂/f)) − f·Σ_deleted log p̂(gap, token)] dt.

    The symbols are those of `loss`. The sampler starts from the empty text, so only deletions that
    end there are drawn. Below the smallest time of training, the rate stays what it is there.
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


def start_time(method: "DilmS", model: Inserter) -> Float[Array, "batch"]:
    """Returns t = 1 for the empty text, and for a draft that is to gain k tokens where σ̄ = k."""
    expected = insertion.expected_tokens(model.task, model.prompt)
    infill_time = jnp.minimum(noise_schedule(method, model.task).time_of(expected), 1.0)
    return jnp.where(model.prompt.given.length > 0, infill_time, 1.0)


@dataclass(frozen=True)
class OneInsertion(SingleInsertion, algorithm="one_insertion"):
    """`sampler=paper`: a step from t to s adds a token with probability min(1, Δ̂·(1 − σ̄_s/σ̄_t))."""

    rate_multiplier: float = traced(1.0)  # scales that rate

    def step(self, model: Inserter, state: GrowingText, index: Index, keys: Keys) -> GrowingText:
        method, task, net, _, memory, head = model
        noise = noise_schedule(method, task)
        t, s = schedules.step_times(start_time(method, model), index, self.steps)

        def choose(text: GrowingText) -> Insertions:
            gaps = read(method, task, net, memory, text.tokens, t)
            rate = jnp.ravel(self.rate_multiplier) * gaps.missing()
            chance = rate * (1 - noise.total(s) / noise.total(t))
            wanted = uniform(fold(keys, "insert")) < chance
            inserts, ids = self.choose_pair(keys, wanted, gaps.hidden, head, text)
            return Insertions(inserts, ids, pending=jnp.maximum(chance - 1, 0))

        return insertion.insert(task, state, insertion.at_narrowest(state, choose))

    def check(self) -> None:
        super().check()
        require(self.rate_multiplier > 0, "rate_multiplier must be above 0.")


def read_at_noise(
    method: "DilmS",
    model: Inserter,
    tokens: Tokens,
    total_noise: Float[Array, "batch"],
    rows: Bool[Array, "batch"] | None,
) -> GapStates:
    """Runs a pass at the time when σ̄ is `total_noise`."""
    t = noise_schedule(method, model.task).time_of(total_noise)
    return read(method, model.task, model.net, model.memory, tokens, t, rows=rows)


def read_counts(
    method: "DilmS",
    model: Inserter,
    text: GrowingText,
    total_noise: Float[Array, "batch"],
    rows: Bool[Array, "batch"],
) -> GapStates:
    """Runs a pass whose scalars are log Δ̂_i, where Δ̂_i = Δ̂·p̂(gap i).

    The empty text's Δ̂ is no count, but its first jump is near σ̄ = length.
    """
    gaps = read_at_noise(method, model, text.tokens, total_noise, rows)
    missing = jnp.where(text.tokens.length == 0, total_noise, gaps.missing())
    wanted = text.open_gaps & rows[:, None]
    of_each_gap = project_where(log_normalizer, wanted, gaps.hidden, model.head.head)
    return gaps._replace(scalars=gap_reading.log_shares(missing, of_each_gap, text.open_gaps))


@register_method("dilm_s")
@dataclass(frozen=True)
class DilmS(WithSamplers):
    """The config's `method` section."""

    title: ClassVar[str] = (
        "DILM-S, a diffusion model that inserts one token a step (Patel et al., 2026)"
    )
    samplers: ClassVar = {
        "confidence": InsertionConfidence,
        "paper": OneInsertion,
        "jumps": jumps.Jumps,
    }
    sample_defaults: ClassVar = {"sampler": "paper", "steps": 1024}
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
    read_at_noise = read_at_noise
    read_counts = read_counts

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
        return gap_reading.insertion_needs(timed=True, gap_slots=self.gap_slots)

    def start_noise(self, model: Inserter) -> Float[Array, "batch"]:
        """Returns the σ̄ at which each row's reverse process begins."""
        return noise_schedule(self, model.task).total(start_time(self, model))

    def first_noise(self, model: Inserter) -> Float[Array, "batch"]:
        """Returns the σ̄ of each row's first insertion."""
        return jumps.median_start(model)
