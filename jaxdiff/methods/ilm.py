"""ILM (Patel et al., 2025), DILM's baseline: no time, one insertion a step, and a stop head."""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising
from jaxdiff.diffusion.gaps import every_gap, insertion_needs, joint_cross_entropy, read_gaps
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import GapHead, Proposal
from jaxdiff.sampling.numbers import limited, steerable
from jaxdiff.types import (
    Batch,
    Deletion,
    Keys,
    Loss,
    Memory,
    Needs,
    Network,
    Output,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Words,
)
from jaxdiff.utils.randomness import fold, uniform


@dataclass(frozen=True)
class IlmOptions(insertion.JointChoice):
    """The config's `sample` section."""

    steps: int = 0  # a limit; 0 allows as many as there is room for

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 0, "steps must not be negative.")


class State(NamedTuple):
    """The sampler's."""

    text: insertion.State
    stopped: Bool[Array, "batch"]


def delete(_: "Ilm", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """Deletes d of the n tokens, where d is uniform from 0 to n."""
    draw_count = jax.vmap(lambda key, n: jax.random.randint(key, (), 0, n + 1))
    count = draw_count(fold(keys, "count"), clean.length)
    return noising.delete_some(fold(keys, "delete"), clean, count, task.vocabulary.pad)


def loss(
    method: "Ilm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """−(1/d)·Σ_deleted log p̂(gap, token), plus the binary cross-entropy of whether d > 0."""
    clean = batch.target
    deletion = delete(method, task, clean, keys).within(task.room)
    deleted = deletion.deleted.sum(axis=1)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    remaining = deletion.remaining
    slots = every_gap(remaining) if method.gap_slots else None
    gaps = read_gaps(task, net, memory, remaining, None, fold(keys, "dropout"), slots=slots)
    token_loss = joint_cross_entropy(gaps, net.head(), clean, deletion) / jnp.maximum(deleted, 1)
    log_odds_of_more = jax.nn.logsumexp(gaps.scalars, axis=1)
    stop_loss = optax.sigmoid_binary_cross_entropy(log_odds_of_more, deleted > 0)
    terms = {"stop_loss": stop_loss, "token_loss": token_loss}
    return Loss(token_loss + stop_loss, jnp.ones_like(token_loss), terms, {})


@steerable
def sampler(
    method: "Ilm",
    task: Task,
    net: Network,
    prompt: Prompt,
    options: IlmOptions,
    words: Words | None = None,
) -> Sampler:
    """Inserts until the stop head says that nothing is missing."""
    memory = net.encode(prompt.source)
    head = GapHead.of(task, net.head(), words)
    return Sampler(
        steps=limited(task.room + 1, options.steps),
        init=lambda: State(insertion.start(prompt, words), jnp.zeros(len(prompt.expected), bool)),
        step=functools.partial(step, method, task, net, memory, head, options, prompt.expected),
        finish=finish,
        done=lambda state: state.stopped,
    )


def step(
    method: "Ilm",
    task: Task,
    net: Network,
    memory: Memory,
    head: GapHead,
    options: IlmOptions,
    expected: Float[Array, "batch"],
    state: State,
    index: Int[Array, ""],
    keys: Keys,
) -> State:
    """With no time to start from, a number of tokens that is `expected` overrules the stop head."""

    def propose(text: insertion.State) -> Proposal:
        slots = every_gap(text.tokens) if method.gap_slots else None
        gaps = read_gaps(task, net, memory, text.tokens, None, rows=~state.stopped, slots=slots)
        chance = jax.nn.sigmoid(jax.nn.logsumexp(gaps.scalars, axis=1, where=text.open_gaps))
        draw = 0.5 if options.greedy else uniform(fold(keys, "stop"))
        wanted = ~state.stopped & jnp.where(expected > 0, index < expected, draw < chance)
        inserts, ids = options.choose_pair(keys, wanted, gaps.hidden, head, text)
        return Proposal(inserts, ids, pending=jnp.zeros_like(chance))

    proposal = insertion.propose(state.text, propose)
    text = insertion.insert(task, state.text, proposal)
    return State(text, stopped=~proposal.inserts.any(axis=1) | (text.pending > 0))


def finish(state: State) -> Output:
    """A row is unfinished if it had not stopped, or a token found no room."""
    return Output(state.text.tokens, ~state.stopped | (state.text.pending > 0))


@register_method("ilm")
@dataclass(frozen=True)
class Ilm:
    """The config's `method` section."""

    title: ClassVar[str] = "An insertion language model with a head that says stop"
    options: ClassVar[type] = IlmOptions

    gap_slots: bool = False

    delete = delete
    loss = loss
    sampler = sampler

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""
        return insertion_needs(timed=False, gap_slots=self.gap_slots)
