"""Offline inference: requests that are all known beforehand, and so can be sorted by length."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.encoding import chunks, padded_width
from jaxdiff.distributed import sharding
from jaxdiff.inference.call import Call, Updates
from jaxdiff.inference.editing import Windows
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.results import Answer
from jaxdiff.inference.runner import Runner
from jaxdiff.inference.scheduler import Group, Scheduler
from jaxdiff.sampling.base import untraced
from jaxdiff.sampling.insertion import InsertionSampler
from jaxdiff.types import Params
from jaxdiff.utils.integers import round_up

_LEAST_ROOM = 64  # Below it a smaller cache saves nothing that is worth a compilation.


@dataclass(frozen=True)
class OfflineInference:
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
    edits: bool = False  # If so, a source of any length is run as its Windows.

    def run(self, requests: Iterable[Request], every_pass: bool = False) -> Iterator[Answer]:
        """Yields each text's answer as it ends, or with `every_pass` from before the first on.

        Requests must differ in their numbers. They may differ in their seeds and traced options,
        and still share a batch.
        """
        requests = list(requests)
        task = self.model_spec.task
        windows = Windows(task, self.max_source_len, requests) if self.edits else None
        updates: Updates = "every_pass" if every_pass or self.at_stop else "final"
        call = Call(requests, updates, windows, self.at_stop)
        rows = round_up(self.batch_size, self.mesh.size) * self.sequences
        scheduler = Scheduler(self.mesh, rows, rows_a_call=rows)
        for program, groups in self._by_program(windows.requests if windows else requests):
            runner = self._runner(program)
            scheduler.add(call, (Group(runner, group) for group in groups))
            while scheduler.has_work:
                try:
                    scheduler.step()
                finally:  # Ctrl-C loses no text that has ended.
                    yield from (x for x in call.take() if x.finish_reason or every_pass)

    def compile(self, request: Request) -> None:
        """Compiles all that requests of this one's shape will need, and takes no step."""
        self._runner(self._program([request])).compile(request)

    def _by_program(
        self, requests: Iterable[Request]
    ) -> Iterator[tuple[Program, Iterable[list[Request]]]]:
        """Yields each program with the groups of requests that it runs, the longest first."""
        ordered = sorted(requests, key=lambda request: (-len(request.source), -len(request.given)))
        for _, alike in itertools.groupby(ordered, lambda request: untraced(request.sampler)):
            yield from itertools.groupby(chunks(alike, self.batch_size), self._program)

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

    def _runner(self, program: Program) -> Runner:
        kinds = self.token_kinds() if program.has_words else None
        shared = Shared(self.params, sharding.place(kinds, sharding.replicated(self.mesh)))
        return Runner(program, shared, self.batch_size, self.batch_size, timed=self.timed)
