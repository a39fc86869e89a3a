"""Runs a sampler over a stream of requests, in batches of like length, and answers in order."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.encoding import chunks, pad_rows
from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import (
    Program,
    Rows,
    Shared,
    begin,
    program_for,
    sample_batch,
    take_pass,
)
from jaxdiff.networks import as_matrices, for_sampling
from jaxdiff.sampling.confidence import UnmaskingOptions
from jaxdiff.sampling.rules import Rules
from jaxdiff.types import Params, Prompt
from jaxdiff.utils.integers import round_up
from jaxdiff.utils.randomness import root_key

_BATCHES_SORTED_TOGETHER = 32
_LEAST_ROOM = 64  # Below it a smaller cache saves nothing that is worth a compilation.
_LONGEST_WARM_PREFIX = 32
# Programs that threads started together could each hold some devices, and wait for the others.
_ONE_AT_A_TIME = threading.Lock()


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
    seconds: float  # its share of its batch's time


class Step(NamedTuple):
    """A request's tokens after a pass."""

    ids: list[int]
    settled: int  # how many of the first will stay as they are
    is_last: bool


def arranged(model_spec: ModelSpec, params: Params, options: Any, mesh: Mesh) -> Params:
    """The weights as the sampler reads them. It is worth keeping them from call to call."""
    int8 = getattr(options, "quantize", "") == "int8"
    if not (int8 or sharding.on_cpu(mesh)):
        return params
    return params | as_matrices(model_spec.network_spec, model_spec.runtime, params, int8)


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
    sequences: int = 1  # answers to each request
    sorts: bool = True  # If not, it reads no further ahead than one batch.
    warm_rows: Collection[int] = ()  # sizes of a batch that have been compiled for
    timed: bool = False  # If so, compiling is kept out of the answers' seconds.

    def __call__(
        self, requests: Iterable[Request], on_batch: Callable[[int], Any] = lambda _: None
    ) -> Iterator[Answer]:
        """Answers the requests in their order.

        `on_batch` gets the size of each batch as it ends, which may be long before its answers are
        in order.
        """
        most_rows = max(1, self.batch_size // self.sequences)
        together = most_rows * _BATCHES_SORTED_TOGETHER if self.sorts else most_rows
        rows = 0
        for group in chunks(enumerate(requests), together):
            # A last batch is filled up, to save a compilation.
            rows = rows or self._rows_for(len(group), most_rows)
            answers: dict[int, list[Answer]] = {}
            longest_first = sorted(
                group, key=lambda item: (-len(item[1].source), -len(item[1].given))
            )
            for batch in chunks(longest_first, rows):
                answers |= self._answer(batch, rows)
                on_batch(len(batch))
            for number, _ in group:
                yield from answers[number]

    def steps(self, request: Request) -> Iterator[Step]:
        """The last is what a call gives its first request. A pass runs when it is asked for."""
        program, shared, rows = self._streamed(request)
        with _ONE_AT_A_TIME:
            memory, state = jax.block_until_ready(begin(program, shared, rows))
        for index in itertools.count():
            with _ONE_AT_A_TIME:
                state, progress = take_pass(program, shared, rows, memory, state, np.int32(index))
                text, settled, output, goes_on = jax.tree.map(lambda x: np.asarray(x)[0], progress)
            ids, length = text if goes_on else output.tokens
            yield Step(ids[0, : length[0]].tolist(), int(settled[0]), is_last=not goes_on)
            if not goes_on:
                return

    def compile(self, width: int, rows: int, streams: bool) -> None:
        """For sources that are padded to `width`. It samples nothing."""
        task = self.model_spec.task
        pad = task.vocabulary.pad
        # A prefix may take a stock model to a larger cache.
        for prefix in (0, min(_LONGEST_WARM_PREFIX, task.room)) if task.stock else (0,):
            request = Request([pad] * width, [pad] * prefix)
            sample_batch.lower(*self._arguments([(0, request)], rows)).compile()
            if streams:
                with _ONE_AT_A_TIME:
                    arguments = self._streamed(request)
                    begun = jax.block_until_ready(begin(*arguments))
                take_pass.lower(*arguments, *begun, np.int32(0)).compile()

    def widths(self, longest: int) -> list[int]:
        """Those to which sources of up to `longest` tokens are padded."""
        lengths = range(1, min(longest, self.max_source_len) + 1)
        return sorted({padded_width(length, self.max_source_len) for length in lengths})

    def _rows_for(self, count: int, most_rows: int) -> int:
        """A few requests get a smaller batch, and if there is one a size that is compiled."""
        warm = sorted(rows for rows in self.warm_rows if rows <= most_rows)
        if warm and count <= most_rows:
            return next((rows for rows in warm if rows >= count), warm[-1])
        return min(most_rows, 1 << (count - 1).bit_length())

    def _answer(self, batch: list[tuple[int, Request]], rows: int) -> dict[int, list[Answer]]:
        arguments = self._arguments(batch, rows)
        if self.timed:
            sample_batch.lower(*arguments).compile()
        with _ONE_AT_A_TIME:
            began = time.perf_counter()
            sampled = sharding.to_host(sample_batch(*arguments))
            seconds = (time.perf_counter() - began) / (len(batch) * self.sequences)
        ((ids, lengths), unfinished), passes, drafts = sampled

        def answer(row: int) -> Answer:
            steps = zip(drafts.ids[:, row], drafts.length[:, row], strict=True) if drafts else ()
            return Answer(
                ids[row, : lengths[row]].tolist(),
                bool(unfinished[row]),
                int(passes[row]),
                [draft[:length].tolist() for draft, length in steps],
                seconds,
            )

        answers = chunks(map(answer, range(len(ids))), self.sequences)
        return {number: own for (number, _), own in zip(batch, answers, strict=False)}

    def _streamed(self, request: Request) -> tuple[Program, Shared, Rows]:
        """With the weights converted once, and not at every pass."""
        program, shared, rows = self._arguments([(0, request)], 1)
        spec = self.model_spec
        params = for_sampling(spec.network_spec, spec.runtime, shared.params)
        return program, shared._replace(params=params), rows

    def _arguments(
        self, batch: list[tuple[int, Request]], rows: int
    ) -> tuple[Program, Shared, Rows]:
        fillers = [batch[-1]] * (round_up(rows, self.mesh.size) - len(batch))
        row_numbers, requests = zip(*batch, *fillers, strict=True)
        spec = self._narrowed(requests)
        options = self.options
        if isinstance(options, UnmaskingOptions) and not all(each.open_gaps for each in requests):
            # Any minimum keeps the end token out of a draft's gaps.
            options = dataclasses.replace(options, min_length=options.min_length or 1)
        program, numbers = program_for(spec, options, self.mesh, self.sequences, self.record)

        room = spec.task.room
        pad = spec.task.vocabulary.pad
        sources, given, gaps, expected, word_ends = zip(*requests, strict=True)
        width = padded_width(max(map(len, sources)), self.max_source_len)
        counts: Any = np.array(expected, np.float32)
        prompt = Prompt(
            pad_rows(sources, width, pad), pad_rows(given, room, pad), _flags(gaps, room), counts
        )
        kinds = self._kinds_for(word_ends)
        own = prompt, np.array(row_numbers, np.int32), kinds and _flags(word_ends, room)
        whole = numbers, kinds
        key = root_key(self.seed, "sample")
        shared = Shared(self.params, key, *sharding.place(whole, sharding.replicated(self.mesh)))
        return program, shared, Rows(*sharding.place(own, sharding.by_rows(self.mesh)))

    def _narrowed(self, requests: Sequence[Request]) -> ModelSpec:
        """A stock model has room for thousands of tokens, and a cache costs by its slots."""
        options = self.options
        task = self.model_spec.task
        if not (task.stock and isinstance(options, Rules)):
            return self.model_spec
        prefix = max(len(request.given) for request in requests)
        limits = (
            task.room,
            options.max_length,
            options.max_new_tokens and options.max_new_tokens + prefix,
        )
        room = padded_width(max(_LEAST_ROOM, prefix, min(filter(None, limits))), task.room)
        return dataclasses.replace(self.model_spec, task=dataclasses.replace(task, room=room))

    def _kinds_for(self, word_ends: Sequence[Sequence[int]]) -> tuple[np.ndarray, ...] | None:
        is_needed = any(word_ends) or getattr(self.options, "penalises_repeats", False)
        if not (is_needed and self.token_kinds and self.model_spec.method.needs.keeps_words):
            return None
        return self.token_kinds()


def _flags(gaps: Sequence[Sequence[int]], room: int) -> Any:
    """From each row's numbers of gaps to a flag for every gap."""
    return np.stack([np.isin(np.arange(room + 1), row) for row in gaps])
