"""Runs one compiled sampler on the devices, with rows that join and leave between its steps.

Requests are encoded in groups. A text waits in its group until its prompt is prefilled, and the one
running batch has a free row on its device. Offline, a group is a full batch. A server's group is
one request, and a text that is alone takes its passes there. No other sizes are compiled.
"""

import contextlib
import math
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdiff.distributed import sharding
from jaxdiff.inference import executables, programs
from jaxdiff.inference.call import Call
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Arrays, Program, Rows, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.results import Answer, FinishReason
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling import driver
from jaxdiff.sampling.driver import Loop, Progress
from jaxdiff.types import Cache
from jaxdiff.utils.integers import ceil_divide

Place = tuple[int, ...]  # a device, and a row of it

# Each return to the host costs time, but a newcomer waits for it, unless it can interrupt the loop.
_FEW_PASSES = 2
_MANY_PASSES = 32
_SECONDS_BETWEEN_ANSWERS = 0.15
# Programs that threads started together could each hold some devices, and wait for the others.
_ONE_AT_A_TIME = threading.Lock()


class Batching(NamedTuple):
    """How many requests and tokens the devices take at a time."""

    batch_size: int  # requests that are written side by side
    group_size: int  # those that are encoded together: `batch_size`, or 1
    prefill_chunks: int = 1  # of `kv_cache.CHUNK` tokens, in one call on each device

    @property
    def is_one_by_one(self) -> bool:
        """Whether each request starts by itself, as in a server, or in a call for one text."""
        return self.group_size == 1


@dataclass(eq=False)
class _Text:
    """One of a request's texts, while it is being written."""

    call: Call
    request: Request
    sequence: int
    passes: int = -1  # at its last answer
    seconds: float = 0.0


@dataclass(eq=False)
class _Batch:
    """Rows on the devices, and the unfinished texts that they hold."""

    arrays: Arrays
    texts: dict[Place, _Text]

    @property
    def shape(self) -> tuple[int, ...]:
        """Its numbers of devices, and of rows on each."""
        return self.arrays[0].seeds.shape

    def flags(self, places: Collection[Place]) -> np.ndarray:
        """Returns a flag for each row of each device: whether it is among these places."""
        return np.reshape([place in places for place in np.ndindex(self.shape)], self.shape)

    def owners(self) -> list[list[_Text | None]]:
        """Returns the text in each row of each device."""
        devices, rows = self.shape
        return [[self.texts.get((device, row)) for row in range(rows)] for device in range(devices)]


