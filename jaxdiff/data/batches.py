"""The batch for a step, as a pure function of the seed and the step, in microbatches of like length."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from jaxdiff import sharding
from jaxdiff.data.corpus import Column, Corpus
from jaxdiff.data.encoding import pad_rows
from jaxdiff.types import Batch, Tokens

_STEPS_SURVEYED = 32


class Microbatches(NamedTuple):
    """Every array but `bounds` has the axes [microbatch, row, ...]."""

    batch: Batch
    number: Int[Array, "microbatch row"]  # the row's place in the batch before sorting
    real: Bool[Array, "microbatch row"]  # False for the rows that only fill a microbatch
    bounds: Int[Array, "shapes+1"]  # microbatches bounds[i] to bounds[i + 1] fit shape i


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    # Unlike Generator's, RandomState's streams are the same in every NumPy release.
    order = np.arange(size, dtype=np.uint32)
    np.random.RandomState([seed, epoch]).shuffle(order)
    return order


def rows_for_step(seed: int, step: int, batch_size: int, size: int) -> np.ndarray:
    """Each epoch is a new permutation; a batch may span the end of one."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), size)
    pieces = [_epoch_order(seed, int(epoch), size)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate(pieces).astype(np.int64)


class Batcher:
    """`shapes` lists the few (source, target) widths that a step is compiled for, narrowest first."""

    def __init__(
        self,
        corpus: Corpus,
        mesh: Mesh,
        *,
        seed: int,
        batch_size: int,
        microbatch_size: int,
        buckets: int,
        canvas: int | None,
        pad: int,
    ) -> None:
        self._corpus, self._mesh, self._seed, self._batch_size, self._pad = corpus, mesh, seed, batch_size, pad
        per_device = batch_size // mesh.size
        count = -(-per_device // microbatch_size)
        self._grid = count, -(-per_device // count) * mesh.size

        source_width, target_width = corpus.longest["source"], canvas or corpus.longest["target"]
        self._sorted_by = corpus.source if source_width else corpus.target
        if source_width:
            self.shapes = [(width, target_width) for width in self._widths(source_width, buckets)]
        else:
            self.shapes = [(0, width) for width in self._widths(target_width, 1 if canvas else buckets)]

    def __call__(self, step: int) -> Microbatches:
        rows, number, real = self._plan(step)
        longest = self._sorted_by.lengths(rows).max(axis=1)
        bounds = np.searchsorted(longest, [-1, *(source or target for source, target in self.shapes)], side="right")
        layout = sharding.by_rows(self._mesh, axis=1)

        def place(column: Column, width: int) -> Tokens:
            def read(index: tuple[slice, ...] | None) -> np.ndarray:  # called for this host's devices only
                share = rows[index[:2]] if index else rows
                return np.reshape(
                    pad_rows([column[i] for i in share.flat], width, self._pad).ids, (*share.shape, width)
                )

            ids = jax.make_array_from_callback((*rows.shape, width), layout, read)
            return Tokens(ids, sharding.place(column.lengths(rows).astype(np.int32), layout))

        batch = Batch(*map(place, (self._corpus.source, self._corpus.target), self.shapes[-1]))
        layouts = layout, layout, sharding.replicated(self._mesh)
        return Microbatches(batch, *sharding.place((number, real, bounds), layouts))

    def _plan(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows = rows_for_step(self._seed, step, self._batch_size, len(self._corpus))
        order = np.argsort(self._sorted_by.lengths(rows), kind="stable")
        place = np.arange(self._batch_size - np.prod(self._grid), self._batch_size).reshape(self._grid)
        number = order[np.maximum(place, 0)]
        return rows[number], number, place >= 0

    def _widths(self, widest: int, buckets: int) -> list[int]:
        """Greedily adds the width that saves the most padding, while it is worth compiling for."""
        plans = [self._plan(step)[0] for step in range(_STEPS_SURVEYED)]
        needed = np.concatenate([self._sorted_by.lengths(rows).max(axis=1) for rows in plans])

        def cost(widths: list[int]) -> float:
            return float(np.array(widths)[np.searchsorted(widths, needed)].sum())

        widths = [widest]
        while len(widths) < buckets and widest > 8:
            best = min((sorted({*widths, width}) for width in range(8, widest, 8)), key=cost)
            if cost(best) > 0.95 * cost(widths):
                break
            widths = best
        return widths
