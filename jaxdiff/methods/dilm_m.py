"""DILM-M (Patel et al., 2026): binomial deletion, and up to one insertion a gap in each step.

The authors have released no loss or sampler for it. docs/methods.md derives these.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.diffusion.gaps import Gaps, deleted_logits, read_gaps
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import forbid, log_normalizer
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import Proposal
from jaxdiff.sampling.token_choice import TokenChoice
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
class DilmMOptions(TokenChoice):
    """The config's `sample` section."""

    steps: int = 1024
    min_count: float = 0.0
    grid_power: float = 1.0  # above 1, the steps get finer towards the end

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "steps must be at least 1.")
        require(0 <= self.min_count < 1, "min_count must be at least 0 and below 1.")
        require(1 <= self.grid_power <= 4, "grid_power must be from 1 to 4.")


def delete(_: "DilmM", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """At a uniform time t, each token is deleted with probability t."""
    t = schedules.training_time(fold(keys, "time"))
    return noising.binomial_deletion(fold(keys, "delete"), clean, 1 - t, task.vocabulary.pad)


def loss(
    method: "DilmM", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """1/(t + ε) · Σ_i [Δ̂_i − c_i·log Δ̂_i − Σ_{deleted in i} log p̂(token | i)].

    Gap i lost c_i tokens, and the network expects Δ̂_i. ε is `weight_offset`.
    """
    clean = batch.target
    t = schedules.training_time(fold(keys, "time"))
    deletion = delete(method, task, clean, keys).within(task.room)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    gaps = read_gaps(task, net, memory, deletion.remaining, t, fold(keys, "dropout"))
    counts = noising.gap_counts(deletion)
    weight = 1 / (t + method.weight_offset)

    log_expected = jnp.where(gaps.exists, gaps.scalars, 0.0)
    count_loss = weight * (jnp.exp(gaps.scalars) - counts * log_expected).sum(axis=1)
    head = net.head()
    normalizers = (counts * log_normalizer(gaps.hidden, head)).sum(axis=1)
    token_loss = weight * (normalizers - deleted_logits(gaps, head, clean, deletion))
    terms = {"count_loss": count_loss, "token_loss": token_loss}
    return Loss(count_loss + token_loss, clean.length + 1.0, terms, {})


def sampler(_: "DilmM", task: Task, net: Network, prompt: Prompt, options: DilmMOptions) -> Sampler:
    """m given tokens that are to gain k start at t = k/(m + k), which is 1 for none."""
    memory = net.encode(prompt.source)
    head = forbid(net.head(), task.vocabulary.control)
    expected = insertion.expected_tokens(task, prompt)
    start_time = expected / (expected + prompt.given.length)
    compute = functools.partial(propose, task, net, memory, head, options, start_time)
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
    options: DilmMOptions,
    start_time: Float[Array, "batch"],
    index: Int[Array, ""],
    keys: Keys,
    tokens: Tokens,
    open_gaps: Gaps,
) -> Proposal:
    """A step from t to s gives gap i one token with probability min(1, Δ̂_i·(1 − s/t))."""
    t, s = schedules.step_times(start_time, index, options.steps, options.grid_power)
    gaps = read_gaps(task, net, memory, tokens, t)
    # What closed gaps lack goes to the open ones, so that the total is the one that fits the time.
    missing = gaps.missing()[:, None] * jax.nn.softmax(gaps.scalars, where=open_gaps)
    missing = jnp.where(missing >= options.min_count, missing, 0.0)
    chance = missing * (1 - s / t)[:, None]
    inserts = uniform(fold(keys, "insert"), chance.shape[1]) < chance
    ids = options.choose_where(fold(keys, "token"), inserts, gaps.hidden, head)
    return Proposal(inserts, ids, pending=jnp.maximum(chance - 1, 0).sum(axis=1))


@register_method("dilm_m")
@dataclass(frozen=True)
class DilmM:
    """The config's `method` section."""

    title: ClassVar[str] = (
        "DILM-M, a diffusion model that may insert in every gap at once (Patel et al., 2026)"
    )
    options: ClassVar[type] = DilmMOptions
    needs: ClassVar[Needs] = Needs(timed=True, scalar_head=True, infills=True)

    weight_offset: float = 0.0

    delete = delete
    loss = loss
    sampler = sampler

    def __post_init__(self) -> None:
        require(self.weight_offset >= 0, "method.weight_offset must not be negative.")
