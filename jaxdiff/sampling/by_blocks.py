"""Unmasks one block after another, and stops at the block that holds the end token.

Each row stands at a block of its own. Revealing one random place a pass is the reverse process in
continuous time (Zheng et al., 2025), so with as many steps as a block has places it is exact.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling.confidence import Scores, UnmaskingOptions, ranking_noise
from jaxdiff.sampling.forms import FormHead, so_far
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import (
    Cache,
    Canvas,
    Count,
    Head,
    Hidden,
    Keys,
    Output,
    Places,
    Sampler,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import fold, uniform

Counts = Int[Array, "batch"]


class Process(NamedTuple):
    """What stays the same from pass to pass."""

    task: Task
    size: int  # of a block
    passes: Count  # the most that a block takes
    read: Callable[[Canvas, Counts, Cache], tuple[Hidden, Cache]]  # a block of each row
    head: FormHead
    choice: TokenChoice
    options: UnmaskingOptions


class State(NamedTuple):
    """The canvas is a whole number of blocks, and filled up to each row's `block`."""

    canvas: Canvas
    block: Counts
    taken: Counts  # passes at that block
    done: Bool[Array, "batch"]
    cache: Cache


def sampler(
    process: Process,
    given: Canvas,
    read_output: Callable[[Canvas], Output],
    start_cache: Callable[[int], Cache],
) -> Sampler:
    """Fills the masks of `given`. `start_cache` gives an empty cache with so many slots."""
    mask = process.task.vocabulary.mask_id
    rows, width = given.shape

    def init() -> State:
        zeros = jnp.zeros(rows, jnp.int32)
        return State(given, zeros, zeros, zeros > 0, start_cache(width + 1))

    def read(canvas: Canvas) -> Output:
        return read_output(canvas[:, : process.task.room + 1])

    return Sampler(
        steps=width // process.size * process.passes,
        init=init,
        step=functools.partial(step, process),
        finish=lambda state: read(state.canvas),
        done=lambda state: state.done,
        draft=functools.partial(draft, process),
        candidates=process.options.candidates,
        so_far=lambda state: so_far(read, state.canvas, state.canvas != mask, mask),
    )


def step(process: Process, state: State, _: Int[Array, ""], keys: Keys) -> State:
    """Reveals ⌈masks / passes left⌉ places of each row's block, and moves on if none is left."""
    task, size, passes, read, head, choice, options = process
    start = size * state.block
    places = start[:, None] + jnp.arange(size)
    block = jnp.take_along_axis(state.canvas, places, axis=1)
    wanted = to_fill(task, block, places) & ~state.done[:, None]
    count = ceil_divide(wanted.sum(axis=1), passes - state.taken)
    hidden, cache = read(state.canvas, state.block, state.cache)

    def with_confidence(places: Places, head: Head) -> tuple[Canvas, Scores]:
        return choice.choose_with_confidence(fold(keys, "token"), places, hidden, head)

    def tokens_alone(places: Places, head: Head) -> Canvas:
        return choice.choose_where(fold(keys, "token"), places, hidden, head)

    if options.sampler == "confidence":
        tokens, confidence = head.at(places).apply(wanted, with_confidence)
        noise = ranking_noise(fold(keys, "order"), size, options.candidates)
        is_sure = jnp.minimum(confidence, 0) > jnp.log(options.threshold)
        revealed = best_places(confidence + noise, wanted, count) | (wanted & is_sure)
    else:
        revealed = best_places(uniform(fold(keys, "order"), size), wanted, count)
        tokens = head.at(places).apply(revealed, tokens_alone)
    block = jnp.where(revealed, tokens, block)

    is_whole = ~to_fill(task, block, places).any(axis=1)
    is_last = token_rows.has_end(block, task.vocabulary) | (start + size > task.room)
    return State(
        canvas=write_rows(state.canvas, block, start, axis=1),
        block=state.block + (is_whole & ~is_last),
        taken=jnp.where(is_whole, 0, state.taken + 1),
        done=is_whole & is_last,
        cache=cache,
    )


def to_fill(task: Task, block: Canvas, places: Int[Array, "batch size"]) -> Places:
    """The masks that may yet be text: those on the canvas, with no end token before them."""
    vocabulary = task.vocabulary
    is_masked = block == vocabulary.mask_id
    return is_masked & token_rows.before_end(block, vocabulary) & (places <= task.room)


def best_places(scores: Scores, among: Places, count: Counts) -> Places:
    """The `count` places of `among` that score highest."""
    ranks = jnp.where(among, -scores, jnp.inf).argsort(axis=1).argsort(axis=1)
    return among & (ranks < count[:, None])


def draft(process: Process, state: State) -> Tokens:
    """For replays: the canvas up to the end of each row's block."""
    width = process.task.room + 1
    length = jnp.minimum(process.size * (state.block + 1), width)
    return Tokens(state.canvas[:, :width], length)
