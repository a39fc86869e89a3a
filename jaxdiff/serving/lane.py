"""The texts that one compiled sampler is writing, which join and leave between its steps.

A text starts as a batch of one, and stays so while it is the only one. Several texts share a batch
of the full size. No other size is compiled.
"""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

import jax
import numpy as np

from jaxdiff.distributed import sharding
from jaxdiff.inference import programs
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer
from jaxdiff.inference.scheduler import answer_of, cache_room
from jaxdiff.networks.paged import CHUNK, PagedCache
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling.driver import Loop, Progress
from jaxdiff.serving import rows
from jaxdiff.serving.kv_cache import KVCache
from jaxdiff.serving.rows import Arrays
from jaxdiff.types import Cache

# Each turn costs a trip to the host, but a newcomer waits for its end, unless it can interrupt it.
_STEPS_A_TURN = 2
_LONG_TURN_SECONDS = 0.15
_MOST_STEPS_A_TURN = 32


class Caller(Protocol):
    """Whoever waits for a text."""

    every_pass: bool
    has_left: bool

    def receive(self, answer: Answer) -> bool:
        """Takes where the text stands, and returns whether that is its end."""

    def fail(self, error: Exception) -> None:
        """Learns that the text will not come."""


@dataclass(eq=False)
class _Text:
    caller: Caller
    request: Request
    arrays: Arrays | None  # None while it is in the full batch
    place: int = 0  # its row there
    unread: range = range(0)  # the tokens of its source that its cache still lacks
    cached_tokens: int = 0
    passes: int = -1  # at its last answer


