"""Cuts a batch into microbatches of like length, on the device, and sums over them at a few compiled widths."""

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
from jaxdiff.types import Batch, Deleting, Keys, Method, Task, Tokens
from jaxdiff.utils import token_rows

_LEAST_SAVING = 0.05  # of the positions, for one more width to be worth compiling


class Microbatch(NamedTuple):
    task: Task
    batch: Batch
    keys: Keys
    real: Bool[Array, "batch"]  # False for the rows that only fill it


@dataclass(frozen=True)
class Grouping:
    """Rows are sorted by their source's length, or with no source by how much of the target the network reads."""

    method: Method
    task: Task
    mesh: Mesh
    per_device: int  # the most rows at a time
    widths: tuple[int, ...] = ()  # narrowest first; a microbatch that fits none keeps the batch's

    def lengths(self, batch: Batch, keys: Keys) -> Int[Array, "batch"]:
        return batch.source.length if batch.source.ids.shape[1] else self.target_lengths(batch.target, keys)

    def target_lengths(self, target: Tokens, keys: Keys) -> Int[Array, "batch"]:
        if isinstance(self.method, Deleting):
            return self.method.delete(self.task, target, keys).remaining.length
        return token_rows.whole(target.ids).length if self.method.needs.full_canvas else target.length

    def longest(self, batch: Batch, keys: Keys) -> Int[Array, "microbatch"]:
        return self.lengths(batch, keys).sort()[self._places(len(keys))[:, -1]]

    def fitted(self, longest: np.ndarray, widest: int, most: int) -> "Grouping":
        """Greedily adds the width that saves the most padding in microbatches like these."""

        def cost(widths: list[int]) -> float:
            return float(np.array(widths)[np.searchsorted(widths, longest)].sum())

        widths = [widest]
        while len(widths) < most and widest > 8:
            best = min((sorted({*widths, width}) for width in range(8, widest, 8)), key=cost)
            if cost(best) > (1 - _LEAST_SAVING) * cost(widths):
                break
            widths = best
        return replace(self, widths=tuple(widths[:-1]))

    def total(
        self,
        compute: Callable[[Any, Microbatch], Any],
        shared: Any,
        batch: Batch,
        keys: Keys,
        real: Bool[Array, "batch"],
    ) -> Any:
        """The sum of `compute(shared, microbatch)`. Each device sums its own rows, and the devices then sum once."""
        places = self._places(len(keys))
        lengths = self.lengths(batch, keys)
        is_one_piece = len(places) == 1 and not self.widths
        order = places if is_one_piece else lengths.argsort(stable=True)[np.maximum(places, 0)]
        batches, keys, real = jax.tree.map(lambda x: x[None] if is_one_piece else x[order], (batch, keys, real))
        ends = [(lengths[order[:, -1]] <= width).sum() for width in self.widths]
        own_total = functools.partial(self._own_total, compute)
        rows = batches, keys, real & (places >= 0)
        totals = sharding.on_each_device(self.mesh, own_total, (shared, ends), rows, axis=1)
        return jax.tree.map(lambda x: x.sum(axis=0), totals)

    def microbatch_count(self, rows: int) -> int:
        return len(self._places(rows))

    def rows_a_device(self, rows: int) -> int:
        """In each microbatch of a batch of `rows`."""
        return self._places(rows).shape[1] // self.mesh.size

    def _own_total(self, compute: Callable[[Any, Microbatch], Any], common: tuple[Any, list[Array]], rows: Any) -> Any:
        """One loop a width. `ends` says where each width's microbatches end in this batch."""
        shared, ends = common
        count = len(rows[-1])

        @functools.partial(jax.jit, static_argnums=0, inline=True)  # so that asking for its shapes traces it once
        def compute_at(width: int | None, index: Array) -> Any:
            part = Microbatch(self.task, *jax.tree.map(lambda x: x[index], rows))
            return compute(shared, self._narrow(part, width) if width else part)

        def add(width: int | None, index: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, compute_at(width, jnp.asarray(index, jnp.int32)))

        if count == 1:  # A loop would not depend on its index, and XLA would hoist it and compute every width.
            branches = [functools.partial(compute_at, width) for width in [*self.widths, None]]
            return jax.lax.switch(len(self.widths) - sum(ends), branches, jnp.int32(0))
        total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), compute_at.eval_shape(None, jnp.int32(0)))
        for width, start, end in zip([*self.widths, None], [0, *ends], [*ends, count], strict=True):
            total = jax.lax.fori_loop(start, end, functools.partial(add, width), total)
        return total

    def _places(self, rows: int) -> np.ndarray:
        """For each row of each microbatch, its place in the sorted batch. Filler rows have negative ones."""
        own = rows // self.mesh.size
        count = -(-own // self.per_device)
        return np.arange(rows - count * -(-own // count) * self.mesh.size, rows).reshape(count, -1)

    def _narrow(self, part: Microbatch, width: int) -> Microbatch:
        source, target = part.batch
        if source.ids.shape[1]:
            return part._replace(batch=Batch(token_rows.trim(source, width), target))
        if isinstance(self.method, Deleting):
            return part._replace(task=replace(self.task, room=width))
        return part._replace(batch=Batch(source, token_rows.trim(target, width)))
