"""The batch for a step, as a pure function of the seed and the step."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.corpus import Column, Corpus
from jaxdiff.data.encoding import pad_rows
from jaxdiff.distributed import sharding
from jaxdiff.types import Batch, Tokens


@functools.lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, size: int) -> np.ndarray:
    # Unlike Generator's, RandomState's streams are the same in every NumPy release.
    order = np.arange(size, dtype=np.uint32)
    np.random.RandomState([seed, epoch]).shuffle(order)
    return order


def rows_for_step(seed: int, step: int, batch_size: int, size: int) -> np.ndarray:
    """Each epoch is a new permutation; a batch may span the end of one."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), size)
    pieces = [
        _epoch_order(seed, int(epoch), size)[places[epochs == epoch]] for epoch in np.unique(epochs)
    ]
    return np.concatenate(pieces).astype(np.int64)


@dataclass(frozen=True)
class Batcher:
    """Gives a step's batch, padded to fixed widths and split by rows over the mesh."""

    corpus: Corpus
    mesh: Mesh
    seed: int
    batch_size: int
    widths: tuple[int, int]  # of the source and the target
    pad: int

    def rows(self, step: int) -> np.ndarray:
        """The numbers of the corpus's rows that make this step's batch."""
        return rows_for_step(self.seed, step, self.batch_size, len(self.corpus))

    def __call__(self, step: int) -> Batch:
        """Each host reads the rows of its own devices, and no others."""
        rows = self.rows(step)
        layout = sharding.by_rows(self.mesh)

        def read(column: Column, width: int) -> Tokens:
            def ids(index: tuple[slice, ...] | None) -> np.ndarray:
                share = rows[index[0]] if index else rows
                return np.asarray(pad_rows([column[row] for row in share], width, self.pad).ids)

            def lengths(index: Any) -> np.ndarray:
                return column.lengths(rows[index])

            tokens = Tokens(
                jax.make_array_from_callback((len(rows), width), layout, ids),
                jax.make_array_from_callback(rows.shape, layout, lengths),
            )
            column.release()
            return tokens

        source, target = map(read, (self.corpus.source, self.corpus.target), self.widths)
        is_cut = jax.make_array_from_callback(
            rows.shape, layout, lambda index: np.array(self.corpus.is_cut[rows[index]])
        )
        return Batch(source, target, is_cut)


@dataclass(frozen=True)
class Curriculum:
    """Gives batches of easier rows for the first `steps`, and then those of the task itself."""

    easier: Batcher
    steps: int
    task: Batcher

    def __call__(self, step: int) -> Batch:
        """Each kind has widths of its own, so short rows cost less."""
        return self.easier(step) if step < self.steps else self.task(step - self.steps)