class Runner:
    """Writes the texts of one Program. One thread may use it."""

    def __init__(
        self, program: Program, shared: Shared, cache: KVCache, batching: Batching, timed: bool
    ) -> None:
        """If `timed`, compiling is kept out of the answers' seconds."""
        self.program = program
        self.has_logprobs = False  # known once it is compiled
        self._shared = shared
        self._cache = cache if program.cache_slots else None
        self.batching = batching
        self._timed = timed
        # In requests, on each device.
        self._batch_rows = ceil_divide(batching.batch_size, program.mesh.size)
        self._group_rows = ceil_divide(batching.group_size, program.mesh.size)
        self._running: _Batch | None = None
        self._encoded: list[
            _Batch
        ] = []  # a batch for each group whose texts are not yet in that one
        self._pass_seconds = _SECONDS_BETWEEN_ANSWERS  # as last measured

    @property
    def rows_in_use(self) -> int:
        """How many rows no other text can take. Rows that go in step are all freed together."""
        if self.program.sampler.by_row:
            return len(self._texts)
        return sum(math.prod(group.shape) for group in self._encoded)

    def held_by(self, call: Call) -> int:
        """Returns how many of its texts are this call's."""
        return sum(text.call is call for text in self._texts)

    def has_room(self, requests: Sequence[Request]) -> bool:
        """Returns whether there is memory now for this group."""
        if not self.batching.is_one_by_one:
            return not self._encoded  # A second one would take a full batch's memory.
        may_wait = self._cache or len(self._encoded) < self._batch_rows
        return bool(may_wait and self._devices_for(requests[0]))

    def add(self, call: Call, requests: Sequence[Request]) -> None:
        """Encodes a group of requests, for which there must be room."""
        texts = [_Text(call, x, each) for x in requests for each in range(self.program.sequences)]
        arrays = self._run(texts, programs.start, self.program, self._shared, self._rows(requests))
        places: list[Place] = list(np.ndindex(arrays[0].seeds.shape))
        if self.batching.is_one_by_one:  # Every device has a copy of it.
            device = self._devices_for(requests[0])[0]
            places = [(device, row) for row in range(len(texts))]
        self._encoded.append(_Batch(arrays, dict(zip(places, texts, strict=False))))
        self._reserve_slots()

    def step(self, seen: np.uint32 | None, is_alone: bool, others_wait: bool) -> None:
        """Prefills, moves the texts that are ready into the running batch, and takes passes.

        It returns early once `cpu.interrupts` has more than were `seen`, and if `others_wait` for a
        row, once a text ends. It takes few passes unless it `is_alone` on the devices.
        """
        for batch in self._batches:
            for place, text in list(batch.texts.items()):
                if text.call.is_aborted:
                    self._remove(batch, place)
        self._reserve_slots()
        self._prefill()
        for group in self._encoded:  # A replay starts with the state before any pass.
            texts = group.texts.values()
            is_new = any(text.passes < 0 and text.call.updates == "every_pass" for text in texts)
            if is_new and self._ready(group):
                self._take_passes(group, 0, False, seen)
        batches = self._batches_to_advance()
        if others_wait and self._wants_next_group():
            return
        most = self._most_passes(may_be_many=is_alone and seen is not None)
        until_any = others_wait or most != driver.NO_LIMIT or len(self._encoded) > 0
        for batch in batches:
            self._take_passes(batch, most, until_any and self.program.sampler.by_row, seen)

    def fail(self, error: Exception) -> None:
        """Drops every text, and the running batch, whose memory a failed call may have taken."""
        texts = self._texts
        self._running, self._encoded = None, []
        for text in texts:
            if self._cache:
                self._cache.release(text)
            text.call.fail(error)

    def compile(self, example: Request) -> None:
        """Compiles all that requests like this one will need. It takes no memory for them."""
        mesh, ahead = self.program.mesh, executables.compile_ahead
        group = _Batch(ahead(programs.start, self.program, self._shared, self._rows([example])), {})
        self.has_logprobs = self._compile_advance(group).log_probabilities is not None
        if self._cache:
            ahead(programs.prefill, *self._prefill_arguments([], self._cache.compile(self.program)))
        rows = mesh.size * self._batch_rows * self.program.sequences
        if rows == 1 or not self.program.sampler.by_row:  # No row ever moves.
            return
        copies = self._batch_rows // self._group_rows
        running = _Batch(ahead(programs.repeated, mesh, copies, group.arrays), {})
        if copies > 1:
            self._compile_advance(running)
            ahead(programs.row_of, mesh, running.arrays, np.int32(0))
        moves = np.zeros((mesh.size, 2), np.int32)
        ahead(programs.replace_row, mesh, running.arrays, group.arrays, moves)

    @property
    def _batches(self) -> list[_Batch]:
        return [self._running, *self._encoded] if self._running else [*self._encoded]

    @property
    def _texts(self) -> list[_Text]:
        return [text for batch in self._batches for text in list(batch.texts.values())]

    def _devices_for(self, request: Request) -> list[int]:
        """Returns those with a row and slots for it, by how much of it they cache, and by load."""
        load = Counter(device for batch in self._batches for device, _ in list(batch.texts))
        rows = self._batch_rows * self.program.sequences
        devices = [device for device in range(self.program.mesh.size) if load[device] < rows]
        devices.sort(key=load.__getitem__)
        if not self._cache:
            return devices
        return self._cache.with_room(devices, request.source, self._most_tokens(request))

    def _rows(self, requests: Sequence[Request]) -> Rows:
        """Returns the requests on the devices, in a group that copies of the last one fill up."""
        spare = self._group_rows * self.program.mesh.size - len(requests)
        rows = programs.as_rows(self.program, [*requests, *[requests[-1]] * spare])
        return sharding.place(rows, sharding.by_rows(self.program.mesh))

    def _most_tokens(self, request: Request) -> int:
        """Returns how many slots of the KV cache a request can fill."""
        return len(request.source) + cache_room(request, self.program.model_spec.task.room) + 1

    def _reserve_slots(self) -> None:
        """Gives slots of the paged KV cache to each waiting text for which there is room."""
        if not self._cache:
            return
        for group in self._encoded:
            for (device, row), text in group.texts.items():
                first = group.texts.get((device, row - text.sequence))  # of its request's texts
                tokens = self._most_tokens(text.request)
                self._cache.reserve(text, device, text.request.source, tokens, twin=first)

    def _prefill(self) -> None:
        """Reads prompts into the paged KV cache. In a server, passes come between the chunks."""
        for group in self._encoded:
            texts = list(group.texts.values())
            while self._cache and self._cache.has_unread(texts):
                with self._cache.borrowed() as pool:
                    arguments = self._prefill_arguments(texts, pool)
                    pool[:] = self._run(texts, programs.prefill, *arguments).pool
                if self.batching.is_one_by_one:
                    break

    def _prefill_arguments(self, texts: Sequence[_Text], pool: Any) -> tuple[Any, ...]:
        assert self._cache
        program = self.program
        chunks = self._cache.next_chunks(texts, pool, program, self.batching.prefill_chunks)
        return program.model_spec, program.mesh, self._shared.params, *chunks

    def _ready(self, group: _Batch) -> list[Place]:
        """Returns the places of a group's texts whose prompts have been read."""
        if not self._cache:
            return list(group.texts)
        if self._cache.has_unread(group.texts.values()):  # Another may share these slots.
            return []
        return [place for place, text in group.texts.items() if self._cache.holds(text)]

    def _batches_to_advance(self) -> list[_Batch]:
        """Moves texts into the running batch, and returns the batches that take the next passes."""
        groups = [group for group in self._encoded if self._ready(group)]
        if not self.program.sampler.by_row:
            return groups
        running = self._running.texts if self._running else {}
        if self._group_rows < self._batch_rows and len(groups) + len(running) == 1:
            return groups or [self._alone_in_a_group()]  # It pays for no idle rows.
        for group in groups:
            self._move_into_running(group)
        self._encoded = [group for group in self._encoded if group.texts]
        return [self._running] if self._running and self._running.texts else []

    def _wants_next_group(self) -> bool:
        """Returns whether the running batch has free rows that only a new group can fill."""
        if self.batching.is_one_by_one or self._encoded or not self._running:
            return False
        return len(self._running.texts) < math.prod(self._running.shape)

    def _move_into_running(self, group: _Batch) -> None:
        """Gives each free row of the running batch to a text that is ready on the same device."""
        is_full_size = self._group_rows == self._batch_rows
        is_ready = len(self._ready(group)) == len(group.texts)
        if is_full_size and is_ready and not (self._running and self._running.texts):
            self._running, group.texts = _Batch(group.arrays, group.texts), {}
            return
        running = self._running = self._running or self._empty_batch(group)
        while True:
            free, waits = ~running.flags(running.texts), group.flags(self._ready(group))
            moving = free.any(axis=1) & waits.any(axis=1)
            if not moving.any():
                return
            places = np.where(moving, free.argmax(axis=1), free.shape[1])
            rows = waits.argmax(axis=1)
            for device in np.flatnonzero(moving).tolist():
                running.texts[device, places[device]] = group.texts.pop((device, rows[device]))
            moves = np.stack([places, rows], axis=1).astype(np.int32)
            arguments = self.program.mesh, running.arrays, group.arrays, moves
            running.arrays = self._run(running.texts.values(), programs.replace_row, *arguments)

    def _empty_batch(self, group: _Batch) -> _Batch:
        """Returns a batch of the full size, with rows like the group's."""
        copies = self._batch_rows // self._group_rows
        return _Batch(self._run([], programs.repeated, self.program.mesh, copies, group.arrays), {})

    def _alone_in_a_group(self) -> _Batch:
        """Moves the running batch's only text into a group of its own, and returns that."""
        assert self._running
        [((device, row), text)] = self._running.texts.items()
        arrays = self._run(
            [], programs.row_of, self.program.mesh, self._running.arrays, np.int32(row)
        )
        self._running.texts = {}
        self._encoded.append(_Batch(arrays, {(device, 0): text}))
        return self._encoded[-1]

    def _most_passes(self, may_be_many: bool) -> int:
        """Returns how many passes may be taken before some caller wants an answer."""
        updates = {text.call.updates for text in self._texts}
        if updates == {"final"}:
            return driver.NO_LIMIT
        if "every_pass" in updates or any(text.passes <= 0 for text in self._texts):
            return 1
        if not may_be_many:
            return _FEW_PASSES
        return min(math.ceil(_SECONDS_BETWEEN_ANSWERS / self._pass_seconds), _MANY_PASSES)

    def _take_passes(
        self, batch: _Batch, most: int, until_any: bool, seen: np.uint32 | None
    ) -> None:
        """Advances the batch, as `driver.advance` does, and hands each call its answers."""
        began = time.perf_counter()
        progress = self._advance(batch, np.bool_(until_any), np.int32(most), seen)
        taken = max(int(progress.passes[at]) - text.passes for at, text in batch.texts.items())
        self._pass_seconds = (time.perf_counter() - began) / max(taken, 1)
        for place, text in list(batch.texts.items()):
            has_news = progress.passes[place] != text.passes and text.call.updates != "final"
            text.passes = int(progress.passes[place])
            if not (has_news or progress.stopped[place]):
                continue
            row = jax.tree.map(itemgetter(place), progress)
            cached_tokens = self._cache.cached_tokens(text) if self._cache else 0
            answer = _answer_of(self.program.model_spec, text, row, cached_tokens)
            try:
                has_ended = text.call.receive(answer)
            except Exception as error:  # Its neighbours go on.
                text.call.fail(error)
                has_ended = True
            if has_ended:
                self._remove(batch, place)

    def _advance(self, batch: _Batch, *limits: Any) -> Progress:
        with self._cache.borrowed() if self._cache else contextlib.nullcontext() as pool:
            arguments = *self._advance_arguments(batch, pool), *limits
            loop, progress = self._run(batch.texts.values(), programs.advance, *arguments)
            if pool:
                pool[:] = loop.state.cache.pool
                loop = _with_cache(loop, None)
        batch.arrays = batch.arrays[0], loop
        return sharding.to_host(progress)

    def _compile_advance(self, batch: _Batch) -> Progress:
        """Returns the shapes of the batch's progress."""
        pool = self._cache and self._cache.compile(self.program)
        limits = np.bool_(True), np.int32(0), interrupts.count(self.program.mesh)
        arguments = *self._advance_arguments(batch, pool), *limits
        return executables.compile_ahead(programs.advance, *arguments)[1]

    def _advance_arguments(self, batch: _Batch, pool: Any) -> tuple[Any, ...]:
        rows, loop = batch.arrays
        if self._cache:
            cache = self._cache.paged(pool, batch.owners(), self.program.row_slots)
            loop = _with_cache(loop, cache)
        return self.program, self._shared, rows, loop, batch.flags(batch.texts)

    def _remove(self, batch: _Batch, place: Place) -> None:
        """Frees a text's row, and leaves what it has read for the conversation's next turn."""
        text = batch.texts.pop(place)
        if self._cache:
            keeps = self._cache.keeps_conversations
            self._cache.release(text, _tokens_read(batch, place) if keeps else [])
        self._encoded = [group for group in self._encoded if group.texts]
        if not self._texts:
            self._running = None

    def _run(self, texts: Collection[_Text], function: Any, *arguments: Any) -> Any:
        """Returns a compiled function's result, and shares its time out among the texts."""
        if self._timed:
            executables.compile_ahead(function, *arguments)
        with _ONE_AT_A_TIME:
            began = time.perf_counter()
            try:
                result = jax.block_until_ready(executables.call(function, *arguments))
            except KeyboardInterrupt:  # The loop would otherwise run on to its end.
                interrupts.interrupt(self.program.mesh)
                raise
            seconds = time.perf_counter() - began
        for text in texts:
            text.seconds += seconds / len(texts)
        return result


