"""The one loop that runs every sampler."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.sampling import mbr
from jaxdiff.types import Count, Keys, Output, Sampler, Tokens
from jaxdiff.utils.randomness import fold, varied

Flags = Bool[Array, "batch"]
NO_LIMIT = 2**31 - 1


class Loop(NamedTuple):
    """A sampler's state. With several candidates it has that many rows for each prompt."""

    state: Any
    passes: Int[Array, "rows"]  # the steps that each row has taken


class Progress(NamedTuple):
    """Where each prompt stands."""

    output: Output  # final once it has `stopped`
    passes: Int[Array, "batch"]
    stopped: Flags  # it is done, or out of steps
    wants_steps: Flags  # the sampler can be done early, and is not
    text: Tokens  # as a stream shows it
    settled: Int[Array, "batch"]  # how many of that text's first tokens are final
    previews: Tokens  # of each candidate, on the second axis
    chosen: Int[Array, "batch"]  # the candidate that is the `output`
    log_probabilities: Float[Array, "batch length"] | None  # of the tokens of `output`


def run(sampler: Sampler, keys: Keys) -> Output:
    """Samples a text for each key. Of several candidates, it keeps the one that MBR chooses."""
    loop = start(sampler, len(keys))
    if _waiting(sampler, loop) is None:
        return progress(sampler, advance(sampler, keys, loop)).output
    loop = jax.lax.while_loop(
        lambda loop: ~_status(sampler, loop)[1].all(),
        functools.partial(advance, sampler, keys),
        loop,
    )
    return progress(sampler, loop).output


def run_recorded(sampler: Sampler, keys: Keys) -> tuple[Output, Tokens]:
    """Returns what `run` does, and the preview before each step, on a new first axis."""

    def take_step(loop: Loop, _: None) -> tuple[Loop, Tokens]:
        return advance(sampler, keys, loop, most_steps=1), progress(sampler, loop).previews

    loop, previews = jax.lax.scan(take_step, start(sampler, len(keys)), length=int(sampler.steps))
    last = progress(sampler, loop)
    return last.output, jax.tree.map(lambda x: x[:, jnp.arange(len(keys)), last.chosen], previews)


def start(sampler: Sampler, batch: int) -> Loop:
    """Returns the loop before its first step, for so many prompts."""
    return Loop(sampler.init(), jnp.zeros(batch * sampler.candidates, jnp.int32))


def advance(
    sampler: Sampler,
    keys: Keys,
    loop: Loop,
    *,
    wanted: Flags | bool = True,
    until_any: Bool[Array, ""] | bool = False,
    most_steps: Count = NO_LIMIT,
    by_row: bool = False,
    may_step: Callable[[Array], Bool[Array, ""] | bool] = lambda taken: True,
) -> Loop:
    """Takes steps until all `wanted` prompts have stopped, or with `until_any` until one has.

    With `by_row` the rows may be at different steps. It then also returns once a prompt is out of
    steps, since another step would change its text. It returns too when all rows wait for
    `sampler.refresh`, with which the next call begins, so that a GPU meets no branch in the loop.
    `may_step` is asked before each step, with the number taken.
    """
    keys = varied(keys, "candidate", sampler.candidates)

    def goes_on(carry: tuple[Array, Loop]) -> Bool[Array, ""]:
        taken, loop = carry
        done, stopped = (_for_all_candidates(sampler, x) for x in _status(sampler, loop))
        must_be_read = wanted & stopped & (until_any | ~done)
        has_time = (taken < most_steps) & may_step(taken)
        return (wanted & ~stopped).any() & ~must_be_read.any() & has_time

    def can_step(loop: Loop) -> Bool[Array, ""]:
        """Returns whether any row that is still being written does not wait."""
        waiting = _waiting(sampler, loop)
        if waiting is None:
            return jnp.bool_(True)
        is_idle = _for_all_candidates(sampler, waiting | _status(sampler, loop)[1])
        return (wanted & ~is_idle).any()

    def take(step: Callable[..., Any], carry: tuple[Array, Loop]) -> tuple[Array, Loop]:
        taken, loop = carry
        index = loop.passes[:, None] if by_row else loop.passes.max()
        step_keys = keys if sampler.same_keys else fold(keys, index)
        _, is_idle = _status(sampler, loop)
        waiting = _waiting(sampler, loop)
        if waiting is not None and step is sampler.step:
            is_idle |= waiting
        return taken + 1, Loop(step(loop.state, index, step_keys), loop.passes + ~is_idle)

    if sampler.abandon and wanted is not True:
        unwanted = jnp.repeat(jnp.logical_not(wanted), sampler.candidates)
        loop = loop._replace(state=sampler.abandon(loop.state, unwanted))
    carry = jnp.int32(0), loop
    if sampler.refresh and _waiting(sampler, loop) is not None:
        is_due = goes_on(carry) & ~can_step(loop)
        carry = jax.lax.cond(is_due, functools.partial(take, sampler.refresh), lambda x: x, carry)
    return jax.lax.while_loop(
        lambda carry: goes_on(carry) & can_step(carry[1]),
        functools.partial(take, sampler.step),
        carry,
    )[1]


def progress(sampler: Sampler, loop: Loop) -> Progress:
    """Returns each prompt's progress. Of several candidates, a stream shows the first."""
    count = sampler.candidates
    output = sampler.finish(loop.state)
    text = output.tokens
    settled = jnp.zeros_like(text.length)
    previews = sampler.draft(loop.state) if sampler.draft else text
    chosen = mbr.choose(text, count) if count > 1 else settled
    if sampler.so_far and count == 1:
        text, settled = sampler.so_far(loop.state)
    first = count * jnp.arange(len(chosen))
    done, stopped = (_for_all_candidates(sampler, x) for x in _status(sampler, loop))
    can_be_done = sampler.done is not None and sampler.done(loop.state) is not None
    scores = sampler.log_probabilities(loop.state) if sampler.log_probabilities else None
    return Progress(
        output=jax.tree.map(lambda x: x[first + chosen], output),
        passes=loop.passes.reshape(-1, count).max(axis=1),
        stopped=stopped,
        wants_steps=can_be_done & ~done,
        text=jax.tree.map(lambda x: x[first], text),
        settled=settled[first],
        previews=jax.tree.map(lambda x: x.reshape(len(first), count, *x.shape[1:]), previews),
        chosen=chosen,
        log_probabilities=None if scores is None else scores[first + chosen],
    )


def _status(sampler: Sampler, loop: Loop) -> tuple[Bool[Array, "rows"], Bool[Array, "rows"]]:
    """Returns which rows are done, and which are done or out of steps."""
    flags = sampler.done(loop.state) if sampler.done else None
    done = jnp.broadcast_to(False if flags is None else flags, loop.passes.shape)
    return done, done | (loop.passes >= jnp.ravel(sampler.steps))


def _waiting(sampler: Sampler, loop: Loop) -> Bool[Array, "rows"] | None:
    return sampler.waits(loop.state) if sampler.waits else None


def _for_all_candidates(sampler: Sampler, flags: Bool[Array, "rows"]) -> Flags:
    return flags.reshape(-1, sampler.candidates).all(axis=1)
