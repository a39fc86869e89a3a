"""The one thread that runs the network. It starts texts that wait, and gives each lane its turn."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from jax.sharding import Mesh

from jaxdiff.inference.requests import Request
from jaxdiff.ops.cpu import interrupts
from jaxdiff.serving.lane import Caller, Lane


class _Waiting(NamedTuple):
    caller: Caller
    texts: deque[tuple[Lane, Request]]


class Batcher:
    """Writes at most `size` texts at a time.

    Callers with several take turns to start one, and none of them has all the places.
    """

    def __init__(self, size: int, mesh: Mesh) -> None:
        self._mesh = mesh
        self._size = size
        self._lanes: list[Lane] = []  # those that hold a text
        self._queue: deque[_Waiting] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="batcher", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        """How many texts are being written."""
        return sum(map(len, self._lanes))

    @property
    def waiting(self) -> int:
        """How many have not begun."""
        with self._changed:
            return sum(len(each.texts) for each in self._queue)

    def submit(self, caller: Caller, texts: Iterable[tuple[Lane, Request]]) -> None:
        """Queues a caller's texts."""
        with self._changed:
            self._queue.append(_Waiting(caller, deque(texts)))
            self._changed.notify()
        interrupts.interrupt(self._mesh)

    def close(self) -> None:
        """Returns once the turn under way has ended. No other follows."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._has_work():
            seen = interrupts.count(self._mesh)  # Whoever is queued later ends the turn.
            while self.running < self._size and (text := self._next_text()):
                self._start(*text)
            for lane in self._lanes:
                try:
                    lane.take_turn(len(self._lanes) == 1, seen)
                except Exception as error:  # The other lanes, and later requests, go on.
                    lane.fail(error)
            self._lanes = [lane for lane in self._lanes if len(lane)]

    def _has_work(self) -> bool:
        """Waits for some, and returns False once it is closed."""
        with self._changed:
            self._queue = deque(each for each in self._queue if not each.caller.has_left)
            self._changed.wait_for(lambda: self._is_closed or self._queue or self._lanes)
            return not self._is_closed

    def _next_text(self) -> tuple[Caller, Lane, Request] | None:
        with self._changed:
            first = next(filter(self._may_start, self._queue), None)
            if first is None:
                return None
            lane, request = first.texts[0]
            if not lane.has_room(request):  # None may pass it, or a long one could wait for ever.
                return None
            self._queue.remove(first)
            if len(first.texts) > 1:
                self._queue.append(first)
            return first.caller, *first.texts.popleft()

    def _may_start(self, waiting: _Waiting) -> bool:
        held = sum(lane.held_by(waiting.caller) for lane in self._lanes)
        return held < max(self._size - 1, 1)

    def _start(self, caller: Caller, lane: Lane, request: Request) -> None:
        try:
            lane.add(caller, request)
        except Exception as error:
            caller.fail(error)
        if lane not in self._lanes:
            self._lanes = [*self._lanes, lane]