class Lane:
    """Compiles when it is made, for requests like the `example`. One thread may use it."""

    def __init__(
        self, program: Program, shared: Shared, size: int, cache: KVCache | None, example: Request
    ) -> None:
        """Without a `cache`, each text's state holds any keys and values of its own."""
        self.program = program
        self._shared = shared
        self._model = program.model_spec, program.mesh, shared.params
        self._size = size if program.sampler.by_row else 1
        self._cache = cache
        self._texts: list[_Text] = []
        self._batch: Any = None
        self._step_seconds = _LONG_TURN_SECONDS  # as last measured

        alone = self._started(example)
        self.has_logprobs = self._compile_advance(alone).log_probabilities is not None
        if self._size > 1:
            self._batch = self._with_row(alone, 0)
            self._compile_advance(self._batch)
            rows.row_of(program.mesh, self._batch, np.int32(0))
        if cache:
            idle = PagedCache(cache.shapes, self._table([None]))
            rows.prefill.lower(*self._model, alone[0].memory, idle, np.int32(0)).compile()

    def __len__(self) -> int:
        return len(self._texts)

    def held_by(self, caller: Caller) -> int:
        """Returns how many of its texts are this caller's."""
        return sum(text.caller is caller for text in self._texts)

    def has_room(self, request: Request) -> bool:
        """Returns whether the KV cache can take the request now, with its longest answer."""
        return not self._cache or self._cache.has_room(self._most_tokens(request))

    def add(self, caller: Caller, request: Request) -> None:
        """Starts a text, which it must have room for, and a place unless its size is 1."""
        text = _Text(caller, request, self._started(request))
        if self._cache:
            known = self._cache.reserve(text, request.source, self._most_tokens(request))
            text.cached_tokens = known
            text.unread = range(known, len(request.source) - 1)  # The first pass reads the last.
        self._texts.append(text)

    def take_turn(self, is_alone: bool, seen: np.uint32 | None) -> None:
        """Reads a chunk of each source that has any left, and takes steps on the other texts.

        A lane that `is_alone` may take many, until `cpu.interrupts` has more than were `seen`.
        """
        for text in [text for text in self._texts if text.caller.has_left]:
            self._remove(text)
        for text in self._texts:
            if text.unread:
                self._prefill(text)
        for text in self._ready():
            if text.passes < 0 and text.caller.every_pass:
                self._step([text], seen, steps=0)

        ready = self._ready()
        steps = self._steps_a_turn(may_be_long=is_alone and seen is not None)
        if len(ready) > 1 and self._size > 1:
            self._gather(ready)
            self._step(ready, seen, steps)
            return
        for text in ready:
            text.arrays = self._own_arrays(text)
            self._step([text], seen, steps)

    def fail(self, error: Exception) -> None:
        """Drops every text, and the batch, whose memory a failed call may have taken."""
        texts, self._texts, self._batch = self._texts, [], None
        for text in texts:
            if self._cache:
                self._cache.release(text)
            text.caller.fail(error)

    def _ready(self) -> list[_Text]:
        return [text for text in self._texts if not text.unread]

    def _steps_a_turn(self, may_be_long: bool) -> int:
        if any(text.caller.every_pass or text.passes <= 0 for text in self._texts):
            return 1
        if not may_be_long:
            return _STEPS_A_TURN
        return min(math.ceil(_LONG_TURN_SECONDS / self._step_seconds), _MOST_STEPS_A_TURN)

    def _gather(self, texts: Sequence[_Text]) -> None:
        """Moves the texts into the full batch."""
        free = set(range(self._size)) - {text.place for text in texts if text.arrays is None}
        for text in texts:
            if text.arrays is not None:
                text.place = free.pop()
                self._batch = self._with_row(text.arrays, text.place)
                text.arrays = None

    def _step(self, texts: Sequence[_Text], seen: np.uint32 | None, steps: int) -> None:
        """Advances one text's own arrays, or the full batch, and hands out the answers."""
        own = texts[0].arrays
        places = [0] if own else [text.place for text in texts]
        by_place = dict(zip(places, texts, strict=True))
        began = time.perf_counter()
        arrays, progress = self._advance(own or self._batch, by_place, seen, steps)
        taken = int(progress.passes[0, places[0]]) - texts[0].passes
        self._step_seconds = (time.perf_counter() - began) / max(taken, 1)
        if own:
            texts[0].arrays = arrays
        else:
            self._batch = arrays
        for place, text in by_place.items():
            row = jax.tree.map(itemgetter((0, place)), progress)
            if row.passes == text.passes and not row.stopped:
                continue
            text.passes = int(row.passes)
            answer = answer_of(self.program.model_spec, text.request, row)
            try:
                has_ended = text.caller.receive(answer._replace(cached_tokens=text.cached_tokens))
            except Exception as error:  # Its neighbours go on.
                text.caller.fail(error)
                has_ended = True
            if has_ended:
                self._remove(text)

    def _remove(self, text: _Text) -> None:
        """Frees a text's place, and leaves what it has read for the conversation's next turn."""
        if self._cache and text.unread:
            self._cache.release(text)
        elif self._cache:
            state = self._own_arrays(text)[1].state
            written = np.asarray(state.ids)[0, 0, : np.asarray(state.length).item() - 1]
            source = text.request.source
            self._cache.release(text, source, [*source[:-1], *written.tolist()])
        self._texts.remove(text)

    def _most_tokens(self, request: Request) -> int:
        """Returns how many slots of the KV cache it can fill."""
        return len(request.source) + cache_room(request, self.program.model_spec.task.room) + 1

    def _table(self, texts: Sequence[_Text | None]) -> Any:
        assert self._cache
        width = self.program.source_width + self.program.model_spec.task.room + 1
        return self._cache.table(texts, width)[None]

    def _own_arrays(self, text: _Text) -> Arrays:
        return text.arrays or rows.row_of(self.program.mesh, self._batch, np.int32(text.place))

    def _started(self, request: Request) -> Arrays:
        row = programs.as_rows(self.program, [request])
        row = sharding.place(row, sharding.by_rows(self.program.mesh))
        return programs.start(self.program, self._shared, row)

    def _prefill(self, text: _Text) -> None:
        """Reads the next chunk of its prompt, and waits for that, so that newcomers get a turn."""
        assert self._cache and text.arrays
        prompt, start = text.arrays[0].memory, np.int32(text.unread.start)
        with self._cache.borrowed() as pool:
            cache = PagedCache(pool, self._table([text]))
            pool[:] = rows.prefill(*self._model, prompt, cache, start).pool
        text.unread = text.unread[CHUNK:]

    def _advance(
        self, arrays: Arrays, texts: Mapping[int, _Text], seen: np.uint32 | None, steps: int
    ) -> tuple[Arrays, Progress]:
        """Takes up to so many steps on the texts, which are given by their places in the arrays."""
        fixed, loop = arrays
        in_rows = [texts.get(place) for place in range(fixed.seeds.size)]
        limits = _limits(in_rows, seen, steps)
        advance = functools.partial(programs.advance, self.program, self._shared, fixed)
        if not self._cache:
            loop, progress = advance(loop, *limits)
            return (fixed, loop), sharding.to_host(progress)
        with self._cache.borrowed() as pool:
            cache = PagedCache(pool, self._table(in_rows))
            loop, progress = advance(_with_cache(loop, cache), *limits)
            pool[:] = loop.state.cache.pool
        return (fixed, _with_cache(loop, None)), sharding.to_host(progress)

    def _compile_advance(self, arrays: Arrays) -> Progress:
        """Returns the shapes of its progress. It runs nothing, since the cache may be in use."""
        fixed, loop = arrays
        idle = [None] * fixed.seeds.size
        if self._cache:
            loop = _with_cache(loop, PagedCache(self._cache.shapes, self._table(idle)))
        limits = _limits(idle, interrupts.count(self.program.mesh), steps=0)
        lowered = programs.advance.lower(self.program, self._shared, fixed, loop, *limits)
        lowered.compile()
        return lowered.out_info[1]

    def _with_row(self, row: Arrays, place: int) -> Arrays:
        """Returns the full batch with this row in it. The old one gives up its memory."""
        batch = self._batch or rows.repeated(self.program.mesh, row, self._size)
        moves = np.array([[place, 0]], np.int32)
        return programs.replace_row(self.program.mesh, batch, row, moves)


def _limits(in_rows: Sequence[_Text | None], seen: np.uint32 | None, steps: int) -> tuple[Any, ...]:
    """Returns the last arguments of `programs.advance`, by which it returns when any text ends."""
    wanted = np.array([[text is not None for text in in_rows]])
    return wanted, np.bool_(True), np.int32(steps), seen


def _with_cache(loop: Loop, cache: Cache) -> Loop:
    return loop._replace(state=loop.state._replace(cache=cache))
