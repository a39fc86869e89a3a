"""Dropout whose mask depends only on the row's key, the call's place and the element's index.

A call's place is its turn in the pass through the network. `jax.random` draws by flat index, so its
mask would change with the padding; it is also slow on a CPU.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from jaxdiff.types import Keys


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """Returns the bits after MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


class Dropout:
    """Lives for one pass through a network; each call draws a new mask.

    Without keys it does nothing.
    """

    def __init__(self, keys: Keys | None) -> None:
        self._seeds = None if keys is None else jax.vmap(jax.random.bits)(keys)
        self._calls = 0

    def __call__(
        self,
        x: Float[Array, "batch ..."],
        rate: float,
        places: Mapping[int, Int[Array, "batch _"]] | None = None,
    ) -> Float[Array, "batch ..."]:
        """Returns x after dropout. `places` index an axis that has padding in its middle."""
        if self._seeds is None or rate == 0:
            return x
        self._calls += 1
        bits = _mix(self._seeds + self._calls)
        for axis in range(1, x.ndim):
            in_order = jnp.arange(x.shape[axis])[None]
            indices = (places or {}).get(axis, in_order).astype(jnp.uint32)
            bits = _mix(bits[..., None] + jnp.expand_dims(indices, tuple(range(1, axis))))
        return jnp.where(bits >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)
