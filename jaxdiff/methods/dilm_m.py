"""DILM-M (Patel et al., 2026): binomial deletion, and up to one insertion a gap in each step.

The authors have released no loss or sampler for it. docs/methods.md derives these.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import gaps as gap_reading
from jaxdiff.diffusion import noising, schedules, span_deletion
from jaxdiff.diffusion.gaps import Gaps, GapStates, deleted_logits, every_gap, read_gaps
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import log_normalizer
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import GrowingText, Inserter, Insertions, InsertionSampler
from jaxdiff.sampling.insertion_confidence import InsertionConfidence
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import (
    Batch,
    Deletion,
    Estimate,
    Head,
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


def noise(method: "DilmM", task: Task, clean: Tokens, keys: Keys) -> span_deletion.Noised:
    """Deletes each token, or in a draft each of a span, with a uniform probability t."""
    t = schedules.training_time(fold(keys, "time"))
    return span_deletion.delete(keys, clean, t, method.infill_probability, task.vocabulary.pad)


def delete(method: "DilmM", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """Returns the deletion of `noise`."""
    return noise(method, task, clean, keys).deletion


def pass_length(method: "DilmM", task: Task, clean: Tokens, keys: Keys) -> Int[Array, "batch"]:
    """Returns the positions that `loss` reads."""
    deletion, open_gaps, *_ = noise(method, task, clean, keys)
    slots = gap_reading.slots_of(method.needs, deletion.remaining, open_gaps)
    return gap_reading.pass_length(deletion.remaining, slots)


def read(
    method: "DilmM",
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    open_gaps: Gaps,
    t: Float[Array, "batch"],
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
) -> GapStates:
    """Returns a pass at time t. With slots, the counts are factors of what t implies.

    That is t·n tokens, where n is the mean length, or (m + 1)/(1 − t) for m tokens if that is less.
    """
    slots = gap_reading.slots_of(method.needs, tokens, open_gaps)
    gaps = read_gaps(task, net, memory, tokens, t, dropout, rows, slots)
    if not method.gap_slots:
        return gaps
    t = jnp.clip(t, schedules.SMALLEST_TIME, 1)
    length = jnp.minimum((tokens.length + 1) / (1 - t), task.mean_target)
    return gap_reading.around(gaps, t * length)


def loss(
    method: "DilmM", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """Returns 1/(t + ε) · Σ_i [Δ̂_i − c_i·log Δ̂_i − Σ_{deleted in i} log p̂(token | i)].

    Gap i lost c_i tokens, and the network expects Δ̂_i. ε is `weight_offset`.
    """
    clean = batch.target
    noised = noise(method, task, clean, keys)
    deletion = noised.deletion.within(task.room)
    counts = noising.gap_counts(deletion)
    open_gaps = noised.open_gaps[:, : counts.shape[1]]
    memory = net.encode(batch.source, fold(keys, "encoder"))
    dropout = fold(keys, "dropout")
    gaps = read(method, task, net, memory, deletion.remaining, open_gaps, noised.time, dropout)
    weight = 1 / (noised.deleted_share + method.weight_offset)

    log_expected = jnp.where(gaps.exists, gaps.scalars, 0.0)
    count_loss = weight * (jnp.exp(gaps.scalars) - counts * log_expected).sum(axis=1)
    head = net.head()
    normalizers = _summed_normalizers(task, gaps, counts, head)
    token_loss = weight * (normalizers - deleted_logits(gaps, head, clean, deletion))
    terms = {"count_loss": count_loss, "token_loss": token_loss}
    return Loss(count_loss + token_loss, clean.length + 1.0, terms, {})


def likelihood(method: "DilmM", task: Task, net: Network, batch: Batch) -> Estimate:
    """Returns ∫ 1/t · Σ_i [Δ̂_i − c_i·(1 + log Δ̂_i) − Σ_{deleted in i} log p̂(token | i)] dt.

    The symbols are those of `loss`. Below training's smallest time, the rates stay as they are.
    """
    clean = batch.target
    memory = net.encode(batch.source)
    head = net.head()

    def estimate(keys: Keys, level: Float[Array, "batch"]) -> Float[Array, "batch"]:
        t, dt = schedules.scoring_time(level)
        deletion = noising.binomial_deletion(keys, clean, 1 - t, task.vocabulary.pad)
        counts = noising.gap_counts(deletion)
        gaps = read(method, task, net, memory, deletion.remaining, every_gap(deletion.remaining), t)
        slowing = jnp.minimum(t / schedules.SMALLEST_TIME, 1)
        log_expected = gaps.scalars + jnp.log(slowing)[:, None]
        of_counts = jnp.exp(log_expected) - counts * (1 + jnp.where(gaps.exists, log_expected, 0.0))
        normalizers = _summed_normalizers(task, gaps, counts, head)
        of_tokens = normalizers - deleted_logits(gaps, head, clean, deletion)
        return (of_counts.sum(axis=1) + of_tokens) / t * dt

    return estimate


def _summed_normalizers(
    task: Task, gaps: GapStates, counts: Float[Array, "batch gaps"], head: Head
) -> Float[Array, "batch"]:
    """Returns Σ_i c_i·log Σ_v exp(logit_iv). At most half of a pass's positions are slots."""
    hidden = gaps.hidden
    if task.pass_width:
        counts, fullest = jax.lax.top_k(counts, min(task.pass_width // 2, counts.shape[1]))
        hidden = jnp.take_along_axis(hidden, fullest[..., None], axis=1)
    return (counts * log_normalizer(hidden, head)).sum(axis=1)


def start_time(method: "DilmM", model: Inserter) -> Float[Array, "batch"]:
    """Returns t = k/(m + k) for m given tokens that are to gain k, which is 1 for none."""
    prompt = model.prompt
    if method.infill_probability:
        return span_deletion.draft_time(prompt.given, prompt.open_gaps)
    expected = insertion.expected_tokens(model.task, prompt)
    return expected / (expected + prompt.given.length)


def read_counts(
    method: "DilmM",
    model: Inserter,
    text: GrowingText,
    t: Float[Array, "batch"],
    rows: Bool[Array, "batch"] | None = None,
) -> GapStates:
    """Runs a pass. What closed gaps lack goes to the open ones, so that the total fits the time."""
    _, task, net, _, memory, _ = model
    gaps = read(method, task, net, memory, text.tokens, text.open_gaps, t, rows=rows)
    shares = gap_reading.log_shares(gaps.missing(), gaps.scalars, text.open_gaps)
    return gaps._replace(scalars=shares)


@dataclass(frozen=True)
class EveryGap(InsertionSampler, algorithm="every_gap"):
    """`sampler=paper`: a step from t to s fills gap i with probability min(1, Δ̂_i·(1 − s/t))."""

    min_count: float = traced(0.0)  # A gap that expects fewer tokens gets none.
    grid_power: float = traced(1.0)  # Above 1, the last steps are finer.

    def step(self, model: Inserter, state: GrowingText, index: Index, keys: Keys) -> GrowingText:
        method = model.method
        t, s = schedules.step_times(start_time(method, model), index, self.steps, self.grid_power)

        def choose(text: GrowingText) -> Insertions:
            gaps = read_counts(method, model, text, t)
            if method.infill_probability:  # Its start does not depend on the tokens asked for.
                gaps = insertion.as_asked(model.prompt, text, gaps)
            missing = jnp.exp(gaps.scalars)
            missing = jnp.where(missing >= self.min_count, missing, 0.0)
            chance = missing * (1 - s / t)[:, None]
            inserts = uniform(fold(keys, "insert"), chance.shape[1]) < chance

            def tokens(wanted: Gaps, head: Head) -> Int[Array, "batch gaps"]:
                return self.choose_where(fold(keys, "token"), wanted, gaps.hidden, head)

            ids = model.head.apply(text, inserts, tokens)
            return Insertions(inserts, ids, pending=jnp.maximum(chance - 1, 0).sum(axis=1))

        return insertion.insert(model.task, state, insertion.at_narrowest(state, choose))

    def check(self) -> None:
        super().check()
        require(0 <= self.min_count < 1, "min_count must be at least 0 and below 1.")
        require(1 <= self.grid_power <= 4, "grid_power must be from 1 to 4.")


@register_method("dilm_m")
@dataclass(frozen=True)
class DilmM(WithSamplers):
    """The config's `method` section."""

    title: ClassVar[str] = (
        "DILM-M, a diffusion model that may insert in every gap at once (Patel et al., 2026)"
    )
    samplers: ClassVar = {"confidence": InsertionConfidence, "paper": EveryGap}
    sample_defaults: ClassVar = {"sampler": "paper", "steps": 1024}
    is_exact: ClassVar[bool] = False

    weight_offset: float = 0.0
    gap_slots: bool = False
    infill_probability: float = 0.0

    delete = delete
    pass_length = pass_length
    loss = loss
    likelihood = likelihood
    first_noise = start_time
    read_counts = read_counts

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")
        require(0 <= self.infill_probability <= 1, "method.infill_probability must be from 0 to 1.")
        require(
            self.gap_slots or not self.infill_probability,
            "method.infill_probability needs method.gap_slots=true: set it to 0.",
        )

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""
        return gap_reading.insertion_needs(
            timed=True, gap_slots=self.gap_slots, closes_gaps=self.infill_probability > 0
        )
