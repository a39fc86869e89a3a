"""Corruption of clean tokens, drawn on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.randomness import fold, uniform
from jaxdiff.types import Keys, Vocabulary


def survivors(keys: Keys, keep_probability: Float[Array, "#batch"], width: int) -> Bool[Array, "batch length"]:
    """Each position survives on its own."""
    return uniform(keys, width) < keep_probability[..., None]


def replace_randomly(
    keys: Keys, ids: Int[Array, "batch length"], probability: float, vocabulary: Vocabulary
) -> Int[Array, "batch length"]:
    """Swaps unmasked tokens for uniformly random ones. The CTC blank, the last id, is never drawn."""
    limit = vocabulary.size if vocabulary.blank is None else vocabulary.blank
    random = jax.vmap(lambda key: jax.random.randint(key, ids.shape[1:], 0, limit))(fold(keys, "token"))
    chosen = uniform(fold(keys, "where"), ids.shape[1]) < probability
    return jnp.where(chosen & (ids != vocabulary.mask), random, ids)
