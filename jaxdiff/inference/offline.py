"""Offline inference: requests that are all known beforehand, and so can be sorted by length."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jax.sharding import Mesh

from jaxdiff.data.encoding import chunks, padded_width
from jaxdiff.inference import memory_budget
from jaxdiff.inference.call import Call, Updates
from jaxdiff.inference.editing import Windows
from jaxdiff.inference.engine import Engine, Group
from jaxdiff.inference.kv_cache import CHUNK, KVCache
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.results import Answer
from jaxdiff.inference.runner import Batching, Runner
from jaxdiff.sampling.base import untraced
from jaxdiff.sampling.insertion import InsertionSampler
from jaxdiff.types import Params
from jaxdiff.utils.integers import ceil_divide, round_up

_LEAST_ROOM = 64  # Below it a smaller cache saves nothing that is worth a compilation.
_MOST_PREFILL_CHUNKS = 8  # It bounds the memory of one call.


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
    windows: Callable[[Sequence[Request]], Windows | None] = lambda requests: None
    max_memory: int = 0

    def run(
        self, requests: Iterable[Request], every_pass: bool = False, cache: KVCache | None = None
    ) -> Iterator[Answer]:
        """Yields each text's answer as it ends, or with `every_pass` from before the first on.

        Requests must differ in their numbers. They may differ in their seeds and traced options,
        and still share a batch. A `cache` may hold the start of a prompt.
        """
        requests = list(requests)
        cache = cache or KVCache()
        windows = self.windows(requests)
        updates: Updates = "every_pass" if every_pass or self.at_stop else "final"
        call = Call(requests, updates, windows, self.at_stop)
        for runner, groups in self._by_runner(windows.requests if windows else requests, cache):
            rows = round_up(runner.batching.batch_size, self.mesh.size) * self.sequences
            engine = Engine(self.mesh, cache, rows, rows_a_call=rows, has_budget=True)
            engine.add(call, (Group(runner, group) for group in groups))
            while engine.has_work:
                try:
                    engine.step()
                finally:  # Ctrl-C loses no text that has ended.
                    yield from (x for x in call.take() if x.finish_reason or every_pass)

    def compile(self, request: Request) -> None:
        """Compiles all that requests of this one's shape will need, and takes no step."""
        for runner, _ in self._by_runner([request], KVCache()):
            runner.compile(request)

    def _by_runner(
        self, requests: Iterable[Request], cache: KVCache
    ) -> Iterator[tuple[Runner, list[list[Request]]]]:
        """Yields a runner for each program, with its groups of requests, the longest first."""
        ordered = sorted(requests, key=lambda request: (-len(request.source), -len(request.given)))
        for _, alike in itertools.groupby(ordered, lambda request: untraced(request.sampler)):
            for program, batches in itertools.groupby(
                chunks(alike, self.batch_size), self._program
            ):
                own = list(itertools.chain.from_iterable(batches))
                runner = self._runner(program, own[0], cache)
                yield runner, list(chunks(own, runner.batching.batch_size))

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

    def _runner(self, program: Program, example: Request, cache: KVCache) -> Runner:
        """Returns the program's runner, within `max_memory`."""
        shared = Shared.of(program, self.params, self.token_kinds)
        size = self.batch_size
        rows = ceil_divide(size, self.mesh.size)
        # Other attention would copy the pages in each pass, which only a server's reuse repays.
        if program.can_page and program.model_spec.runtime.cpu_kernels:
            slots = rows * self.sequences * program.row_slots
            program = program.paged(min(slots, memory_budget.most_slots(self.max_memory, program)))
        else:
            size = min(size, memory_budget.most_requests(self.max_memory, program, shared, example))
        prefill_chunks = min(rows * ceil_divide(program.source_width, CHUNK), _MOST_PREFILL_CHUNKS)
        batching = Batching(size, size, max(prefill_chunks, 1))
        return Runner(program, shared, cache, batching, self.timed)
