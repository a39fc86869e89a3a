"""The left-to-right baseline. As in BART, it reads `</s> <s> y` and predicts `<s> y </s>`.

Other networks have other openings than `</s> <s>`: see `types.Framing`.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling import driver, left_to_right
from jaxdiff.sampling.beam_search import BeamSearch
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.options import WithSamplers
from jaxdiff.sampling.proposals import Guessing
from jaxdiff.sampling.verified import Verified
from jaxdiff.types import Batch, Estimate, Keys, Loss, Memory, Needs, Network, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold


def loss(
    _: "Arm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """Returns −Σ_i log p(y_i | y_<i), from the opening's second token to the text's end."""
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    memory = net.encode(source, fold(keys, "encoder"))
    read = batch.target.ids
    losses = token_losses(task, net, memory, opening, batch, read, fold(keys, "dropout"))
    labels = opening.shape[1] - 1.0 + batch.target.length + batch.has_end
    return Loss(losses.sum(axis=1), labels, {}, {})


def token_losses(
    task: Task,
    net: Network,
    memory: Memory,
    opening: Int[Array, "batch given"],
    batch: Batch,
    read: Int[Array, "batch length"],
    dropout: Keys | None = None,
) -> Float[Array, "batch given+length"]:
    """Returns −log p of each next token, when the decoder reads `read` in place of the target."""
    gold = batch.target
    inputs = Tokens(jnp.concatenate([opening, read], axis=1), opening.shape[1] + gold.length)
    ended = token_rows.terminate(gold, task.vocabulary)
    labels = jnp.concatenate([opening[:, 1:], ended.ids], axis=1)
    head = forbid(net.head(), task.added_tokens) if task.added_tokens else net.head()
    hidden = net.decode(memory, inputs, dropout=dropout)
    counted = token_rows.in_use(Tokens(labels, inputs.length - 1 + batch.has_end))
    return cross_entropy(hidden, head, labels, counted)


def likelihood(_: "Arm", task: Task, net: Network, batch: Batch) -> Estimate:
    """Returns −Σ_i log p(y_i | y_<i), over the text and its end token. The opening is given."""
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    losses = token_losses(task, net, net.encode(source), opening, batch, batch.target.ids)
    return lambda keys, level: losses[:, opening.shape[1] - 1 :].sum(axis=1)


def path_losses(
    method: "Arm", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """Returns the loss a token after its own greedy prefix, and after the gold one."""
    gold = batch.target
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    memory = net.encode(source)
    width = gold.ids.shape[1]
    prompt = token_rows.blank_prompt(task, batch.source)
    sampler = method.sampler(task, net, prompt, LeftToRight(greedy=True, steps=width))
    own = driver.run(sampler, keys).tokens.ids[:, :width]

    def score(read: Int[Array, "batch length"]) -> Float[Array, "batch"]:
        losses = token_losses(task, net, memory, opening, batch, read)
        return losses.sum(axis=1) / (gold.length + opening.shape[1])

    return jax.lax.map(score, jnp.stack([own, gold.ids]))


class Autoregressive(WithSamplers):
    """The base of the methods whose network writes from left to right."""

    needs: ClassVar[Needs] = Needs(causal=True)
    predicts_next_token: ClassVar[bool] = True
    samplers: ClassVar = {"verified": Verified, "plain": LeftToRight, "beam": BeamSearch}
    sample_defaults: ClassVar = {"sampler": "plain", "beams": 1}

    def opening(self, task: Task) -> tuple[int, ...]:
        """Returns the tokens that the decoder starts from."""
        return task.opening

    def guessing(self, task: Task) -> Guessing | None:
        """Returns how the network guesses ahead, or None if it cannot."""
        return None


@register_method("arm")
@dataclass(frozen=True)
class Arm(Autoregressive):
    """It has no settings."""

    title: ClassVar[str] = "A left-to-right model"
    is_exact: ClassVar[bool] = True

    loss = loss
    likelihood = likelihood
    path_losses = path_losses
