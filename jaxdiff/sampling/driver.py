"""The one loop that runs every method's sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.sampling import mbr
from jaxdiff.types import Keys, Output, Sampler, Tokens
from jaxdiff.utils.randomness import fold


class Sampled(NamedTuple):
    """The outputs, and how they came about."""

    output: Output
    passes: Int[Array, "batch"]  # the steps that each row took until it was done
    drafts: Tokens | None  # that each step began with, on a new first axis


def run(sampler: Sampler, keys: Keys) -> Output:
    """Samples a text for each key. Of several candidates, it keeps the one that MBR chooses."""
    return sample(sampler, keys).output


def run_recorded(sampler: Sampler, keys: Keys) -> tuple[Output, Tokens]:
    """Also the draft that each step began with, on a new first axis."""
    output, _, drafts = sample(sampler, keys, records=True)
    assert drafts is not None
    return output, drafts


def sample(sampler: Sampler, keys: Keys, records: bool = False) -> Sampled:
    """`run`, with the count of passes and, if it `records`, the drafts."""
    count = sampler.candidates
    if count > 1:  # The first candidate is what the row would get alone.
        others = [fold(fold(keys, "candidate"), number) for number in range(1, count)]
        keys = jnp.stack([keys, *others], axis=1).ravel()
    draft = sampler.draft or (lambda state: sampler.finish(state).tokens)
    state, passes, drafts = _loop(sampler, keys, draft if records else lambda _: None)
    output = sampler.finish(state)
    if count == 1:
        return Sampled(output, passes, drafts)
    chosen = jnp.arange(0, len(keys), count) + mbr.choose(output.tokens, count)
    output = jax.tree.map(lambda x: x[chosen], output)
    drafts = jax.tree.map(lambda x: x[:, chosen], drafts)
    return Sampled(output, passes.reshape(-1, count).max(axis=1), drafts)


class _Carry(NamedTuple):
    taken: Int[Array, ""]
    state: Any
    passes: Int[Array, "batch"]
    records: Any


def _loop(sampler: Sampler, keys: Keys, record: Callable[[Any], Any]) -> tuple[Any, Array, Any]:
    """The last state, each row's passes, and a record for each step.

    A GPU waits for the host only to ask whether all rows are done.
    """

    def advance(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
        step_keys = keys if sampler.same_keys else fold(keys, index)
        return sampler.step(state, index, step_keys), record(state)

    state = sampler.init()
    done = sampler.done
    if done is None:
        state, records = jax.lax.scan(advance, state, jnp.arange(sampler.steps))
        return state, jnp.full(len(keys), sampler.steps), records

    def goes_on(carry: _Carry) -> Array:
        return (carry.taken < sampler.steps) & ~done(carry.state).all()

    def advance_and_store(carry: _Carry) -> _Carry:
        state, new = advance(carry.state, carry.taken)
        records = jax.tree.map(lambda stored, x: stored.at[carry.taken].set(x), carry.records, new)
        return _Carry(carry.taken + 1, state, carry.passes + ~done(carry.state), records)

    empty = jax.tree.map(lambda x: jnp.zeros((sampler.steps, *x.shape), x.dtype), record(state))
    start = _Carry(jnp.int32(0), state, jnp.zeros(len(keys), jnp.int32), empty)
    taken, state, passes, records = jax.lax.while_loop(goes_on, advance_and_store, start)

    def fill_the_rest(stored: Array, last: Array) -> Array:
        was_taken = jnp.arange(sampler.steps) < taken
        return jnp.where(was_taken.reshape(-1, *[1] * last.ndim), stored, last)

    return state, passes, jax.tree.map(fill_the_rest, records, record(state))
