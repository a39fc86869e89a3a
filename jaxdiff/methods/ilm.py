"""ILM (Patel et al., 2025), DILM's baseline: no time, one insertion a step, and a stop head."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import noising
from jaxdiff.diffusion.gaps import insertion_needs, joint_cross_entropy, read_gaps, slots_of
from jaxdiff.errors import require
from jaxdiff.methods.registry import register_method
from jaxdiff.sampling import insertion
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.insertion import GrowingText, Inserter, Insertions, SingleInsertion
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.token_choice import TokenChoice, traced
from jaxdiff.types import (
    Batch,
    Count,
    Deletion,
    Index,
    Keys,
    Loss,
    Needs,
    Network,
    Output,
    Task,
    Tokens,
)
from jaxdiff.utils.randomness import fold, uniform


def delete(_: "Ilm", task: Task, clean: Tokens, keys: Keys) -> Deletion:
    """Deletes d of the n tokens, where d is uniform from 0 to n."""
    draw_count = jax.vmap(lambda key, n: jax.random.randint(key, (), 0, n + 1))
    count = draw_count(fold(keys, "count"), clean.length)
    return noising.delete_some(fold(keys, "delete"), clean, count, task.vocabulary.pad)


def loss(
    method: "Ilm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """Returns −(1/d)·Σ_deleted log p̂(gap, token), plus the cross-entropy of whether d > 0."""
    clean = batch.target
    deletion = delete(method, task, clean, keys).within(task.room)
    deleted = deletion.deleted.sum(axis=1)
    memory = net.encode(batch.source, fold(keys, "encoder"))
    remaining = deletion.remaining
    slots = slots_of(method.needs, remaining)
    gaps = read_gaps(task, net, memory, remaining, None, fold(keys, "dropout"), slots=slots)
    token_loss = joint_cross_entropy(gaps, net.head(), clean, deletion) / jnp.maximum(deleted, 1)
    log_odds_of_more = jax.nn.logsumexp(gaps.scalars, axis=1)
    stop_loss = optax.sigmoid_binary_cross_entropy(log_odds_of_more, deleted > 0)
    terms = {"stop_loss": stop_loss, "token_loss": token_loss}
    return Loss(token_loss + stop_loss, jnp.ones_like(token_loss), terms, {})


class IlmState(NamedTuple):
    """The text, and the rows in which the stop head has spoken."""

    text: GrowingText
    stopped: Bool[Array, "batch"]


@dataclass(frozen=True)
class UntilStop(SingleInsertion, algorithm="until_stop"):
    """`sampler=paper`: inserts a token a pass, until the stop head says that nothing is missing."""

    steps: int = traced(0)  # a limit; 0 allows as many as there is room for

    def init(self, model: Inserter) -> IlmState:
        return IlmState(super().init(model), jnp.zeros(len(model.prompt.expected), bool))

    def step(self, model: Inserter, state: IlmState, index: Index, keys: Keys) -> IlmState:
        """With no time to start from, an `expected` number of tokens overrules the stop head."""
        method, task, net, prompt, memory, head = model

        def choose(text: GrowingText) -> Insertions:
            slots = slots_of(method.needs, text.tokens)
            gaps = read_gaps(task, net, memory, text.tokens, None, rows=~state.stopped, slots=slots)
            chance = jax.nn.sigmoid(jax.nn.logsumexp(gaps.scalars, axis=1, where=text.open_gaps))
            draw = 0.5 if self.greedy else uniform(fold(keys, "stop"))
            is_short = jnp.ravel(index) < prompt.expected
            wanted = ~state.stopped & jnp.where(prompt.expected > 0, is_short, draw < chance)
            inserts, ids = self.choose_pair(keys, wanted, gaps.hidden, head, text)
            return Insertions(inserts, ids, pending=jnp.zeros_like(chance))

        insertions = insertion.at_narrowest(state.text, choose)
        text = insertion.insert(task, state.text, insertions)
        return IlmState(text, stopped=~insertions.inserts.any(axis=1) | (text.pending > 0))

    def finish(self, model: Inserter, state: IlmState) -> Output:
        """A row is unfinished if it had not stopped, or a token found no room."""
        return Output(state.text.tokens, ~state.stopped | (state.text.pending > 0))

    def done(self, model: Inserter, state: IlmState) -> Bool[Array, "batch"]:
        return state.stopped

    def max_steps(self, model: Inserter) -> Count:
        return cap(model.task.room + 1, self.steps)

    def check(self) -> None:
        TokenChoice.check(self)
        require(self.steps >= 0, "steps must not be negative.")


@register_method("ilm")
@dataclass(frozen=True)
class Ilm(WithSamplers):
    """The config's `method` section."""

    title: ClassVar[str] = "An insertion language model with a head that says stop"
    samplers: ClassVar = {"paper": UntilStop}
    sample_defaults: ClassVar = {"sampler": "paper"}

    gap_slots: bool = False

    delete = delete
    loss = loss

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""
        return insertion_needs(timed=False, gap_slots=self.gap_slots)
