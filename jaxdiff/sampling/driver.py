"""The one loop that runs every method's sampler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.sampling import mbr
from jaxdiff.types import Keys, Output, Sampler, Tokens
from jaxdiff.utils.randomness import fold


def run(sampler: Sampler, keys: Keys) -> Output:
    """Samples a text for each key. Of several candidates, it keeps the one that MBR chooses."""
    return _run(sampler, keys, lambda _: None)[0]


def run_recorded(sampler: Sampler, keys: Keys) -> tuple[Output, Tokens]:
    """Also the draft that each step began with, on a new first axis."""
    return _run(sampler, keys, sampler.draft or (lambda state: sampler.finish(state).tokens))


def _loop(sampler: Sampler, keys: Keys, record: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The last state, and a record for each step.

    A GPU waits for the host only to ask whether all rows are done.
    """

    def advance(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
        return sampler.step(state, index, fold(keys, index)), record(state)

    state = sampler.init()
    done = sampler.done
    if done is None:
        return jax.lax.scan(advance, state, jnp.arange(sampler.steps))

    def goes_on(carry: tuple[Array, Any, Any]) -> Array:
        index, state, _ = carry
        return (index < sampler.steps) & ~done(state).all()

    def advance_and_store(carry: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        index, state, records = carry
        state, new = advance(state, index)
        next_index = index + 1
        records = jax.tree.map(lambda stored, x: stored.at[index].set(x), records, new)
        return next_index, state, records

    empty = jax.tree.map(lambda x: jnp.zeros((sampler.steps, *x.shape), x.dtype), record(state))
    start = (jnp.int32(0), state, empty)
    taken, state, records = jax.lax.while_loop(goes_on, advance_and_store, start)

    def fill_the_rest(stored: Array, last: Array) -> Array:
        was_taken = jnp.arange(sampler.steps) < taken
        return jnp.where(was_taken.reshape(-1, *[1] * last.ndim), stored, last)

    return state, jax.tree.map(fill_the_rest, records, record(state))


def _run(sampler: Sampler, keys: Keys, record: Callable[[Any], Any]) -> tuple[Output, Any]:
    count = sampler.candidates
    if count > 1:  # The first candidate is what the row would get alone.
        others = [fold(fold(keys, "candidate"), number) for number in range(1, count)]
        keys = jnp.stack([keys, *others], axis=1).ravel()
    state, records = _loop(sampler, keys, record)
    output = sampler.finish(state)
    if count == 1:
        return output, records
    chosen = jnp.arange(0, len(keys), count) + mbr.choose(output.tokens, count)
    output = jax.tree.map(lambda x: x[chosen], output)
    records = jax.tree.map(lambda x: x[:, chosen], records)
    return output, records
