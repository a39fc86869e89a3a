"""For the networks that read the source, its padding and the target as one sequence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.networks.base import NetworkSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.attention import KeysValues, Visible, as_mask
from jaxdiff.ops.dropout import Dropout
from jaxdiff.settings import DataSettings
from jaxdiff.types import Positions, Prefix, Tokens
from jaxdiff.utils import token_rows


class PrefixLmSpec(NetworkSpec):
    """One stack, whose positions must hold both. A subclass has the fields annotated here too."""

    layers: int
    positions: int

    def forward_flops(self, source: float, target: float) -> float:
        return forward_flops(self.width, self.layers, self.vocabulary, source, target)

    def model_keys(self) -> dict[str, Any]:
        return super().model_keys() | {"layers": self.layers}

    def length_limits(self, data: DataSettings) -> dict[str, tuple[int, int]]:
        keys, length = longest_sequence(data)
        return {keys: (length, self.positions)}


class EncodedSource(NamedTuple):
    """A decoder's memory: the source, and its keys and values in each layer."""

    source: Tokens
    layers: list[KeysValues]


class Layout(NamedTuple):
    """Where a call's tokens stand in the whole sequence, and what they see of it."""

    positions: Positions  # of the tokens
    key_positions: Positions  # of all that may be seen
    visible: Visible
    slot: Int[Array, "#batch"] | int = 0  # from which their keys and values are written


def source_layout(source: Tokens, visible: Visible) -> Layout:
    """For encoding the source on its own."""
    positions = jnp.broadcast_to(jnp.arange(source.ids.shape[1]), source.ids.shape)
    return Layout(positions, positions, visible)


def target_layout(source: Tokens, positions: Positions, mask: Visible, slots: int | None) -> Layout:
    """Puts the source before the arguments of a `Decoder` call, whose cache has `slots` if any.

    The target's positions go on from the source's last token, and its slots from its padding.
    """
    batch, start = source.ids.shape
    own_keys = positions if slots is None else jnp.arange(slots)
    after_source = source.length[:, None]
    key_positions = jnp.concatenate(
        [source_layout(source, mask).positions, after_source + own_keys], axis=1
    )
    if start:  # Otherwise the mask stays as it is, since a Prefix is the faster kind.
        own = as_mask(mask, own_keys.shape[-1])
        own = jnp.broadcast_to(own, (batch, *own.shape[1:]))
        of_source = jnp.broadcast_to(token_rows.in_use(source)[:, None], (*own.shape[:2], start))
        mask = jnp.concatenate([of_source, own], axis=2)
    slot = start if slots is None else start + positions[:, 0]
    return Layout(after_source + positions, key_positions, mask, slot)


def whole_layout(target: Layout, source_width: int) -> Layout:
    """For reading both at once, where the source sees whatever any token of the target sees."""
    visible = target.visible
    if not isinstance(visible, Prefix) and visible.shape[1] > 1:
        seen = jnp.repeat(visible.any(axis=1, keepdims=True), source_width, axis=1)
        visible = jnp.concatenate([seen, visible], axis=1)
    return Layout(target.key_positions, target.key_positions, visible)


def dropouts(drop: Dropout, runtime: Runtime, layout: Layout) -> tuple[Callable, Callable]:
    """For attention weights and for states. They go by position, whatever the source's padding."""
    of_weights = {2: layout.positions, 3: layout.key_positions}
    return (
        functools.partial(drop, rate=runtime.attention_dropout, places=of_weights),
        functools.partial(drop, rate=runtime.dropout, places={1: layout.positions}),
    )


def with_slots(layers: list[KeysValues], length: int) -> list[KeysValues]:
    """The source's keys and values, followed by `length` empty slots."""
    return jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, 0), (0, length), (0, 0))), layers)


def target_slots(source: Tokens, layers: list[KeysValues]) -> int:
    """The `length` that `with_slots` was given."""
    return layers[0].length - source.ids.shape[1]


def longest_sequence(data: DataSettings) -> tuple[str, int]:
    """The keys that set it, and its length."""
    if not data.source:
        return "data.max_target_len", data.max_target_len
    return "data.max_source_len + data.max_target_len", data.max_source_len + data.max_target_len


def forward_flops(width: int, layers: int, vocabulary: int, source: float, target: float) -> float:
    """Of the matmuls, for one example of these lengths."""
    length = source + target
    return 2 * width * (layers * length * (12 * width + 2 * length) + target * vocabulary)
