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
from jaxdiff.methods.arm import Autoregressive
from jaxdiff.methods.registry import register_method
from jaxdiff.sampling import left_to_right
from jaxdiff.sampling.proposals import Guessing
from jaxdiff.settings import Settings
from jaxdiff.types import Batch, Keys, Loss, Network, Task, Tokens
from jaxdiff.utils import token_rows


def loss(
    method: "Drafter",
    task: Task,
    net: Network,
    batch: Batch,
    keys: Keys,
    progress: Float[Array, ""],
) -> Loss:
    """Returns the mean of −log p(y_{i+2+j} | y_≤i, j + 1 masks), over all i and j < `draft_masks`.

    There is no dropout: the text is to be read as it will be in sampling.
    """
    vocabulary = task.vocabulary
    source, opening = left_to_right.split_opening(task, batch.source, task.opening)
    ended = token_rows.terminate(batch.target, vocabulary)
    text = Tokens(jnp.concatenate([opening, ended.ids], axis=1), opening.shape[1] + ended.length)
    memory = jax.lax.stop_gradient(net.encode(source))
    length = text.ids.shape[1] - 1
    ids = mask_groups.with_masks(text.ids[:, :length], method.draft_masks, vocabulary.pad)
    layout = mask_groups.layout(length, method.draft_masks)
    last_read = text.length[:, None] - 2
    positions = jnp.minimum(layout.offsets, last_read)  # Padding stays within the position table.
    hidden, _ = mask_groups.reading_windows(net)(memory, ids, positions, layout.visible)
    offsets = layout.offsets[:, length:]
    has_label = offsets < last_read + batch.has_end[:, None]
    total = mask_groups.mean_loss(hidden[:, length:], net.head(), text, offsets, has_label)
    return Loss(total, jnp.ones(len(total)), {}, {})


@register_method("drafter")
@dataclass(frozen=True)
class Drafter(Autoregressive):
    """The config's `method` section."""

    title: ClassVar[str] = "A left-to-right model with adapters that draft"
    sample_defaults: ClassVar = {"sampler": "verified", "beams": 1}

    draft_masks: int = 3
    sources: int = 3200  # at most so many get an output to learn from

    loss = loss

    def __post_init__(self) -> None:
        require(self.draft_masks >= 1, "method.draft_masks must be at least 1.")
        require(self.sources >= 1, "method.sources must be at least 1.")

    def guessing(self, task: Task) -> Guessing:
        return Guessing(task.vocabulary.pad, self.draft_masks, is_trained=True)

    def check(self, settings: Settings) -> None:
        """Refuses settings under which the model's own text would change, or there is no model."""
        require(
            settings.model.pretrained,
            "Name the model that is to learn to draft with --config.model.pretrained=MODEL.",
        )
        require(settings.train.lora_rank, "drafter trains adapters: set train.lora_rank above 0.")
        require(
            not settings.train.ema_decay,
            "drafter takes no train.ema_decay: an average is merged into the model's own weights.",
        )

    @property
    def idle_keys(self) -> dict[str, str]:
        """The config keys that do nothing for it, each with where it would apply."""
        own_text = "to a model with a text of its own, which a drafter has not"
        targets = "to a model that learns from targets, which a drafter does not"
        return {"data.test": own_text, "data.teacher": own_text, "data.curriculum": targets}
