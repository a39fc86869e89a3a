"""Masks that hang after each token of a clean text, so that one pass both checks and guesses.

A causal network reads y_0 … y_{n−1} and, for each i, a group of masks at the positions i + 1,
i + 2, …. The text sees no mask, and so gives p(y_{i+1} | y_≤i) as it would alone. Mask j of group i
sees y_≤i and its own group, and guesses y_{i+2+j} (Samragh et al., 2025).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.types import Head, Keys, Memory, Network, Tokens, WindowNetwork


class Layout(NamedTuple):
    """Of one call's tokens: the text, and then each group in turn."""

    offsets: Int[np.ndarray, "tokens"]  # positions, counted from the first token's
    visible: Bool[np.ndarray, "tokens tokens"]


def layout(length: int, masks: int) -> Layout:
    """For `length` tokens, with `masks` masks after each."""
    text = np.arange(length)
    anchor = np.concatenate([text, np.repeat(text, masks)])  # the last token of the text it sees
    depth = np.concatenate([np.zeros_like(text), np.tile(np.arange(1, masks + 1), length)])
    sees_text = (depth == 0) & (anchor <= anchor[:, None])
    sees_its_group = (anchor == anchor[:, None]) & (depth <= depth[:, None])
    return Layout(anchor + depth, sees_text | sees_its_group)


def with_masks(
    ids: Int[Array, "batch length"], masks: int, mask_id: int
) -> Int[Array, "batch tokens"]:
    """The tokens of a `layout`."""
    return jnp.pad(ids, ((0, 0), (0, masks * ids.shape[1])), constant_values=mask_id)


def reading_windows(net: Network) -> WindowNetwork:
    """Refuses a network that has only `decode` and `extend`."""
    require(
        isinstance(net, WindowNetwork),
        "Drafts need a network that derives from jaxdiff.research.Decoder.",
    )
    return net  # type: ignore[return-value]


def losses(
    net: Network,
    memory: Memory,
    head: Head,
    text: Tokens,
    masks: int,
    mask_id: int,
    dropout: Keys | None,
    of_text: bool,
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """Each row's mean of −log p(y_{i+1} | y_≤i), and of −log p(y_{i+2+j} | y_≤i, j + 1 masks).

    `text` has its opening and its end token. Without `of_text` the first is 0, and costs nothing.
    """
    read = text.ids[:, :-1]
    length = read.shape[1]
    offsets, visible = layout(length, masks)
    last_read = text.length[:, None] - 2
    positions = jnp.minimum(offsets, last_read)  # The padding stays within the position table.
    ids = with_masks(read, masks, mask_id)
    call = reading_windows(net)
    hidden, _ = call(memory, ids, positions, jnp.asarray(visible)[None], dropout=dropout)
    labels = jnp.take_along_axis(text.ids, positions + 1, axis=1)
    has_label = offsets <= last_read

    def mean_loss(part: slice) -> Float[Array, "batch"]:
        each = cross_entropy(hidden[:, part], head, labels[:, part])
        counted = has_label[:, part]
        return jnp.where(counted, each, 0.0).sum(axis=1) / jnp.maximum(counted.sum(axis=1), 1)

    text_loss = mean_loss(slice(length)) if of_text else jnp.zeros(len(ids))
    return text_loss, mean_loss(slice(length, None))
