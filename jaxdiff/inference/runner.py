"""Runs one compiled sampler on the devices, with rows that join and leave between its steps.

Requests are encoded in groups, whose rows move into the one running batch as it has places for
them. Offline, a group is a full batch. A server encodes each request singly, as it comes, and a
text that is alone takes its passes in that batch of one. No other sizes are compiled.
"""

import contextlib
import math
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxdiff.distributed import sharding
from jaxdiff.inference import programs
from jaxdiff.inference.call import Call
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Arrays, Program, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.results import Answer, FinishReason
from jaxdiff.networks.paged import CHUNK, PagedCache
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling import driver
from jaxdiff.sampling.driver import Loop, Progress
from jaxdiff.types import Cache
from jaxdiff.utils.integers import round_up

Place = tuple[int, ...]  # a device, and a row of it

# Each return to the host costs time, but a newcomer waits for it, unless it can interrupt the loop.
_FEW_PASSES = 2
_MANY_PASSES = 32
_SECONDS_BETWEEN_ANSWERS = 0.15
# Programs that threads started together could each hold some devices, and wait for the others.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(eq=False)
class _Text:
    """One of a request's texts, while it is being written."""

    call: Call
    request: Request
    sequence: int
    unread: range = range(0)  # the tokens of its source that the KV cache still lacks
    cached_tokens: int = 0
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

    def wanted(self) -> np.ndarray:
        """Returns a flag for each row of each device: whether it holds a text."""
        return np.reshape([place in self.texts for place in np.ndindex(self.shape)], self.shape)


