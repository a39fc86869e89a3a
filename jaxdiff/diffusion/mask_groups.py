"""Masks that hang after the tokens of a clean text, so that one pass both checks and guesses.

A causal network reads y_0 … y_{n−1} and, for some i, a group of masks at the positions i + 1,
i + 2, …. The text sees no mask, and so gives p(y_{i+1} | y_≤i) as it would alone. Mask j of group i
sees y_≤i and its own group, and guesses y_{i+2+j} (Samragh et al., 2025).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops.vocabulary_head import cross_entropy
from jaxdiff.types import Head, Hidden, Keys, Mask, Network, Positions, Tokens, WindowNetwork
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import uniform


class Layout(NamedTuple):
    """The tokens of one pass: the text, and then each group in turn."""

    anchor: Int[Array, "#batch tokens"]  # the last token of the text that each one sees
    depth: Int[Array, "#batch tokens"]  # its place in its group, from 1; 0 for the text

    @property
    def offsets(self) -> Positions:
        """The positions, counted from the first token's."""
        return self.anchor + self.depth

    @property
    def visible(self) -> Mask:
        """Which tokens each token sees."""
        anchor, depth = (x[:, None, :] for x in self)
        own_anchor, own_depth = (x[:, :, None] for x in self)
        sees_text = (depth == 0) & (anchor <= own_anchor)
        sees_its_group = (anchor == own_anchor) & (depth <= own_depth)
        return sees_text | sees_its_group


def layout(length: int, masks: int, anchors: Int[Array, "batch groups"] | None = None) -> Layout:
    """Returns a text of `length` tokens, with `masks` masks after the `anchors` or after all."""
    anchors = jnp.arange(length)[None] if anchors is None else anchors
    rows, groups = anchors.shape
    text = jnp.tile(jnp.arange(length), (rows, 1))
    depths = jnp.tile(jnp.arange(1, masks + 1), (rows, groups))
    return Layout(
        anchor=jnp.concatenate([text, jnp.repeat(anchors, masks, axis=1)], axis=1),
        depth=jnp.concatenate([jnp.zeros_like(text), depths], axis=1),
    )


def random_anchors(keys: Keys, text: Tokens, count: int) -> Int[Array, "batch count"]:
    """Returns `count` different places of each text, first those after which a mask has a label."""
    places = jnp.arange(text.ids.shape[1] - 1)
    has_label = places + 2 < text.length[:, None]
    return jnp.argsort(uniform(keys, len(places)) - has_label, axis=1)[:, :count]


def with_masks(
    ids: Int[Array, "batch length"], masks: int, mask_id: int
) -> Int[Array, "batch tokens"]:
    """Returns the tokens of a `layout` that has masks after all."""
    return jnp.pad(ids, ((0, 0), (0, masks * ids.shape[1])), constant_values=mask_id)


def reading_windows(net: Network) -> WindowNetwork:
    """Refuses a network that has only `decode` and `extend`."""
    require(
        isinstance(net, WindowNetwork),
        "Drafts need a network that derives from jaxdiff.research.Decoder.",
    )
    return net  # type: ignore[return-value]


def mean_loss(
    hidden: Hidden, head: Head, text: Tokens, positions: Positions, counted: Bool[Array, "batch _"]
) -> Float[Array, "batch"]:
    """Returns each row's mean of −log p(y_{position + 1}), over the `counted` states."""
    labels = token_rows.take(text.ids, jnp.broadcast_to(positions + 1, counted.shape))
    losses = cross_entropy(hidden, head, labels, counted)
    return losses.sum(axis=1) / jnp.maximum(counted.sum(axis=1), 1)
