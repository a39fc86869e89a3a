"""Work for only some rows or positions.

How much work there is depends on the data. A GPU would have to stop and tell the host, so there
nothing is skipped.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.ops import tuned, vocabulary_head
from jaxdiff.types import Head, Hidden, Keys, Memory, Network, Tokens
from jaxdiff.utils.integers import ceil_divide

T = TypeVar("T")
Wanted = Bool[Array, "batch length"]
Ids = Int[Array, "batch length"]

_MOST_SIZES = 16  # of the vocabulary projection that `project_where` compiles
_LARGE_VOCABULARY = 1024  # below it, the projection is not worth more than one size


def can_skip() -> bool:
    """Returns whether the devices that are being compiled for can branch cheaply."""
    return not sharding.on_gpu()


def only_if(needed: Bool[Array, ""], compute: Callable[[], T]) -> T:
    """Returns `compute()`. Unless it is `needed`, the result may be zeros."""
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
    """Returns `net.decode`, a few rows at a time until the wanted ones are done.

    The result means nothing in the other rows. It has a gradient only if `wanted` is None, for all.
    """
    inputs = memory, tokens, time, dropout
    if wanted is None:
        return net.decode(*inputs)
    return read_rows(wanted, net.decode, inputs, tokens.ids.shape[1])


def read_rows(
    wanted: Bool[Array, "batch"], read: Callable[..., Hidden], inputs: tuple[Any, ...], length: int
) -> Hidden:
    """Returns `read(*inputs)` in the wanted rows of `length` positions, without a gradient."""
    if not can_skip():
        return jax.lax.stop_gradient(read(*inputs))

    batch = len(wanted)
    at_a_time = min(batch, ceil_divide(tuned.busy_positions(), length))
    takes_all = at_a_time == batch
    order = _wanted_first(wanted)

    def rows_of(turn: Int[Array, ""]) -> Int[Array, "rows"]:
        return jax.lax.dynamic_slice_in_dim(order, turn * at_a_time, at_a_time)

    @functools.partial(jax.jit, inline=True)  # so that asking for its shape traces it once
    def decode(turn: Int[Array, ""]) -> Float[Array, "rows length width"]:
        picked = inputs if takes_all else jax.tree.map(lambda x: x[rows_of(turn)], inputs)
        return jax.lax.stop_gradient(read(*picked))

    def fill_in(turn: Int[Array, ""], hidden: Hidden) -> Hidden:
        new = decode(jnp.asarray(turn, jnp.int32))
        return new if takes_all else hidden.at[rows_of(turn)].set(new)

    like = decode.eval_shape(jnp.int32(0))
    empty = jnp.zeros((batch, *like.shape[1:]), like.dtype)
    turns = ceil_divide(wanted.sum(), at_a_time)
    return jax.lax.fori_loop(0, turns, fill_in, empty)


def copy_rows(tree: T, source: Int[Array, "batch"]) -> T:
    """Returns x[source] for each array x, copying in place only the rows that change.

    A row that is another's source must be its own too.
    """
    if not can_skip():
        return jax.tree.map(lambda x: x[source], tree)
    changes = source != jnp.arange(len(source))
    order = _wanted_first(changes)

    def copy(turn: Int[Array, ""], tree: T) -> T:
        row = order[turn]
        # The barrier ends the reading before the writing, or XLA would copy each whole array.
        tree, new = jax.lax.optimization_barrier(
            (tree, jax.tree.map(lambda x: x[source[row]], tree))
        )
        return jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_index_in_dim(x, y, row, 0), tree, new
        )

    return jax.lax.fori_loop(0, changes.sum(), copy, tree)


def argmax_where(wanted: Wanted, hidden: Hidden, head: Head) -> Ids:
    """Returns the likeliest token at the wanted positions. Elsewhere the result means nothing."""
    return project_where(vocabulary_head.argmax, wanted, hidden, head)


def project_where(
    project: Callable[[Hidden, Head], T], wanted: Wanted, hidden: Hidden, head: Head
) -> T:
    """Runs `project` at the smallest of a few compiled sizes that holds the wanted positions.

    It must give a number, or a tree of numbers, for each position. Elsewhere they mean nothing.
    """
    if not can_skip():
        return project(hidden, head)
    in_one_row = hidden.reshape(1, wanted.size, -1)
    order = _wanted_first(wanted.ravel())
    like = jax.eval_shape(project, in_one_row, head)

    def project_first(count: int) -> T:
        zeros = jax.tree.map(jnp.zeros_like, like)
        if not count:
            return zeros
        places = order[:count]
        projected = project(in_one_row[:, places], head)
        return jax.tree.map(lambda x, new: x.at[:, places].set(new), zeros, projected)

    stride = _projection_stride(wanted.size, head.bias.size)
    sizes = range(0, wanted.size + stride, stride)
    branches = [functools.partial(project_first, size) for size in sizes]
    results = jax.lax.switch(ceil_divide(wanted.sum(), stride), branches)
    return jax.tree.map(lambda x: x.reshape(wanted.shape), results)


def choose_where(
    wanted: Wanted,
    hidden: Hidden,
    choose: Callable[[Float[Array, "batch width"], Int[Array, "batch"]], Int[Array, "batch"]],
) -> Ids:
    """Calls `choose(states, positions)` on a position of each row, until all wanted have a token.

    Elsewhere the result means nothing.
    """
    batch, length = wanted.shape
    if not can_skip():
        by_position = hidden.swapaxes(0, 1)
        columns = by_position, jnp.broadcast_to(jnp.arange(length), wanted.shape).T
        at_a_time = ceil_divide(tuned.busy_positions(), batch)
        return jax.lax.map(lambda column: choose(*column), columns, batch_size=at_a_time).T
    order = _wanted_first(wanted)

    def fill_in(turn: Int[Array, ""], chosen: Ids) -> Ids:
        positions = jax.lax.dynamic_slice_in_dim(order, turn, 1, axis=1)
        states = jnp.take_along_axis(hidden, positions[..., None], axis=1)
        tokens = choose(states[:, 0], positions[:, 0])
        return jnp.put_along_axis(chosen, positions, tokens[:, None], axis=1, inplace=False)

    turns = wanted.sum(axis=1).max()
    return jax.lax.fori_loop(0, turns, fill_in, jnp.zeros(wanted.shape, jnp.int32))


def map_where(
    wanted: Wanted, compute: Callable[[Int[Array, "few"], Int[Array, "few"]], T], per_row: int = 0
) -> T:
    """Calls `compute(rows, positions)` on a few places at a time, until the wanted ones are done.

    It gives a number for each place, or a tree of such. Elsewhere the result means nothing.
    `per_row` says about how many are wanted, if they are very few.
    """
    few = min(wanted.size, tuned.busy_positions() // 4)
    if per_row and can_skip():
        few = min(wanted.size, per_row * len(wanted))
    order = _wanted_first(wanted.ravel())

    @functools.partial(jax.jit, inline=True)  # so that asking for its shapes traces it once
    def compute_turn(turn: Int[Array, ""]) -> tuple[tuple[Array, Array], T]:
        places = jnp.divmod(jax.lax.dynamic_slice_in_dim(order, turn * few, few), wanted.shape[1])
        return places, compute(*places)

    def fill_in(turn: Int[Array, ""], results: T) -> T:
        places, new = compute_turn(jnp.asarray(turn, jnp.int32))
        return jax.tree.map(lambda old, x: old.at[places].set(x), results, new)

    _, like = compute_turn.eval_shape(jnp.int32(0))
    empty = jax.tree.map(lambda x: jnp.zeros(wanted.shape, x.dtype), like)
    turns = ceil_divide(wanted.sum(), few) if can_skip() else ceil_divide(wanted.size, few)
    return jax.lax.fori_loop(0, turns, fill_in, empty)


def choose_while_equal(
    choose: Callable[[Int[Array, ""]], tuple[Int[Array, "batch"], Float[Array, "batch"]]],
    drafts: Ids,
) -> tuple[Ids, Float[Array, "batch length"]]:
    """Returns the tokens and scores `choose(column)`, until every row has left its draft.

    After a row's first token that is not its draft, the result means nothing.
    """
    length = drafts.shape[1]
    if not can_skip():
        return jax.vmap(choose, out_axes=1)(jnp.arange(length))

    def goes_on(carry: tuple[Array, Ids, Array]) -> Bool[Array, ""]:
        column, chosen, _ = carry
        return (column < length) & (chosen == drafts).all(axis=1).any()

    def fill_in(carry: tuple[Array, Ids, Array]) -> tuple[Array, Ids, Array]:
        column, chosen, scores = carry
        token, score = choose(column)
        return column + 1, chosen.at[:, column].set(token), scores.at[:, column].set(score)

    start = jnp.int32(0), drafts, jnp.zeros(drafts.shape)
    return jax.lax.while_loop(goes_on, fill_in, start)[1:]


def _wanted_first(wanted: Bool[Array, "... items"]) -> Int[Array, "... items"]:
    """Returns the indices along the last axis, with those of the wanted items first."""
    return jnp.argsort(~wanted, stable=True)


def _projection_stride(positions: int, vocabulary: int) -> int:
    """Returns by how many positions one compiled size exceeds the one before."""
    if vocabulary < _LARGE_VOCABULARY:
        return positions
    return max(tuned.busy_positions() // 8, ceil_divide(positions, _MOST_SIZES))
