"""The texts that one compiled sampler is writing, which join and leave between its steps.

A text starts as a batch of one, and stays so while it is the only one. Several texts share a batch
of the full size. No other size is compiled.
"""

import math
import time
from collections.abc import Sequence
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
from jaxdiff.inference.scheduler import answer_of
from jaxdiff.networks.contiguous import CHUNK
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling.driver import Progress
from jaxdiff.serving import rows
from jaxdiff.serving.prompt_cache import Entry, PromptCache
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
        self, program: Program, shared: Shared, size: int, prompts: PromptCache, example: Request
    ) -> None:
        self.program = program
        self._shared = shared
        self._size = size if program.sampler.by_row else 1
        self._prompts = prompts
        self._texts: list[_Text] = []
        self._batch: Any = None
        self._step_seconds = _LONG_TURN_SECONDS  # as last measured

        seen = interrupts.count(program.mesh)
        alone = self._started(example)
        if program.model_spec.contiguous:
            copy = rows.repeated(program, alone[1].state.cache, 1)
            alone = self._read_chunk(_with_cache(alone, copy), 0)
        alone, progress = self._advance(alone, [0], seen, steps=0)
        self.has_logprobs = progress.log_probabilities is not None
        if self._size > 1:
            self._batch, _ = self._advance(self._with_row(alone, 0), [0], seen, steps=0)
            rows.row_of(program, self._batch, np.int32(0))
        if program.model_spec.contiguous:
            # So a lack of memory shows now, and no request waits for the system to hand out pages.
            jax.block_until_ready([self._started(example) for _ in range(size + prompts.size)])

    def __len__(self) -> int:
        return len(self._texts)

    def held_by(self, caller: Caller) -> int:
        """Returns how many of its texts are this caller's."""
        return sum(text.caller is caller for text in self._texts)

    def add(self, caller: Caller, request: Request) -> None:
        """Starts a text. There must be fewer than the lane's size, unless that is 1."""
        text = _Text(caller, request, self._started(request))
        assert text.arrays is not None
        if self.program.model_spec.contiguous:
            known, cache = self._prompts.longest_prefix(request.source, text.arrays[1].state.cache)
            if known:
                text.arrays = _with_cache(text.arrays, rows.repeated(self.program, cache, 1))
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
            if text.unread and text.arrays:
                text.arrays = self._read_chunk(text.arrays, text.unread.start)
                text.unread = text.unread[CHUNK:]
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
        began = time.perf_counter()
        arrays, progress = self._advance(own or self._batch, places, seen, steps)
        taken = int(progress.passes[0, places[0]]) - texts[0].passes
        self._step_seconds = (time.perf_counter() - began) / max(taken, 1)
        if own:
            texts[0].arrays = arrays
        else:
            self._batch = arrays
        for text, place in zip(texts, places, strict=True):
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
        """Frees a text's place, and keeps its cache for the conversation's next turn."""
        self._texts.remove(text)
        if self.program.model_spec.contiguous and self._prompts.size and not text.unread:
            state = self._own_arrays(text)[1].state
            written = np.asarray(state.ids)[0, 0, : np.asarray(state.length).item() - 1]
            source = text.request.source
            self._prompts.add(Entry(source, [*source[:-1], *written.tolist()], state.cache))

    def _own_arrays(self, text: _Text) -> Arrays:
        return text.arrays or rows.row_of(self.program, self._batch, np.int32(text.place))

    def _started(self, request: Request) -> Arrays:
        row = programs.as_rows(self.program, [request])
        row = sharding.place(row, sharding.by_rows(self.program.mesh))
        return programs.start(self.program, self._shared, row)

    def _read_chunk(self, arrays: Arrays, start: int) -> Arrays:
        memory, cache = arrays[0].memory, arrays[1].state.cache
        cache = rows.read_chunk(self.program, self._shared, memory, cache, np.int32(start))
        # Or the turn would end at once, and queue all chunks ahead of any newcomer.
        return _with_cache(arrays, jax.block_until_ready(cache))

    def _advance(
        self, arrays: Arrays, places: list[int], seen: np.uint32 | None, steps: int
    ) -> tuple[Arrays, Progress]:
        wanted = np.zeros(arrays[0].seeds.shape, bool)
        wanted[0, places] = True
        limits = wanted, np.bool_(True), np.int32(steps), seen
        loop, progress = programs.advance(self.program, self._shared, *arrays, *limits)
        return (arrays[0], loop), sharding.to_host(progress)

    def _with_row(self, row: Arrays, place: int) -> Arrays:
        """Returns the full batch with this row in it. The old one gives up its memory."""
        batch = self._batch or rows.repeated(self.program, row, self._size)
        moves = np.array([[place, 0]], np.int32)
        return programs.replace_row(self.program.mesh, batch, row, moves)


def _with_cache(arrays: Arrays, cache: Cache) -> Arrays:
    fixed, loop = arrays
    return fixed, loop._replace(state=loop.state._replace(cache=cache))
