"""Cuts a batch into microbatches of like length, on the device, and sums a function over them.

Each is computed at the narrowest of a few compiled widths that holds it, so that little of the work
goes into padding. The sum does not depend on how the batch is cut.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxdiff.distributed import sharding
from jaxdiff.distributed.sharding import WHOLE
from jaxdiff.types import Batch, Closing, Deleting, Keys, Method, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.integers import ceil_divide

_WIDTH_MULTIPLE = 8
_LEAST_SAVING = 0.05  # of the positions, for one more width to be worth compiling


class Rows(NamedTuple):
    """A batch with its keys."""

    batch: Batch
    keys: Keys
    real: Bool[Array, "batch"]  # False for the rows that only fill it


# From what all microbatches share, such as the weights, and one of them: a tree of arrays.
Compute = Callable[[Any, Task, Rows], Any]


@dataclass(frozen=True)
class LengthBucketer:
    """Sorts rows by their source's length, or with none by how much of the target is read."""

    method: Method
    task: Task
    mesh: Mesh
    per_device: int  # the most rows at a time
    widths: tuple[int, ...] = ()  # narrowest first; a microbatch that fits none keeps the batch's
    by_target: bool = False  # even where there is a source

    def is_by_source(self, batch: Batch) -> bool:
        """Whether it is the sources that are sorted and narrowed."""
        return batch.source.ids.shape[1] > 0 and not self.by_target

    def lengths(self, batch: Batch, keys: Keys) -> Int[Array, "batch"]:
        """What the rows are sorted by."""
        if self.is_by_source(batch) and self.method.needs.edits:  # Its text is as long as either.
            return jnp.maximum(batch.source.length, batch.target.length)
        if self.is_by_source(batch):
            return batch.source.length
        return self.target_lengths(batch.target, keys)

    def target_lengths(self, target: Tokens, keys: Keys) -> Int[Array, "batch"]:
        """How many tokens of each target the network reads, after the noise of these keys."""
        if self.method.needs.closes_gaps:
            assert isinstance(self.method, Closing)
            return self.method.pass_length(self.task, target, keys)
        if isinstance(self.method, Deleting):
            return self.method.delete(self.task, target, keys).remaining.length
        if self.method.needs.full_canvas:
            return token_rows.whole(target.ids).length
        return target.length

    def longest(self, batch: Batch, keys: Keys) -> Int[Array, "microbatch"]:
        """The length of each microbatch's longest row."""
        last_places = self.places(len(keys))[:, -1]
        return self.lengths(batch, keys).sort()[last_places]

    def places(self, batch_size: int) -> Int[np.ndarray, "microbatch row"]:
        """Where each row of each microbatch stands in the sorted batch.

        All microbatches have one size, so the first may begin with fillers, at negative places.
        """
        own_rows = batch_size // self.mesh.size
        count = ceil_divide(own_rows, self.per_device)
        size = ceil_divide(own_rows, count) * self.mesh.size
        fillers = count * size - batch_size
        return np.arange(-fillers, batch_size).reshape(count, size)

    def microbatch_count(self, batch_size: int) -> int:
        """How many a batch is cut into."""
        return len(self.places(batch_size))

    def rows_a_device(self, batch_size: int) -> int:
        """In each microbatch."""
        return self.places(batch_size).shape[1] // self.mesh.size

    def total(
        self, compute: Compute, shared: Any, rows: Rows, splits: tuple[Any, Any] = (WHOLE, WHOLE)
    ) -> Any:
        """The sum of `compute(shared, task, microbatch)` over the microbatches of `rows`.

        Each device sums over its own rows, and the devices then exchange their sums once. All
        take the same widths in turn, so `compute` may gather what `splits` leaves in shards.
        """
        microbatches, ends = self._cut(rows)
        sum_on_a_device = functools.partial(self._sum_on_a_device, compute)
        sums = sharding.on_each_device(
            self.mesh,
            sum_on_a_device,
            (shared, ends),
            microbatches,
            axis=1,
            splits=((splits[0], WHOLE), splits[1]),
        )
        return jax.tree.map(lambda x: x.sum(axis=0), sums)

    def _cut(self, rows: Rows) -> tuple[Rows, list[Int[Array, ""]]]:
        """The microbatches on a new first axis, shortest first, and how many fit each width."""
        places = self.places(len(rows.keys))
        if len(places) == 1 and not self.widths:
            return jax.tree.map(lambda x: x[None], rows), []
        lengths = self.lengths(rows.batch, rows.keys)
        order = lengths.argsort(stable=True)[np.maximum(places, 0)]
        microbatches = jax.tree.map(lambda x: x[order], rows)
        microbatches = microbatches._replace(real=microbatches.real & (places >= 0))
        longest = lengths[order[:, -1]]
        return microbatches, [(longest <= width).sum() for width in self.widths]

    def _sum_on_a_device(
        self, compute: Compute, common: tuple[Any, list[Array]], microbatches: Rows
    ) -> Any:
        """One loop for each width, over the microbatches that are too long for the one before."""
        shared, ends = common
        count = len(microbatches.real)
        widths = [*self.widths, None]

        # Compiled inline, so that asking for its shapes traces it once.
        @functools.partial(jax.jit, static_argnums=0, inline=True)
        def compute_at(width: int | None, index: Int[Array, ""]) -> Any:
            microbatch = jax.tree.map(lambda x: x[index], microbatches)
            return compute(shared, *self._narrowed(microbatch, width))

        def add(width: int | None, index: Int[Array, ""], total: Any) -> Any:
            return jax.tree.map(jnp.add, total, compute_at(width, jnp.asarray(index, jnp.int32)))

        if count == 1:
            # A loop would not depend on its index, so XLA would hoist it and compute every width.
            too_narrow = len(self.widths) - sum(ends)
            branches = [functools.partial(compute_at, width) for width in widths]
            return jax.lax.switch(too_narrow, branches, jnp.int32(0))
        shapes = compute_at.eval_shape(None, jnp.int32(0))
        total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        for width, start, end in zip(widths, [0, *ends], [*ends, count], strict=True):
            total = jax.lax.fori_loop(start, end, functools.partial(add, width), total)
        return total

    def _narrowed(self, rows: Rows, width: int | None) -> tuple[Task, Rows]:
        """Drops the columns past `width` from whatever the rows were sorted by."""
        source, target, is_cut = rows.batch
        if width is None:
            return self.task, rows
        if self.is_by_source(rows.batch):
            target = token_rows.trim(target, width) if self.method.needs.edits else target
            source = token_rows.trim(source, width)
            return self.task, rows._replace(batch=Batch(source, target, is_cut))
        if self.method.needs.closes_gaps:
            return replace(self.task, pass_width=width), rows
        if isinstance(self.method, Deleting):
            return replace(self.task, room=width), rows
        return self.task, rows._replace(batch=Batch(source, token_rows.trim(target, width), is_cut))


def padded_total(longest: np.ndarray, widths: list[int]) -> int:
    """The sum of the widths that microbatches with these longest rows are computed at."""
    return np.array(widths)[np.searchsorted(widths, longest)].sum()


def choose_widths(longest: np.ndarray, full_width: int, max_widths: int) -> tuple[int, ...]:
    """Greedily adds the width that saves the most padding.

    Args:
        longest: The length of the longest row in each of many microbatches.
        full_width: The batch's own width, which is always compiled.
        max_widths: How many may be compiled, counting that one.

    Returns:
        The widths below `full_width`, narrowest first.
    """

    positions_computed = functools.partial(padded_total, longest)
    candidates = range(_WIDTH_MULTIPLE, full_width, _WIDTH_MULTIPLE)
    chosen = [full_width]
    while candidates and len(chosen) < max_widths:
        best = min((sorted({*chosen, width}) for width in candidates), key=positions_computed)
        if positions_computed(best) > (1 - _LEAST_SAVING) * positions_computed(chosen):
            break
        chosen = best
    return tuple(chosen[:-1])
