"""The left-to-right baseline. As in BART, the decoder reads `</s> <s> y` and predicts `<s> y </s>`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid, logits
from jaxdiff.sampling import driver, exposure_bias
from jaxdiff.sampling.beam_search import beam_search
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Batch, Cache, Keys, Loss, Memory, Needs, Network, Output, Prompt, Sampler, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold


@dataclass(frozen=True)
class ArmOptions(TokenChoice):
    steps: int = 0  # a limit; 0 allows as many as there is room for
    beams: int = 1
    length_penalty: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 0, "steps must not be negative.")
        require(self.beams >= 1, "beams must be at least 1.")
        require(self.beams == 1 or not self.reshapes, "temperature, top_k and top_p do not apply to beam search.")
        require(self.beams > 1 or self.length_penalty == 1, "length_penalty applies only with beams above 1.")


class State(NamedTuple):
    ids: Int[Array, "batch steps+1"]  # from <s> on
    cache: Cache


@dataclass(frozen=True)
class Arm:
    title: ClassVar[str] = "A left-to-right model"
    options: ClassVar[type] = ArmOptions
    needs: ClassVar[Needs] = Needs(causal=True)

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss:
        memory = net.encode(batch.source, fold(keys, "encoder"))
        total = _score(task, net, memory, batch.target, batch.target.ids, fold(keys, "dropout"))
        return Loss(total, batch.target.length + 2.0, {}, {})

    def path_losses(self, task: Task, net: Network, batch: Batch, keys: Keys) -> Float[Array, "2 batch"]:
        gold, memory = batch.target, net.encode(batch.source)
        options = ArmOptions(greedy=True, steps=gold.ids.shape[1])
        sampler = self.sampler(task, net, exposure_bias.blank_prompt(task, batch.source), options)
        inputs = jnp.stack([driver.run(sampler, keys).tokens.ids[:, : options.steps], gold.ids])
        return jax.lax.map(lambda ids: _score(task, net, memory, gold, ids) / (gold.length + 2), inputs)

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: ArmOptions) -> Sampler:
        vocabulary, steps = task.vocabulary, min(options.steps or task.room + 1, task.room + 1)
        memory = jax.tree.map(lambda x: jnp.repeat(x, options.beams, axis=0), net.encode(prompt.source))
        head = forbid(net.head(), [token for token in vocabulary.control if token != vocabulary.eos])
        rows = len(prompt.source.ids) * options.beams

        def first_cache() -> Cache:
            empty = net.start_cache(memory, steps + 1)
            return net.extend(memory, empty, jnp.full(rows, vocabulary.eos), jnp.int32(0))[1]

        def predict(cache: Cache, token: Int[Array, "batch"], index: Array) -> tuple[Array, Cache]:
            hidden, cache = net.extend(memory, cache, token, index + 1)
            return jax.nn.log_softmax(logits(hidden, head)), cache

        if options.beams > 1:
            shape = len(prompt.source.ids), options.beams, steps
            return beam_search(first_cache, predict, shape, vocabulary, options.length_penalty)

        def init() -> State:
            return State(jnp.full((rows, steps + 1), vocabulary.bos, jnp.int32), first_cache())

        def step(state: State, index: Int[Array, ""], keys: Keys) -> State:
            hidden, cache = net.extend(memory, state.cache, state.ids[:, index], index + 1)
            return State(state.ids.at[:, index + 1].set(options.choose(keys, hidden, head)), cache)

        def done(state: State) -> Array:
            return token_rows.has_end(state.ids, vocabulary)

        return Sampler(
            steps, init, step, lambda state: Output(token_rows.read_text(state.ids, vocabulary), ~done(state)), done
        )


def _score(
    task: Task,
    net: Network,
    memory: Memory,
    gold: Tokens,
    read: Int[Array, "batch length"],
    dropout: Keys | None = None,
) -> Float[Array, "batch"]:
    labels = token_rows.frame(gold, task.vocabulary)
    inputs = token_rows.prepend(task.vocabulary.eos, token_rows.prepend(task.vocabulary.bos, Tokens(read, gold.length)))
    losses = cross_entropy(net.decode(memory, inputs, dropout=dropout), net.head(), labels.ids)
    return jnp.where(token_rows.in_use(labels), losses, 0.0).sum(axis=1)
