"""Several noised copies of each target for one encoding of its source (`train.noised_copies`).

A source is usually far longer than its target, so most of a step goes into the encoder. Each
further copy costs a decoder pass, and gives the loss another draw of the noise.
"""

from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, Float

from jaxdiff.types import Batch, Head, Hidden, Keys, Loss, Memory, Method, Task, Tokens
from jaxdiff.utils.randomness import varied
from jaxdiff.utils.token_rows import repeat_rows


@dataclass(frozen=True)
class SharedEncoding:
    """A network for batches in which each source stands `copies` times in a row."""

    net: Any
    copies: int

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Memory:
        """Encodes each source once, and repeats the result."""
        distinct = jax.tree.map(lambda x: x[:: self.copies], (source, dropout))
        return repeat_rows(self.net.encode(*distinct), self.copies)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.net(*arguments, **options)

    def decode(self, *arguments: Any, **options: Any) -> Hidden:
        return self.net.decode(*arguments, **options)

    def head(self) -> Head:
        return self.net.head()

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        return self.net.scalar(hidden)

    def edits(self, hidden: Hidden) -> Any:
        return self.net.edits(hidden)

    def markov(self, hidden: Hidden, previous: Hidden) -> Hidden:
        return self.net.markov(hidden, previous)

    def start_cache(self, *arguments: Any) -> Any:
        return self.net.start_cache(*arguments)

    def extend(self, *arguments: Any) -> Any:
        return self.net.extend(*arguments)


def loss(
    method: Method,
    task: Task,
    net: Any,
    batch: Batch,
    keys: Keys,
    progress: Float[Array, ""],
    copies: int,
) -> Loss:
    """Returns each row's loss, averaged over `copies` independent draws of the noise."""
    has_source = batch.source.ids.shape[1] > 0
    if copies == 1 or not has_source:
        return method.loss(task, net, batch, keys, progress)
    copy_keys = varied(keys, "copy", copies)
    shared = SharedEncoding(net, copies)
    of_each_copy = method.loss(task, shared, repeat_rows(batch, copies), copy_keys, progress)
    return jax.tree.map(lambda x: x.reshape(-1, copies).mean(axis=1), of_each_copy)
