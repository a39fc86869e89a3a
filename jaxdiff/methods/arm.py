"""The left-to-right baseline. As in BART, it reads `</s> <s> y` and predicts `<s> y </s>`.

Other networks have other openings than `</s> <s>`: see `types.Framing`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling import beam_search, drafts, driver, left_to_right
from jaxdiff.sampling.drafts import DraftOptions, Guessing
from jaxdiff.sampling.numbers import steerable
from jaxdiff.sampling.rules import Rules
from jaxdiff.sampling.token_choice import UNSHAPED, TokenChoice, asks_to_draw
from jaxdiff.types import (
    Batch,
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
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold


@dataclass(frozen=True)
class ArmOptions(TokenChoice, Rules, DraftOptions):
    """The config's `sample` section."""

    steps: int = 0  # a limit; 0 allows as many as there is room for
    beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    sampler: str = "plain"

    def __post_init__(self) -> None:
        TokenChoice.__post_init__(self)
        Rules.__post_init__(self)
        require_choice("sampler", self.sampler, ("plain", "verified"))
        self.check_drafts(self.sampler)
        require(self.steps >= 0, "steps must not be negative.")
        require(self.beams >= 1, "beams must be at least 1.")
        require(
            self.beams == 1 or not self.reshapes,
            "temperature, top_k and top_p do not apply to beam search.",
        )
        require(
            self.beams > 1 or (self.length_penalty, self.early_stopping) == (1, False),
            "length_penalty and early_stopping apply only with beams above 1.",
        )
        require(
            self.beams == 1 or self.sampler == "plain",
            "sampler=verified follows one text, and so needs beams=1.",
        )

    @classmethod
    def giving_way(cls, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Beams rule out `verified` and drawing, and one limit the other."""
        changes: dict[str, Any] = {}
        follows_one_text = (
            "beams" in given or given.get("sampler") == "verified" or asks_to_draw(given)
        )
        if given.get("beams", 1) > 1:
            changes = {"sampler": "plain", **UNSHAPED}
        elif own["beams"] > 1 and follows_one_text:
            changes = {"beams": 1, "length_penalty": 1.0, "early_stopping": False}
            changes["sampler"] = "verified"
        if given.keys() & {"max_length", "max_new_tokens"}:
            changes |= {"max_length": 0, "max_new_tokens": 0}
        return changes


def loss(
    _: "Arm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """−Σ_i log p(y_i | y_<i), over all but the first token of the opening, the text and its end."""
    gold = batch.target
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    memory = net.encode(source, fold(keys, "encoder"))
    losses = token_losses(task, net, memory, opening, gold, gold.ids, fold(keys, "dropout"))
    return Loss(losses.sum(axis=1), gold.length + float(opening.shape[1]), {}, {})


def token_losses(
    task: Task,
    net: Network,
    memory: Memory,
    opening: Int[Array, "batch given"],
    gold: Tokens,
    read: Int[Array, "batch length"],
    dropout: Keys | None = None,
) -> Float[Array, "batch given+length"]:
    """−log p of each next token, when the decoder reads the tokens `read` in place of `gold`."""
    inputs = Tokens(jnp.concatenate([opening, read], axis=1), opening.shape[1] + gold.length)
    ended = token_rows.terminate(gold, task.vocabulary)
    labels = jnp.concatenate([opening[:, 1:], ended.ids], axis=1)
    head = forbid(net.head(), task.added_tokens) if task.added_tokens else net.head()
    losses = cross_entropy(net.decode(memory, inputs, dropout=dropout), head, labels)
    return jnp.where(token_rows.in_use(inputs), losses, 0.0)


def likelihood(_: "Arm", task: Task, net: Network, batch: Batch) -> Estimate:
    """−Σ_i log p(y_i | y_<i), over the text and its end token. The opening is given."""
    gold = batch.target
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    losses = token_losses(task, net, net.encode(source), opening, gold, gold.ids)
    return lambda keys, level: losses[:, opening.shape[1] - 1 :].sum(axis=1)


def path_losses(
    method: "Arm", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """The loss a token after its own greedy prefix, and after the gold one."""
    gold = batch.target
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    memory = net.encode(source)
    options = ArmOptions(greedy=True, steps=gold.ids.shape[1])
    prompt = token_rows.blank_prompt(task, batch.source)
    own = driver.run(sampler(method, task, net, prompt, options), keys).tokens.ids[
        :, : options.steps
    ]

    def score(read: Int[Array, "batch length"]) -> Float[Array, "batch"]:
        losses = token_losses(task, net, memory, opening, gold, read)
        return losses.sum(axis=1) / (gold.length + opening.shape[1])

    return jax.lax.map(score, jnp.stack([own, gold.ids]))


@steerable
def sampler(_: "Arm", task: Task, net: Network, prompt: Prompt, options: ArmOptions) -> Sampler:
    """One token a pass, several if drafts are verified, or beam search."""
    return decoding_sampler(task, net, prompt, options, guessing=None)


def decoding_sampler(
    task: Task, net: Network, prompt: Prompt, options: ArmOptions, guessing: Guessing | None
) -> Sampler:
    """`sampler`, for a network that may have learned to guess ahead."""
    decoding = left_to_right.start(
        task, net, prompt, task.opening, options, options.steps, copies=options.beams
    )
    if options.beams > 1:
        search = beam_search.Search(options.beams, options.length_penalty, options.early_stopping)
        return beam_search.sampler(decoding, search)
    if options.sampler == "verified":
        return drafts.sampler(decoding, options, options, guessing)
    return left_to_right.sampler(decoding, options)


@register_method("arm")
@dataclass(frozen=True)
class Arm:
    """It has no settings."""

    title: ClassVar[str] = "A left-to-right model"
    options: ClassVar[type] = ArmOptions
    needs: ClassVar[Needs] = Needs(causal=True, verifies=True)
    is_exact: ClassVar[bool] = True

    loss = loss
    likelihood = likelihood
    path_losses = path_losses
    sampler = sampler