class Runner:
    """Writes up to `batch_size` requests side by side. One thread may use it."""

    def __init__(
        self,
        program: Program,
        shared: Shared,
        batch_size: int,
        group_size: int,
        cache: KVCache | None = None,
        timed: bool = False,
    ) -> None:
        """`group_size` requests are encoded together: `batch_size`, or on one device 1.

        Without a `cache`, each row's state holds its own keys and values. If `timed`, compiling is
        kept out of the answers' seconds.
        """
        self.program = program
        self.has_logprobs = False  # known once it is compiled
        self._shared = shared
        self._batch_size = round_up(batch_size, program.mesh.size)
        self._group_size = round_up(group_size, program.mesh.size)
        self._encodes_singly = self._group_size < self._batch_size
        self._cache = cache
        self._timed = timed
        self._running: _Batch | None = None  # kept when it is empty, for its memory
        self._groups: list[_Batch] = []  # encoded, and with texts that are not in that batch
        self._pass_seconds = _SECONDS_BETWEEN_ANSWERS  # as last measured

    @property
    def rows_in_use(self) -> int:
        """How many rows no other text can take. Rows that go in step are all freed together."""
        if self.program.sampler.by_row:
            return len(self._texts)
        return sum(math.prod(group.shape) for group in self._groups)

    def held_by(self, call: Call) -> int:
        """Returns how many of its texts are this call's."""
        return sum(text.call is call for text in self._texts)

    def has_room(self, requests: Sequence[Request]) -> bool:
        """Returns whether there is memory now for the requests, with their longest answers."""
        if self._groups and self._group_size > 1:  # A second would take a full batch's memory.
            return False
        return not self._cache or self._cache.has_room(sum(map(self._most_tokens, requests)))

    def add(self, call: Call, requests: Sequence[Request]) -> None:
        """Encodes a group of requests, for which there must be room."""
        texts = [_Text(call, x, each) for x in requests for each in range(self.program.sequences)]
        group = self._encode(requests, texts)
        for text in texts if self._cache else ():
            source = text.request.source
            text.cached_tokens = self._pool.reserve(text, source, self._most_tokens(text.request))
            text.unread = range(text.cached_tokens, len(source) - 1)  # A pass reads the last.
        self._groups.append(group)

    def step(self, seen: np.uint32 | None, is_alone: bool, others_wait: bool) -> None:
        """Prefills a chunk of each prompt that has any left, and takes passes on the other texts.

        It returns early once `cpu.interrupts` has more than were `seen`, and if `others_wait` for a
        row, once a text ends. It takes few passes unless it `is_alone` on the devices.
        """
        for batch in self._batches:
            for place, text in list(batch.texts.items()):
                if text.call.is_aborted:
                    self._remove(batch, place)
                elif text.unread:
                    self._prefill(batch, text)
        for group in self._prefilled_groups():
            if any(x.passes < 0 and x.call.updates == "every_pass" for x in group.texts.values()):
                self._take_passes(group, 0, False, seen)
        batches = self._gather()
        if others_wait and self._wants_next_group():
            return
        most = self._most_passes(may_be_many=is_alone and seen is not None)
        until_any = others_wait or most != driver.NO_LIMIT or len(self._groups) > 0
        for batch in batches:
            self._take_passes(batch, most, until_any and self.program.sampler.by_row, seen)

    def fail(self, error: Exception) -> None:
        """Drops every text, and the running batch, whose memory a failed call may have taken."""
        texts = self._texts
        self._running, self._groups = None, []
        for text in texts:
            if self._cache:
                self._cache.release(text)
            text.call.fail(error)

    def compile(self, example: Request) -> None:
        """Compiles all that requests like this one will need, and leaves the KV cache alone."""
        mesh = self.program.mesh
        group = self._encode([example], [], ahead=True)
        self.has_logprobs = self._compile_advance(group).log_probabilities is not None
        if self._cache:
            arguments = self._prefill_arguments(group, self._cache.shapes, start=0)
            programs.prefill.lower(*arguments).compile()
        if not self.program.sampler.by_row or self._batch_size * self.program.sequences == 1:
            return
        running = group
        if self._encodes_singly:
            running = self._running = self._widened(group)
            self._compile_advance(running)
            programs.row_of.lower(mesh, running.arrays, np.int32(0)).compile()
        moves = np.zeros((mesh.size, 2), np.int32)
        programs.replace_row.lower(mesh, running.arrays, group.arrays, moves).compile()

    @property
    def _batches(self) -> list[_Batch]:
        return [self._running, *self._groups] if self._running else [*self._groups]

    @property
    def _texts(self) -> list[_Text]:
        return [text for batch in self._batches for text in list(batch.texts.values())]

    @property
    def _pool(self) -> KVCache:
        assert self._cache
        return self._cache

    def _prefilled_groups(self) -> list[_Batch]:
        return [x for x in self._groups if not any(text.unread for text in x.texts.values())]

    def _encode(
        self, requests: Sequence[Request], texts: Sequence[_Text], ahead: bool = False
    ) -> _Batch:
        """Returns the requests as a new batch. Copies of the last one fill it up."""
        spare = self._group_size - len(requests)
        rows = programs.as_rows(self.program, [*requests, *[requests[-1]] * spare])
        rows = sharding.place(rows, sharding.by_rows(self.program.mesh))
        arrays = self._run(texts, programs.start, self.program, self._shared, rows, ahead=ahead)
        return _Batch(arrays, dict(zip(np.ndindex(arrays[0].seeds.shape), texts, strict=False)))

    def _gather(self) -> list[_Batch]:
        """Moves texts into the running batch, and returns the batches that take the next passes."""
        groups = self._prefilled_groups()
        if not self.program.sampler.by_row:
            return groups
        running = self._running.texts if self._running else {}
        if self._encodes_singly and len(groups) + len(running) == 1:
            return groups or [self._narrowed()]  # A text that is alone pays for no idle rows.
        for group in groups:
            self._move_into_running(group)
        self._groups = [group for group in self._groups if group.texts]
        return [self._running] if self._running and self._running.texts else []

    def _wants_next_group(self) -> bool:
        """Returns whether the running batch has free rows that only a new group can fill."""
        if self._group_size == 1 or self._groups or not self._running:
            return False
        return not self._running.wanted().all()

    def _move_into_running(self, group: _Batch) -> None:
        """Gives each free place of the running batch to a text that waits on the same device."""
        if not (self._encodes_singly or (self._running and self._running.texts)):
            self._running, group.texts = _Batch(group.arrays, group.texts), {}
            return
        running = self._running = self._running or self._widened(group)
        while True:
            free, waits = ~running.wanted(), group.wanted()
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

    def _widened(self, group: _Batch) -> _Batch:
        """Returns an empty batch of the full size, with rows like that of a group of one."""
        return _Batch(programs.repeated(self.program.mesh, group.arrays, self._batch_size), {})

    def _narrowed(self) -> _Batch:
        """Moves the running batch's only text into a group of its own, and returns that."""
        assert self._running
        [((_, row), text)] = self._running.texts.items()
        arrays = programs.row_of(self.program.mesh, self._running.arrays, np.int32(row))
        self._running.texts = {}
        self._groups.append(_Batch(arrays, {(0, 0): text}))
        return self._groups[-1]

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
            try:
                has_ended = text.call.receive(answer_of(self.program.model_spec, text, row))
            except Exception as error:  # Its neighbours go on.
                text.call.fail(error)
                has_ended = True
            if has_ended:
                self._remove(batch, place)

    def _advance(self, batch: _Batch, *limits: Any) -> Progress:
        rows, loop = batch.arrays
        with self._cache.borrowed() if self._cache else contextlib.nullcontext() as pool:
            if pool:
                loop = _with_cache(loop, self._paged(pool, batch))
            arguments = self.program, self._shared, rows, loop, batch.wanted(), *limits
            loop, progress = self._run(batch.texts.values(), programs.advance, *arguments)
            if pool:
                pool[:] = loop.state.cache.pool
                loop = _with_cache(loop, None)
        batch.arrays = rows, loop
        return sharding.to_host(progress)

    def _compile_advance(self, batch: _Batch) -> Progress:
        """Returns the shapes of the batch's progress."""
        rows, loop = batch.arrays
        if self._cache:
            loop = _with_cache(loop, self._paged(self._cache.shapes, batch))
        limits = batch.wanted(), np.bool_(True), np.int32(0), interrupts.count(self.program.mesh)
        lowered = programs.advance.lower(self.program, self._shared, rows, loop, *limits)
        lowered.compile()
        return lowered.out_info[1]

    def _prefill(self, group: _Batch, text: _Text) -> None:
        """Reads the next chunk of a prompt. The others take passes before the chunk after it."""
        with self._pool.borrowed() as pool:
            arguments = self._prefill_arguments(group, pool, text.unread.start)
            pool[:] = self._run([text], programs.prefill, *arguments).pool
        text.unread = text.unread[CHUNK:]

    def _prefill_arguments(self, group: _Batch, pool: Any, start: int) -> tuple[Any, ...]:
        model = self.program.model_spec, self.program.mesh, self._shared.params
        return *model, group.arrays[0].memory, self._paged(pool, group), np.int32(start)

    def _paged(self, pool: Any, batch: _Batch) -> PagedCache:
        """Returns the pool, with the table of each row's slots."""
        texts = [batch.texts.get(place) for place in np.ndindex(batch.shape)]
        width = self.program.source_width + self.program.model_spec.task.room + 1
        return PagedCache(pool, self._pool.table(texts, width)[None])  # type: ignore[arg-type]

    def _most_tokens(self, request: Request) -> int:
        """Returns how many slots of the KV cache a request can fill."""
        return len(request.source) + cache_room(request, self.program.model_spec.task.room) + 1

    def _remove(self, batch: _Batch, place: Place) -> None:
        """Frees a text's row, and leaves what it has read for the conversation's next turn."""
        text = batch.texts[place]
        if self._cache and text.unread:
            self._cache.release(text)
        elif self._cache:
            state = batch.arrays[1].state
            length = np.asarray(state.length).reshape(batch.shape)[place]
            written = np.asarray(state.ids)[place][: length - 1].tolist()
            source = text.request.source
            self._cache.release(text, source, [*source[:-1], *written])
        del batch.texts[place]
        self._groups = [group for group in self._groups if group.texts]

    def _run(
        self, texts: Collection[_Text], function: Any, *arguments: Any, ahead: bool = False
    ) -> Any:
        """Returns a compiled function's result, and shares its time out among the texts.

        With `ahead` it is compiled first, while other threads still have the devices.
        """
        if ahead or self._timed:
            function.lower(*arguments).compile()
        with _ONE_AT_A_TIME:
            began = time.perf_counter()
            try:
                result = jax.block_until_ready(function(*arguments))
            except KeyboardInterrupt:  # The loop would otherwise run on to its end.
                interrupts.interrupt(self.program.mesh)
                raise
            seconds = time.perf_counter() - began
        for text in texts:
            text.seconds += seconds / len(texts)
        return result


def answer_of(model_spec: ModelSpec, text: _Text, row: Progress) -> Answer:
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
        cached_tokens=text.cached_tokens,
    )


def _with_cache(loop: Loop, cache: Cache) -> Loop:
    return loop._replace(state=loop.state._replace(cache=cache))
