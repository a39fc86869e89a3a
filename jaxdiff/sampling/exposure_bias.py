"""Exposure bias: the texts on which validation measures what a model's own mistakes cost it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.sampling import driver
from jaxdiff.types import Keys, Sampler
from jaxdiff.utils.randomness import fold

STEPS = 8


def random_preview(sampler: Sampler, keys: Keys) -> Int[Array, "batch length"]:
    """Returns each row's preview at a random one of the sampler's steps."""
    _, previews = driver.run_recorded(sampler, fold(keys, "path"))
    step = jax.vmap(lambda key: jax.random.randint(key, (), 0, sampler.steps))(fold(keys, "step"))
    return jnp.take_along_axis(previews.ids, step[None, :, None], axis=0)[0]
