"""Teaches a left-to-right model to draft, and leaves its text as it is (Samragh et al., 2025).

Only adapters train, and they act only at masks, which no token of the text can see. The targets
are the model's own outputs, since those are what drafts are judged against. `<pad>` serves as the
mask, so that the vocabulary stays the model's.
"""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxdiff.diffusion import mask_groups
from jaxdiff.errors import require
from jaxdiff.methods import arm
from jaxdiff.methods.registry import register_method
from jaxdiff.sampling import left_to_right
from jaxdiff.sampling.drafts import Guessing
from jaxdiff.sampling.numbers import steerable
from jaxdiff.types import Batch, Keys, Loss, Needs, Network, Prompt, Sampler, Task, Tokens
from jaxdiff.utils import token_rows


@dataclass(frozen=True)
class DrafterOptions(arm.ArmOptions):
    """The config's `sample` section."""

    sampler: str = "verified"


def loss(
    method: "Drafter",
    task: Task,
    net: Network,
    batch: Batch,
    keys: Keys,
    progress: Float[Array, ""],
) -> Loss:
    """The mean of −log p(y_{i+2+j} | y_≤i, j + 1 masks), over all i and j < `draft_masks`.

    There is no dropout: the text is to be read as it will be in sampling.
    """
    vocabulary = task.vocabulary
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    ended = token_rows.terminate(batch.target, vocabulary)
    text = Tokens(jnp.concatenate([opening, ended.ids], axis=1), opening.shape[1] + ended.length)
    memory = jax.lax.stop_gradient(net.encode(source))
    _, total = mask_groups.losses(
        net, memory, net.head(), text, method.draft_masks, vocabulary.pad, None, of_text=False
    )
    return Loss(total, jnp.ones(len(total)), {}, {})


@steerable
def sampler(
    method: "Drafter", task: Task, net: Network, prompt: Prompt, options: DrafterOptions
) -> Sampler:
    """Those of `arm`, with one more source of drafts."""
    guessing = Guessing(task.vocabulary.pad, method.draft_masks, is_trained=True)
    return arm.decoding_sampler(task, net, prompt, options, guessing)


@register_method("drafter")
@dataclass(frozen=True)
class Drafter:
    """The config's `method` section."""

    title: ClassVar[str] = "A left-to-right model with adapters that draft"
    options: ClassVar[type] = DrafterOptions
    needs: ClassVar[Needs] = Needs(causal=True, verifies=True, drafts_only=True)

    draft_masks: int = 3
    sources: int = 3200  # at most so many get an output to learn from

    loss = loss
    sampler = sampler

    def __post_init__(self) -> None:
        require(self.draft_masks >= 1, "method.draft_masks must be at least 1.")
        require(self.sources >= 1, "method.sources must be at least 1.")
