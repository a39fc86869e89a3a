"""The one loop that runs every method's sampler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff import consensus
from jaxdiff.randomness import fold
from jaxdiff.types import Keys, Output, Sampler, Tokens


def run(sampler: Sampler, keys: Keys) -> Output:
    return _scan(sampler, keys, lambda _: None)[0]


def run_recorded(sampler: Sampler, keys: Keys) -> tuple[Output, Tokens]:
    """Also the draft that each step began with, on a new first axis."""
    return _scan(sampler, keys, sampler.draft or (lambda state: sampler.finish(state).tokens))


def _scan(sampler: Sampler, keys: Keys, record: Callable[[Any], Any]) -> tuple[Output, Any]:
    count = sampler.candidates
    if count > 1:  # The first candidate is what the row would get alone.
        others = [fold(fold(keys, "candidate"), number) for number in range(1, count)]
        keys = jnp.stack([keys, *others], axis=1).ravel()

    def advance(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
        def step() -> Any:
            return sampler.step(state, index, fold(keys, index))

        if sampler.done is None:
            return step(), record(state)
        return jax.lax.cond(sampler.done(state).all(), lambda: state, step), record(state)

    state, records = jax.lax.scan(advance, sampler.init(), jnp.arange(sampler.steps))
    output = sampler.finish(state)
    if count == 1:
        return output, records
    chosen = jnp.arange(0, len(keys), count) + consensus.choose(output.tokens, count)
    return jax.tree.map(lambda x: x[chosen], output), jax.tree.map(lambda x: x[:, chosen], records)
