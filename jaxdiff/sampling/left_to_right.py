"""Ancestral sampling from left to right, y_i ~ p(· | y_<i), with a key-value cache."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Cache, Head, Keys, Memory, Network, Sampler, Task
from jaxdiff.utils import token_rows


class Decoding(NamedTuple):
    """What stays the same from step to step. The decoder reads its start token, `<s>` and y."""

    task: Task
    net: Network
    memory: Memory
    head: Head
    rows: int
    num_steps: int


class State(NamedTuple):
    """The cache holds all but the last of the tokens so far."""

    ids: Int[Array, "batch steps+1"]  # from <s> on
    cache: Cache


def sampler(decoding: Decoding, choice: TokenChoice) -> Sampler:
    """Stops once every row has its `</s>`."""
    vocabulary = decoding.task.vocabulary
    return Sampler(
        steps=decoding.num_steps,
        init=functools.partial(init, decoding),
        step=functools.partial(step, decoding, choice),
        finish=lambda state: token_rows.read_output(state.ids, vocabulary),
        done=lambda state: token_rows.has_end(state.ids, vocabulary),
    )


def init(decoding: Decoding) -> State:
    """`<s>` is given, and not predicted."""
    ids = jnp.full((decoding.rows, decoding.num_steps + 1), decoding.task.vocabulary.bos, jnp.int32)
    return State(ids, first_cache(decoding))


def step(
    decoding: Decoding, choice: TokenChoice, state: State, index: Int[Array, ""], keys: Keys
) -> State:
    """Reads token `index`, and chooses the one after it."""
    hidden, cache = decoding.net.extend(
        decoding.memory, state.cache, state.ids[:, index], index + 1
    )
    token = choice.choose(keys, hidden, decoding.head)
    return State(state.ids.at[:, index + 1].set(token), cache)


def first_cache(decoding: Decoding) -> Cache:
    """The cache once the decoder's start token has been read."""
    empty = decoding.net.start_cache(decoding.memory, decoding.num_steps + 1)
    start = jnp.full(decoding.rows, decoding.task.decoder_start)
    _, cache = decoding.net.extend(decoding.memory, empty, start, jnp.int32(0))
    return cache
