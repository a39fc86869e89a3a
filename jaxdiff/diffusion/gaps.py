"""What a network says of a text's gaps. It reads `<s>` and the tokens; state i stands for gap i."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion.schedules import SMALLEST_TIME
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.types import Deletion, Head, Hidden, Keys, Memory, Network, Task, Tokens
from jaxdiff.utils import token_rows

Gaps = Bool[Array, "batch gaps"]


class GapStates(NamedTuple):
    """The network's output for each gap."""

    hidden: Hidden
    exists: Gaps
    scalars: Float[Array, "batch gaps"]  # -inf where there is no gap

    def missing(self) -> Float[Array, "batch"]:
        """Δ̂ = Σ_i Δ̂_i, where the scalars are the logs of each gap's expected count."""
        return jnp.exp(self.scalars).sum(axis=1)


def read_gaps(
    task: Task,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    time: Float[Array, "batch"] | None,
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
) -> GapStates:
    """One pass. If `rows` is given, the result means nothing in the others."""
    inputs = token_rows.prepend(task.vocabulary.bos, tokens)
    if time is not None:
        time = jnp.maximum(time, SMALLEST_TIME)  # Training never goes below it.
    hidden = decode_rows(rows, net, memory, inputs, time, dropout)
    exists = token_rows.in_use(inputs)
    return GapStates(hidden, exists, jnp.where(exists, net.scalar(hidden), -jnp.inf))


def deleted_logits(
    gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion
) -> Float[Array, "batch"]:
    """The sum, over the deleted tokens, of each one's logit in its gap."""
    hidden = jnp.take_along_axis(gaps.hidden, deletion.gap[..., None], axis=1)
    logits = vocabulary_head.logits_at(hidden, head, clean.ids)
    return jnp.where(deletion.deleted, logits, 0.0).sum(axis=1)


def joint_cross_entropy(
    gaps: GapStates, head: Head, clean: Tokens, deletion: Deletion
) -> Float[Array, "batch"]:
    """−Σ_deleted log p̂(gap, token), under one softmax over all (gap, token) pairs."""
    of_each_gap = vocabulary_head.log_normalizer(gaps.hidden, head)
    normalizer = jax.nn.logsumexp(of_each_gap, axis=1, where=gaps.exists)
    return deletion.deleted.sum(axis=1) * normalizer - deleted_logits(gaps, head, clean, deletion)
