"""The left-to-right baseline. As in BART, it reads `</s> <s> y` and predicts `<s> y </s>`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.methods.registry import register_method
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.sampling import beam_search, drafts, driver, left_to_right
from jaxdiff.sampling.drafts import DraftOptions, Guessing
from jaxdiff.sampling.rules import Rules
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Batch, Keys, Loss, Memory, Needs, Network, Prompt, Sampler, Task, Tokens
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
        """Beams rule out `verified`, they or `greedy` drawing, and one limit the other."""
        changes: dict[str, Any] = {}
        if given.get("beams", 1) > 1:
            changes = {"sampler": "plain"}
        elif own["beams"] > 1 and ("beams" in given or given.get("sampler") == "verified"):
            changes = {"beams": 1, "length_penalty": 1.0, "early_stopping": False}
            changes["sampler"] = "verified"
        if given.get("beams", 1) > 1 or given.get("greedy"):
            changes |= {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        if given.keys() & {"max_length", "max_new_tokens"}:
            changes |= {"max_length": 0, "max_new_tokens": 0}
        return changes


def loss(
    _: "Arm", task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
) -> Loss:
    """−Σ_i log p(y_i | y_<i), over the text and its start and end tokens."""
    gold = batch.target
    memory = net.encode(batch.source, fold(keys, "encoder"))
    total = negative_log_likelihood(task, net, memory, gold, gold.ids, fold(keys, "dropout"))
    return Loss(total, gold.length + 2.0, {}, {})


def negative_log_likelihood(
    task: Task,
    net: Network,
    memory: Memory,
    gold: Tokens,
    read: Int[Array, "batch length"],
    dropout: Keys | None = None,
) -> Float[Array, "batch"]:
    """Of each row of `gold`, when the decoder reads the tokens `read` in its place."""
    labels = token_rows.frame(gold, task.vocabulary)
    inputs = token_rows.prepend(task.vocabulary.bos, Tokens(read, gold.length))
    inputs = token_rows.prepend(task.decoder_start, inputs)
    losses = cross_entropy(net.decode(memory, inputs, dropout=dropout), net.head(), labels.ids)
    return jnp.where(token_rows.in_use(labels), losses, 0.0).sum(axis=1)


def path_losses(
    method: "Arm", task: Task, net: Network, batch: Batch, keys: Keys
) -> Float[Array, "2 batch"]:
    """The loss a token after its own greedy prefix, and after the gold one."""
    gold = batch.target
    memory = net.encode(batch.source)
    options = ArmOptions(greedy=True, steps=gold.ids.shape[1])
    prompt = token_rows.blank_prompt(task, batch.source)
    own = driver.run(sampler(method, task, net, prompt, options), keys).tokens.ids[
        :, : options.steps
    ]

    def score(read: Int[Array, "batch length"]) -> Float[Array, "batch"]:
        return negative_log_likelihood(task, net, memory, gold, read) / (gold.length + 2)

    return jax.lax.map(score, jnp.stack([own, gold.ids]))


def sampler(_: "Arm", task: Task, net: Network, prompt: Prompt, options: ArmOptions) -> Sampler:
    """One token a pass, several if drafts are verified, or beam search."""
    return decoding_sampler(task, net, prompt, options, guessing=None)


def decoding_sampler(
    task: Task, net: Network, prompt: Prompt, options: ArmOptions, guessing: Guessing | None
) -> Sampler:
    """`sampler`, for a network that may have learned to guess ahead."""
    opening = task.decoder_start, task.vocabulary.bos
    decoding = left_to_right.start(
        task, net, prompt.source, opening, options, options.steps, copies=options.beams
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

    loss = loss
    path_losses = path_losses
    sampler = sampler
