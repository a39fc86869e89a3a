"""The batch for a step, as a pure function of the seed and the step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.corpus import Corpus
from jaxdiff.data.damage import damaged
from jaxdiff.data.encoding import Encoder, pad_rows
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


def damaged_source(encoder: Encoder, mix: str, target: list[int], seed: str) -> list[int]:
    """Returns the tokens of a source that is the target with new faults."""
    return encoder.sources([damaged(mix, encoder.tokenizer.decode(target), seed)])[0]


@dataclass(frozen=True)
class Batcher:
    """Gives a step's batch, padded to fixed widths and split by rows over the mesh."""

    corpus: Corpus
    mesh: Mesh
    seed: int
    batch_size: int
    widths: tuple[int, int]  # of the source and the target
    pad: int
    # From a target's tokens and a seed to those of a new source, under `data.damage`.
    damage: Callable[[list[int], str], list[int]] | None = None

    def rows(self, step: int) -> np.ndarray:
        """The numbers of the corpus's rows that make this step's batch."""
        return rows_for_step(self.seed, step, self.batch_size, len(self.corpus))

    def source(self, step: int, row: int) -> Sequence[int] | np.ndarray:
        """Returns a row's source at this step: a new one if it is damaged and fits, or its own."""
        if self.damage:
            new = self.damage(self.corpus.target[row].tolist(), f"{self.seed} {step} {row}")
            if len(new) < self.widths[0]:  # One of the full width may have been cut.
                return new
        return self.corpus.source[row]

    def __call__(self, step: int) -> Batch:
        """Each host reads the rows of its own devices, and no others."""
        rows = self.rows(step)
        layout = sharding.by_rows(self.mesh)

        def read(tokens_of: Callable[[int], Any], width: int) -> Tokens:
            tokens_of = functools.cache(tokens_of)

            def padded(index: Any) -> Any:
                share = rows[index[0]] if index else rows
                return pad_rows([tokens_of(row) for row in share], width, self.pad)

            return Tokens(
                jax.make_array_from_callback((len(rows), width), layout, lambda x: padded(x).ids),
                jax.make_array_from_callback(rows.shape, layout, lambda x: padded(x).length),
            )

        source = read(functools.partial(self.source, step), self.widths[0])
        target = read(self.corpus.target.__getitem__, self.widths[1])
        self.corpus.source.release()
        self.corpus.target.release()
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
