"""Continuous batching: runs requests side by side, and gives a finished row's place to the next."""

import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.encoding import chunks, padded_width
from jaxdiff.distributed import sharding
from jaxdiff.inference import programs
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Program, Rows, Shared
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer, FinishReason
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling import driver
from jaxdiff.sampling.base import untraced
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.driver import Loop, Progress
from jaxdiff.sampling.insertion import InsertionSampler
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.types import Params
from jaxdiff.utils.integers import round_up

_LEAST_ROOM = 64  # Below it a smaller cache saves nothing that is worth a compilation.
# Programs that threads started together could each hold some devices, and wait for the others.
_ONE_AT_A_TIME = threading.Lock()


@dataclass
class _Text:
    """One of a request's texts, while it is being written."""

    request: Request
    sequence: int
    seconds: float = 0.0


@dataclass
class _Batch:
    """Rows on the devices, and the unfinished texts that they hold, by (device, row)."""

    arrays: tuple[Rows, Loop]
    texts: dict[tuple[int, ...], _Text]

    def wanted(self) -> np.ndarray:
        """Returns a flag for each row of each device: whether it holds a text."""
        shape = self.arrays[0].seeds.shape
        return np.reshape([place in self.texts for place in np.ndindex(shape)], shape)


@dataclass(frozen=True)
class Scheduler:
    """Answers requests on one model, `batch_size` at a time, each with `sequences` rows."""

    model_spec: ModelSpec
    params: Params  # packed
    mesh: Mesh
    batch_size: int
    max_source_len: int
    sequences: int = 1
    token_kinds: Callable[[], tuple[np.ndarray, ...]] = tuple  # all of a Words but its `ends`
    timed: bool = False  # If so, compiling is kept out of the answers' seconds.
    at_stop: Callable[[Answer], Answer] | None = None  # may end an answer after any pass

    def run(self, requests: Iterable[Request], every_pass: bool = False) -> Iterator[Answer]:
        """Yields each text's answer as it ends, or with `every_pass` from before the first on.

        Requests may differ in their seeds and traced options, and still share a batch.
        """
        ordered = sorted(requests, key=lambda request: (-len(request.source), -len(request.given)))
        for _, alike in itertools.groupby(ordered, lambda request: untraced(request.sampler)):
            batches = chunks(alike, self.batch_size)
            for program, of_one_shape in itertools.groupby(batches, self._program):
                yield from self._run(program, deque(of_one_shape), every_pass)

    def compile(self, request: Request) -> None:
        """Compiles all that requests of this one's shape will need, and takes no step."""
        program = self._program([request])
        shared = self._shared(program)
        batch = self._start(program, shared, [request])
        self._advance(program, shared, batch, until_any=False, most_steps=0)
        if program.sampler.by_row and batch.wanted().size > 1:
            moves = np.zeros((self.mesh.size, 2), np.int32)
            programs.replace_row.lower(self.mesh, batch.arrays, batch.arrays, moves).compile()

    def _run(
        self, program: Program, pending: deque[list[Request]], every_pass: bool
    ) -> Iterator[Answer]:
        """Keeps one batch running, and a second encoded and waiting, whose rows fill the first."""
        shared = self._shared(program)
        running = self._start(program, shared, pending.popleft())
        waiting = _Batch(running.arrays, {})
        by_row = program.sampler.by_row
        watches = every_pass or self.at_stop is not None
        # A watched batch is first read before any step, and then after each.
        most_steps = 0 if watches else driver.NO_LIMIT
        while running.texts or waiting.texts or pending:
            has_place = not running.wanted().all() if by_row else not running.texts
            if has_place and pending and not waiting.texts:
                waiting = self._start(program, shared, pending.popleft())
            if not running.texts:
                running, waiting = waiting, running
            elif not self._refill(running, waiting):
                until_any = by_row and bool(pending or waiting.texts)
                progress = self._advance(program, shared, running, until_any, most_steps)
                most_steps = max(most_steps, 1)
                for place, text in list(running.texts.items()):
                    if not (progress.stopped[place] or watches):
                        continue
                    row = jax.tree.map(itemgetter(place), progress)
                    answer = answer_of(self.model_spec, text.request, row)
                    answer = answer._replace(sequence=text.sequence, seconds=text.seconds)
                    answer = self.at_stop(answer) if self.at_stop else answer
                    if answer.finish_reason:
                        del running.texts[place]
                    if answer.finish_reason or every_pass:
                        yield answer

    def _start(self, program: Program, shared: Shared, requests: Sequence[Request]) -> _Batch:
        """Encodes the requests as a new batch. Copies of the last one fill it up."""
        texts = [_Text(request, each) for request in requests for each in range(self.sequences)]
        spare = round_up(self.batch_size, self.mesh.size) - len(requests)
        rows = programs.as_rows(program, [*requests, *[requests[-1]] * spare])
        rows = sharding.place(rows, sharding.by_rows(self.mesh))
        arrays = self._call(texts, programs.start, program, shared, rows)
        return _Batch(arrays, dict(zip(np.ndindex(arrays[0].seeds.shape), texts, strict=False)))

    def _advance(
        self, program: Program, shared: Shared, batch: _Batch, until_any: bool, most_steps: int
    ) -> Progress:
        """Takes steps on the batch, as `driver.advance` does, and returns its rows' progress."""
        seen = interrupts.count(self.mesh)
        limits = batch.wanted(), np.bool_(until_any), np.int32(most_steps), seen
        arguments = program, shared, *batch.arrays, *limits
        loop, progress = self._call(batch.texts.values(), programs.advance, *arguments)
        batch.arrays = batch.arrays[0], loop
        return sharding.to_host(progress)

    def _refill(self, running: _Batch, waiting: _Batch) -> bool:
        """Gives a free place on each device to a text that waits there. Returns whether any did."""
        free, waits = ~running.wanted(), waiting.wanted()
        moving = free.any(axis=1) & waits.any(axis=1)
        if not moving.any():
            return False
        places = np.where(moving, free.argmax(axis=1), free.shape[1])
        rows = waits.argmax(axis=1)
        for device in np.flatnonzero(moving).tolist():
            running.texts[device, places[device]] = waiting.texts.pop((device, rows[device]))
        moves = np.stack([places, rows], axis=1).astype(np.int32)
        arguments = self.mesh, running.arrays, waiting.arrays, moves
        running.arrays = self._call(running.texts.values(), programs.replace_row, *arguments)
        return True

    def _program(self, requests: Sequence[Request]) -> Program:
        """Returns what a batch of these requests is compiled for."""
        spec = self.model_spec
        if spec.task.stock or spec.task.is_open_ended:  # A cache costs by its slots.
            needed = max(_LEAST_ROOM, *(cache_room(each, spec.task.room) for each in requests))
            task = dataclasses.replace(spec.task, room=padded_width(needed, spec.task.room))
            spec = dataclasses.replace(spec, task=task)
        has_words = any(
            isinstance(each.sampler, InsertionSampler)
            and (each.word_ends or each.sampler.compares_words)
            for each in requests
        )
        width = padded_width(max(len(each.source) for each in requests), self.max_source_len)
        sampler = untraced(requests[0].sampler)
        return Program(spec, sampler, self.mesh, width, self.sequences, has_words)

    def _shared(self, program: Program) -> Shared:
        kinds = self.token_kinds() if program.has_words else None
        return Shared(self.params, sharding.place(kinds, sharding.replicated(self.mesh)))

    def _call(self, texts: Collection[_Text], function: Any, *arguments: Any) -> Any:
        """Returns a compiled function's result, and shares its time out among the texts."""
        if self.timed:
            function.lower(*arguments).compile()
        with _ONE_AT_A_TIME:
            began = time.perf_counter()
            try:
                result = jax.block_until_ready(function(*arguments))
            except KeyboardInterrupt:  # The loop would otherwise run on to its end.
                interrupts.interrupt(self.mesh)
                raise
            seconds = time.perf_counter() - began
        for text in texts:
            text.seconds += seconds / len(texts)
        return result


def answer_of(model_spec: ModelSpec, request: Request, row: Progress) -> Answer:
    """Returns the answer that one row of a batch's progress holds."""
    ids, length = row.output.tokens if row.stopped else row.text
    scores = row.log_probabilities
    reason: FinishReason | None = "end" if row.stopped else None
    if row.stopped and row.output.unfinished:
        grows = model_spec.method.needs.infills
        has_room = length < model_spec.task.room if grows else row.wants_steps
        reason = "steps" if has_room else "length"
    return Answer(
        request=request,
        sequence=0,
        ids=ids[:length].tolist(),
        passes=int(row.passes),
        finish_reason=reason,
        settled=int(row.settled),
        previews=[each[:size].tolist() for each, size in zip(*row.previews, strict=True)],
        chosen=int(row.chosen),
        log_probabilities=None if scores is None else scores[:length].tolist(),
    )


def cache_room(request: Request, room: int) -> int:
    """Returns how many tokens can be written for the request, with its prefix."""
    sampler, prefix = request.sampler, len(request.given)
    if not isinstance(sampler, LeftToRight | BlockSampler):
        return room
    limits = room, sampler.max_length, sampler.max_new_tokens and sampler.max_new_tokens + prefix
    return max(prefix, min(filter(None, limits)))
