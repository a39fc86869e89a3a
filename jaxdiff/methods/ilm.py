"""The insertion language model that DILM is compared with: no time, one insertion a step, and a head that says stop."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import noising
from jaxdiff.errors import require
from jaxdiff.ops.vocabulary_head import forbid
from jaxdiff.sampling import insertion
from jaxdiff.sampling.insertion import Gaps, Proposal
from jaxdiff.types import Batch, Deletion, Keys, Loss, Needs, Network, Output, Prompt, Sampler, Task, Tokens
from jaxdiff.utils.randomness import fold, uniform

State = tuple[insertion.State, Bool[Array, "batch"]]  # and which rows have stopped


@dataclass(frozen=True)
class IlmOptions(insertion.JointChoice):
    steps: int = 0  # a limit; 0 allows as many as there is room for

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 0, "steps must not be negative.")


@dataclass(frozen=True)
class Ilm:
    title: ClassVar[str] = "An insertion language model with a head that says stop"
    options: ClassVar[type] = IlmOptions
    needs: ClassVar[Needs] = Needs(scalar_head=True, infills=True)

    def delete(self, task: Task, clean: Tokens, keys: Keys) -> Deletion:
        count = jax.vmap(lambda key, n: jax.random.randint(key, (), 0, n + 1))(fold(keys, "count"), clean.length)
        return noising.delete_some(fold(keys, "delete"), clean, count, task.vocabulary.pad)

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        clean, deletion = batch.target, self.delete(task, batch.target, keys).within(task.room)
        count = deletion.deleted.sum(axis=1)
        memory = net.encode(batch.source, fold(keys, "encoder"))
        gaps = insertion.read_gaps(task, net, memory, deletion.remaining, None, fold(keys, "dropout"))
        token = insertion.joint_cross_entropy(gaps, net.head(), clean, deletion) / jnp.maximum(count, 1)
        stop = optax.sigmoid_binary_cross_entropy(jax.nn.logsumexp(gaps.scalars, axis=1), count > 0)
        return Loss(token + stop, jnp.ones_like(token), {"stop_loss": stop, "token_loss": token}, {})

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: IlmOptions) -> Sampler:
        memory, head = net.encode(prompt.source), forbid(net.head(), task.vocabulary.control)

        def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
            text, stopped = state

            def compute(tokens: Tokens, open_gaps: Gaps) -> Proposal:
                gaps = insertion.read_gaps(task, net, memory, tokens, None, rows=~stopped)
                chance = jax.nn.sigmoid(jax.nn.logsumexp(gaps.scalars, axis=1, where=open_gaps))
                goes_on = (0.5 if options.greedy else uniform(fold(keys, "stop"))) < chance
                # With no time to start from, a number of tokens that the user asks for overrules the stop head.
                wanted = ~stopped & jnp.where(prompt.expected > 0, index < prompt.expected, goes_on)
                return Proposal(
                    *options.choose_pair(keys, wanted, gaps.hidden, head, open_gaps), jnp.zeros_like(chance)
                )

            proposal = insertion.propose(text, compute)
            text = insertion.insert(task, text, proposal)
            return text, ~proposal.inserts.any(axis=1) | (text.owed > 0)

        def finish(state: State) -> Output:
            text, stopped = state
            return Output(text.tokens, ~stopped | (text.owed > 0))

        def init() -> State:
            return insertion.start(prompt), jnp.zeros(len(prompt.expected), bool)

        return Sampler(min(options.steps or task.room + 1, task.room + 1), init, step, finish, lambda state: state[1])
