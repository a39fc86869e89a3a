"""Work for only some rows or positions.

How much work there is depends on the data. A GPU would have to stop and tell the host, so there nothing is skipped.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.ops import vocabulary_head
from jaxdiff.types import Head, Hidden, Keys, Memory, Network, Tokens

T = TypeVar("T")

_SIZES = 16  # of the vocabulary projection that `project_where` compiles
_LARGE_VOCABULARY = 1024  # below it, the projection is not worth more than one


def can_skip() -> bool:
    return not sharding.on_gpu()


def only_if(needed: Bool[Array, ""], compute: Callable[[], T]) -> T:
    """`compute()`. Unless it is `needed`, the result means nothing."""
    if not can_skip():
        return compute()
    traced = jax.jit(compute, inline=True)  # so that asking for its shapes traces it once
    return jax.lax.cond(needed, traced, lambda: jax.tree.map(jnp.zeros_like, traced.eval_shape()))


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
    if not can_skip():
        return jax.lax.stop_gradient(net.decode(*inputs))
    few = min(len(wanted), -(-sharding.busy_positions() // tokens.ids.shape[1]))
    takes_all = few == len(wanted)
    order = jnp.argsort(~wanted, stable=True)

    def picks_of(index: Array) -> Int[Array, "few"]:
        return jax.lax.dynamic_slice_in_dim(order, index * few, few)

    @functools.partial(jax.jit, inline=True)  # so that asking for its shape traces it once
    def decode(index: Array) -> Float[Array, "few length width"]:
        picked = inputs if takes_all else jax.tree.map(lambda x: x[picks_of(index)], inputs)
        return jax.lax.stop_gradient(net.decode(*picked))

    def visit(index: Array, hidden: Hidden) -> Hidden:
        new = decode(jnp.asarray(index, jnp.int32))
        return new if takes_all else hidden.at[picks_of(index)].set(new)

    like = decode.eval_shape(jnp.int32(0))
    rounds = -(-wanted.sum() // few)
    return jax.lax.fori_loop(0, rounds, visit, jnp.zeros((len(wanted), *like.shape[1:]), like.dtype))


def argmax_where(wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head) -> Int[Array, "batch length"]:
    return project_where(vocabulary_head.argmax, wanted, hidden, head)


def project_where(
    project: Callable[[Hidden, Head], T], wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
) -> T:
    """One projection, of the smallest size that takes in the wanted positions. Elsewhere the result means nothing."""
    if not can_skip():
        return project(hidden, head)
    states = hidden.reshape(1, wanted.size, -1)
    order = jnp.argsort(~wanted.ravel(), stable=True)
    is_large = head.bias.size >= _LARGE_VOCABULARY
    stride = max(sharding.busy_positions() // 8, -(-wanted.size // _SIZES)) if is_large else wanted.size
    like = jax.eval_shape(project, states, head)

    def first(count: int) -> T:
        zeros = jax.tree.map(jnp.zeros_like, like)
        if not count:
            return zeros
        places = order[:count]
        return jax.tree.map(lambda x, new: x.at[:, places].set(new), zeros, project(states[:, places], head))

    branches = [functools.partial(first, count) for count in range(0, wanted.size + stride, stride)]
    results = jax.lax.switch(-(-wanted.sum() // stride), branches)
    return jax.tree.map(lambda x: x.reshape(wanted.shape), results)


def choose_where(
    wanted: Bool[Array, "batch length"],
    hidden: Hidden,
    choose: Callable[[Float[Array, "batch width"], Int[Array, "batch"]], Int[Array, "batch"]],
) -> Int[Array, "batch length"]:
    """Calls `choose(states, positions)` on a position of each row, until every wanted one has its token.

    Elsewhere the result means nothing.
    """
    if not can_skip():
        positions = jnp.broadcast_to(jnp.arange(wanted.shape[1]), wanted.shape)
        at_a_time = -(-sharding.busy_positions() // len(wanted))
        return jax.lax.map(lambda column: choose(*column), (hidden.swapaxes(0, 1), positions.T), batch_size=at_a_time).T
    order = jnp.argsort(~wanted, axis=1, stable=True)

    def visit(index: Array, chosen: Array) -> Array:
        positions = jax.lax.dynamic_slice_in_dim(order, index, 1, axis=1)
        tokens = choose(jnp.take_along_axis(hidden, positions[..., None], axis=1)[:, 0], positions[:, 0])
        return jnp.put_along_axis(chosen, positions, tokens[:, None], axis=1, inplace=False)

    return jax.lax.fori_loop(0, wanted.sum(axis=1).max(), visit, jnp.zeros(wanted.shape, jnp.int32))