def _answer_of(model_spec: ModelSpec, text: _Text, row: Progress, cached_tokens: int) -> Answer:
    """Returns the answer that one row of a batch's progress holds."""
    ids, length = row.output.tokens if row.stopped else row.text
    scores = row.log_probabilities
    reason: FinishReason | None = "end" if row.stopped else None
    if row.stopped and row.output.unfinished:
        grows = model_spec.method.needs.infills
        has_room = length < model_spec.task.room if grows else row.wants_steps
        reason = "steps" if has_room else "length"
    return Answer(
        request=text.request,
        sequence=text.sequence,
        ids=ids[:length].tolist(),
        passes=int(row.passes),
        finish_reason=reason,
        settled=int(row.settled),
        seconds=text.seconds,
        previews=[each[:size].tolist() for each, size in zip(*row.previews, strict=True)],
        chosen=int(row.chosen),
        log_probabilities=None if scores is None else scores[:length].tolist(),
        cached_tokens=cached_tokens,
    )


def _tokens_read(batch: _Batch, place: Place) -> list[int]:
    """Returns those after the prefill that a left-to-right row has in the KV cache."""
    state = batch.arrays[1].state
    length = np.asarray(state.length).reshape(batch.shape)[place]
    return np.asarray(state.ids)[place][: length - 1].tolist()


def _with_cache(loop: Loop, cache: Cache) -> Loop:
    return loop._replace(state=loop.state._replace(cache=cache))
