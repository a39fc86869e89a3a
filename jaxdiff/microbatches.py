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

from jaxdiff import canvas, sharding
from jaxdiff.types import Batch, Deleting, Keys, Method, Task, Tokens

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
        return canvas.whole(target.ids).length if self.method.needs.full_canvas else target.length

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

    def total(self, compute: Callable[[Microbatch], Any], batch: Batch, keys: Keys, real: Bool[Array, "batch"]) -> Any:
        """The sum of `compute` over the microbatches: one loop a width, each as long as this batch needs."""
        places = self._places(len(keys))
        if len(places) == 1 and not self.widths:
            return compute(Microbatch(self.task, batch, keys, real))
        lengths = self.lengths(batch, keys)
        order = lengths.argsort(stable=True)[np.maximum(places, 0)]
        grouped = jax.tree.map(lambda x: x[order], (batch, keys, real))
        grouped = jax.lax.with_sharding_constraint(grouped, sharding.by_rows(self.mesh, axis=1))
        bounds = [0, *((lengths[order[:, -1]] <= width).sum() for width in self.widths), len(places)]

        @functools.partial(jax.jit, static_argnums=0, inline=True)  # so that asking for its shapes traces it once
        def compute_at(width: int | None, index: Array) -> Any:
            batch, keys, real = jax.tree.map(lambda x: x[index], grouped)
            part = Microbatch(self.task, batch, keys, real & (jnp.asarray(places)[index] >= 0))
            return compute(self._narrow(part, width) if width else part)

        def add(width: int | None, index: Array, total: Any) -> Any:
            return jax.tree.map(jnp.add, total, compute_at(width, jnp.asarray(index, jnp.int32)))

        total = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), compute_at.eval_shape(None, jnp.int32(0)))
        for number, width in enumerate([*self.widths, None]):
            total = jax.lax.fori_loop(bounds[number], bounds[number + 1], functools.partial(add, width), total)
        return total

    def _places(self, rows: int) -> np.ndarray:
        """For each row of each microbatch, its place in the sorted batch. Filler rows have negative ones."""
        own = rows // self.mesh.size
        count = -(-own // self.per_device)
        return np.arange(rows - count * -(-own // count) * self.mesh.size, rows).reshape(count, -1)

    def _narrow(self, part: Microbatch, width: int) -> Microbatch:
        source, target = part.batch
        if source.ids.shape[1]:
            return part._replace(batch=Batch(canvas.trim(source, width), target))
        if isinstance(self.method, Deleting):
            return part._replace(task=replace(self.task, room=width))
        return part._replace(batch=Batch(source, canvas.trim(target, width)))
