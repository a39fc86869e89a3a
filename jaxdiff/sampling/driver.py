"""The one loop that runs every method's sampler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.sampling import mbr
from jaxdiff.types import Keys, Output, Sampler, Tokens
from jaxdiff.utils.randomness import fold, varied


class Sampled(NamedTuple):
    """The outputs, and how they came about."""

    output: Output
    passes: Int[Array, "batch"]  # the steps that each row took until it was done
    drafts: Tokens | None  # that each step began with, on a new first axis


class Progress(NamedTuple):
    """Where a sampler stands after a step."""

    text: Tokens
    settled: Int[Array, "batch"]  # how many of its first tokens will stay as they are
    output: Output  # if this step was the last
    goes_on: Bool[Array, ""]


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
    keys = candidate_keys(sampler, keys)
    draft = sampler.draft or (lambda state: sampler.finish(state).tokens)
    state, passes, drafts = _loop(sampler, keys, draft if records else None)
    return _conclude(sampler, state, passes, drafts)


def candidate_keys(sampler: Sampler, keys: Keys) -> Keys:
    """A key for each row of the state."""
    return varied(keys, "candidate", sampler.candidates)


def advance(sampler: Sampler, keys: Keys, state: Any, index: Int[Array, ""]) -> Any:
    """The state after step `index`. `keys` are the `candidate_keys`."""
    return sampler.step(state, index, keys if sampler.same_keys else fold(keys, index))


def goes_on(sampler: Sampler, state: Any, taken: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether there is a step left, and a row that needs it."""
    return (taken < sampler.steps) & ~_done(sampler, state).all()


def progress(sampler: Sampler, state: Any, taken: Int[Array, ""]) -> Progress:
    """Of several candidates the first is shown, and nothing is settled until one is chosen."""
    count = sampler.candidates
    text = sampler.finish(state).tokens
    settled = jnp.zeros_like(text.length)
    output = _conclude(sampler, state, settled, None).output
    if sampler.so_far and count == 1:
        text, settled = sampler.so_far(state)
    text, settled = jax.tree.map(lambda x: x[::count], (text, settled))
    return Progress(text, settled, output, goes_on(sampler, state, taken))


def _conclude(sampler: Sampler, state: Any, passes: Array, drafts: Tokens | None) -> Sampled:
    count = sampler.candidates
    output = sampler.finish(state)
    if count == 1:
        return Sampled(output, passes, drafts)
    chosen = jnp.arange(0, len(passes), count) + mbr.choose(output.tokens, count)
    output = jax.tree.map(lambda x: x[chosen], output)
    drafts = jax.tree.map(lambda x: x[:, chosen], drafts)
    return Sampled(output, passes.reshape(-1, count).max(axis=1), drafts)


def _done(sampler: Sampler, state: Any) -> Bool[Array, "#batch"]:
    return sampler.done(state) if sampler.done else jnp.zeros(1, bool)


class _Carry(NamedTuple):
    taken: Int[Array, ""]
    state: Any
    passes: Int[Array, "batch"]
    records: Any


def _loop(
    sampler: Sampler, keys: Keys, draft: Callable[[Any], Tokens] | None
) -> tuple[Any, Array, Any]:
    """The last state, each row's passes, and any `draft` for each step.

    Drafts need a number of steps that is known when compiling. A GPU waits for the host only to ask
    whether to go on.
    """

    def record(state: Any) -> Tokens | None:
        return draft(state) if draft else None

    def take_step(carry: _Carry) -> _Carry:
        taken, state, passes, records = carry
        records = jax.tree.map(lambda stored, x: stored.at[taken].set(x), records, record(state))
        passes += ~_done(sampler, state)
        return _Carry(taken + 1, advance(sampler, keys, state, taken), passes, records)

    state = sampler.init()
    empty = jax.tree.map(lambda x: jnp.zeros((sampler.steps, *x.shape), x.dtype), record(state))
    start = _Carry(jnp.int32(0), state, jnp.zeros(len(keys), jnp.int32), empty)
    taken, state, passes, records = jax.lax.while_loop(
        lambda carry: goes_on(sampler, carry.state, carry.taken), take_step, start
    )

    def fill_the_rest(stored: Array, last: Array) -> Array:
        was_taken = jnp.arange(sampler.steps) < taken
        return jnp.where(was_taken.reshape(-1, *[1] * last.ndim), stored, last)

    return state, passes, jax.tree.map(fill_the_rest, records, record(state))
