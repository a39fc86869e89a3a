"""Runs a sampler over a stream of requests, in batches of like length, and answers in order."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, Key

from jaxdiff.data.encoding import chunks, pad_rows
from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import as_matrices, for_sampling
from jaxdiff.sampling import driver
from jaxdiff.types import Params, Prompt, Words
from jaxdiff.utils.integers import round_up
from jaxdiff.utils.randomness import root_key, row_keys

_BATCHES_SORTED_TOGETHER = 32


class Request(NamedTuple):
    """One row of a Prompt."""

    source: Sequence[int]
    given: Sequence[int] = ()
    open_gaps: Sequence[int] = (0,)
    expected: float = 0.0
    word_ends: Sequence[int] = ()


class Answer(NamedTuple):
    """The tokens that were sampled for a request."""

    ids: list[int]
    unfinished: bool
    passes: int
    drafts: list[list[int]]  # before each step, if they were recorded


def arranged(model_spec: ModelSpec, params: Params, options: Any, mesh: Mesh) -> Params:
    """The weights as the sampler reads them. It is worth keeping them from call to call."""
    int8 = getattr(options, "quantize", "") == "int8"
    if not (int8 or sharding.on_cpu(mesh)):
        return params
    return params | as_matrices(model_spec.network_spec, model_spec.runtime, params, int8)


@functools.partial(jax.jit, static_argnames=("model_spec", "options", "mesh", "record"))
def sample_batch(
    model_spec: ModelSpec,
    options: Any,
    mesh: Mesh,
    record: bool,
    params: Params,
    prompt: Prompt,
    key: Key[Array, ""],
    numbers: Int[Array, "batch"],
    words: Words | None = None,
) -> driver.Sampled:
    """Samples a batch, and gives the drafts too under `record`.

    A row's key comes from `key` and its entry in `numbers`, and so not from its place in the batch.
    """

    word_ends, *kinds = words or [None]

    def sample(
        shared: tuple[Params, Array, Any], rows: tuple[Prompt, Array, Any]
    ) -> driver.Sampled:
        params, key, kinds = shared
        prompt, numbers, word_ends = rows
        keywords = {"words": Words(word_ends, *kinds)} if kinds else {}
        sampler = model_spec.method.sampler(
            model_spec.task, model_spec.network(params), prompt, options, **keywords
        )
        return driver.sample(sampler, row_keys(key, numbers), record)

    # A GPU would otherwise round float32 matmuls to TF32, and so not give a CPU's text.
    precision = "highest" if model_spec.runtime.dtype == "float32" else None
    with jax.default_matmul_precision(precision):
        shared = for_sampling(model_spec.network_spec, model_spec.runtime, params), key, kinds
        rows = prompt, numbers, word_ends
        output, passes, drafts = sharding.on_each_device(mesh, sample, shared, rows)
    output, passes = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (output, passes))
    # The drafts' steps come first.
    drafts = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), drafts)
    sampled = driver.Sampled(output, passes, drafts)
    return jax.lax.with_sharding_constraint(sampled, sharding.replicated(mesh))


def padded_width(length: int, limit: int) -> int:
    """The next of 16, 32, 48, 64, 96, 128, 192…, up to `limit`.

    That makes few compilations, and from 32 on at most a third of padding.
    """
    if not length:
        return 0
    power = max(16, 1 << (length - 1).bit_length())
    three_quarters = power * 3 // 4
    width = three_quarters if 32 < length <= three_quarters else power
    return min(limit, width)


@dataclass(frozen=True)
class Generator:
    """A model with its sampler's options and seed, which turns requests into answers."""

    model_spec: ModelSpec
    params: Params  # `arranged`
    mesh: Mesh
    options: Any
    seed: int
    batch_size: int
    max_source_len: int
    record: bool = False
    token_kinds: Callable[[], tuple[np.ndarray, ...]] | None = None  # all of a Words but its `ends`

    def __call__(
        self, requests: Iterable[Request], on_batch: Callable[[int], Any] = lambda _: None
    ) -> Iterator[Answer]:
        """Answers the requests in their order.

        `on_batch` gets the size of each batch as it ends, which may be long before its answers are
        in order.
        """
        rows = 0
        for group in chunks(enumerate(requests), self.batch_size * _BATCHES_SORTED_TOGETHER):
            # A few requests get a smaller batch; a last batch is filled up, to save a compilation.
            rows = rows or min(self.batch_size, 1 << (len(group) - 1).bit_length())
            answers: dict[int, Answer] = {}
            longest_first = sorted(
                group, key=lambda item: (-len(item[1].source), -len(item[1].given))
            )
            for batch in chunks(longest_first, rows):
                answers |= self._answer(batch, round_up(rows, self.mesh.size))
                on_batch(len(batch))
            yield from (answers[number] for number, _ in group)

    def _answer(self, batch: list[tuple[int, Request]], rows: int) -> dict[int, Answer]:
        fillers = [batch[-1]] * (rows - len(batch))
        numbers, requests = zip(*batch, *fillers, strict=True)
        inputs = self._prompt(requests), np.array(numbers)
        prompt, placed_numbers = sharding.place(inputs, sharding.by_rows(self.mesh))
        key = root_key(self.seed, "sample")
        static = self.model_spec, self.options, self.mesh, self.record
        words = self._words(requests)
        sampled = sample_batch(*static, self.params, prompt, key, placed_numbers, words)
        ((ids, lengths), unfinished), passes, drafts = sharding.to_host(sampled)

        def answer(row: int) -> Answer:
            steps = zip(drafts.ids[:, row], drafts.length[:, row], strict=True) if drafts else ()
            return Answer(
                ids[row, : lengths[row]].tolist(),
                bool(unfinished[row]),
                int(passes[row]),
                [draft[:length].tolist() for draft, length in steps],
            )

        return {number: answer(row) for row, number in enumerate(numbers)}

    def _prompt(self, requests: Sequence[Request]) -> Prompt:
        room = self.model_spec.task.room
        pad = self.model_spec.task.vocabulary.pad
        sources, given, gaps, expected, _ = zip(*requests, strict=True)
        open_gaps = self._flags(gaps)
        width = padded_width(max(map(len, sources)), self.max_source_len)
        counts: Any = np.array(expected, np.float32)
        return Prompt(pad_rows(sources, width, pad), pad_rows(given, room, pad), open_gaps, counts)

    def _words(self, requests: Sequence[Request]) -> Words | None:
        word_ends = [request.word_ends for request in requests]
        is_needed = any(word_ends) or getattr(self.options, "penalises_repeats", False)
        if not (is_needed and self.token_kinds and self.model_spec.method.needs.keeps_words):
            return None
        ends = sharding.place(self._flags(word_ends), sharding.by_rows(self.mesh))
        return Words(ends, *sharding.place(self.token_kinds(), sharding.replicated(self.mesh)))

    def _flags(self, gaps: Sequence[Sequence[int]]) -> Any:
        """From each row's numbers of gaps to a flag for every gap."""
        return np.stack([np.isin(np.arange(self.model_spec.task.room + 1), row) for row in gaps])
