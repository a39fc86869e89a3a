"""Work for only some rows or positions. Each device picks among its own, so that none has to move."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff import sharding
from jaxdiff.ops import vocabulary_head
from jaxdiff.types import Head, Hidden, Keys, Memory, Network, Tokens

T = TypeVar("T")

_SIZES = 16  # of the vocabulary projection that `project_where` compiles
_LARGE_VOCABULARY = 1024  # below it, the projection is not worth more than one


def decode_rows(
    wanted: Bool[Array, "batch"] | None,
    net: Network,
    memory: Memory,
    tokens: Tokens,
    time: Float[Array, "batch"] | None = None,
    dropout: Keys | None = None,
) -> Hidden:
    """`net.decode`, a few rows at a time until the wanted ones are done. Unless all are wanted, it has no gradient.

    The result means nothing in the other rows.
    """
    inputs = memory, tokens, time, dropout
    if wanted is None:
        return net.decode(*inputs)
    devices = math.gcd(len(wanted), jax.device_count())
    own = len(wanted) // devices
    few = min(own, -(-sharding.busy_positions() // tokens.ids.shape[1]))
    order = jnp.argsort(~wanted.reshape(devices, own), axis=1, stable=True)

    def picks_of(index: Array) -> Int[Array, "devices few"]:
        return jax.lax.dynamic_slice_in_dim(order, index * few, few, axis=1)

    @functools.partial(jax.jit, inline=True)  # so that asking for its shape traces it once
    def decode(index: Array) -> Float[Array, "devices few length width"]:
        def take(x: Any) -> Any:
            picked = jax.vmap(lambda rows, picks: rows[picks])(x.reshape(devices, own, *x.shape[1:]), picks_of(index))
            return picked.reshape(devices * few, *x.shape[1:])

        hidden = jax.lax.stop_gradient(net.decode(*(inputs if few == own else jax.tree.map(take, inputs))))
        return hidden.reshape(devices, few, *hidden.shape[1:])

    def visit(index: Array, hidden: Array) -> Array:
        new = decode(jnp.asarray(index, jnp.int32))
        if few == own:
            return new
        return jax.vmap(lambda rows, picks, new: rows.at[picks].set(new))(hidden, picks_of(index), new)

    like, rounds = decode.eval_shape(jnp.int32(0)), -(-wanted.reshape(devices, own).sum(axis=1).max() // few)
    hidden = jax.lax.fori_loop(0, rounds, visit, jnp.zeros((devices, own, *like.shape[2:]), like.dtype))
    return jax.lax.collapse(hidden, 0, 2)


def argmax_where(wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head) -> Int[Array, "batch length"]:
    return project_where(vocabulary_head.argmax, wanted, hidden, head)


def project_where(
    project: Callable[[Hidden, Head], T], wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
) -> T:
    """One projection, of the smallest size that takes in the wanted positions. Elsewhere the result means nothing."""
    devices = math.gcd(len(wanted), jax.device_count())
    flags, states = wanted.reshape(devices, -1), hidden.reshape(devices, -1, hidden.shape[-1])
    order, total = jnp.argsort(~flags, axis=1, stable=True), flags.shape[1]
    stride = max(sharding.busy_positions() // 8, -(-total // _SIZES)) if head.bias.size >= _LARGE_VOCABULARY else total
    like = jax.eval_shape(project, states, head)

    def first(count: int) -> T:
        zeros, places = jax.tree.map(jnp.zeros_like, like), order[:, :count]
        if not count:
            return zeros
        found = project(jnp.take_along_axis(states, places[..., None], axis=1), head)
        return jax.tree.map(lambda x, new: jnp.put_along_axis(x, places, new, axis=1, inplace=False), zeros, found)

    branches = [functools.partial(first, count) for count in range(0, total + stride, stride)]
    results = jax.lax.switch(-(-flags.sum(axis=1).max() // stride), branches)
    return jax.tree.map(lambda x: x.reshape(wanted.shape), results)


def choose_where(
    wanted: Bool[Array, "batch length"],
    hidden: Hidden,
    choose: Callable[[Float[Array, "batch width"], Int[Array, "batch"]], Int[Array, "batch"]],
) -> Int[Array, "batch length"]:
    """Calls `choose(states, positions)` on a position of each row, until every wanted one has its token.

    Elsewhere the result means nothing.
    """
    order = jnp.argsort(~wanted, axis=1, stable=True)

    def visit(index: Array, chosen: Array) -> Array:
        positions = jax.lax.dynamic_slice_in_dim(order, index, 1, axis=1)
        tokens = choose(jnp.take_along_axis(hidden, positions[..., None], axis=1)[:, 0], positions[:, 0])
        return jnp.put_along_axis(chosen, positions, tokens[:, None], axis=1, inplace=False)

    return jax.lax.fori_loop(0, wanted.sum(axis=1).max(), visit, jnp.zeros(wanted.shape, jnp.int32))
