"""The one loop that runs every method's sampler."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.randomness import fold
from jaxdiff.types import Keys, Output, Sampler


def run(sampler: Sampler, keys: Keys) -> Output:
    def advance(state: Any, index: Int[Array, ""]) -> tuple[Any, None]:
        def step() -> Any:
            return sampler.step(state, index, fold(keys, index))

        if sampler.done is None:
            return step(), None
        return jax.lax.cond(sampler.done(state).all(), lambda: state, step), None

    state, _ = jax.lax.scan(advance, sampler.init(), jnp.arange(sampler.steps))
    return sampler.finish(state)
