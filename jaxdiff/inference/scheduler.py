"""Continuous batching: starts waiting requests as rows become free, and steps every runner.

`Model.generate` calls `step` in a loop of its own, and a server gives that loop a thread.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from jaxdiff.inference.call import Call
from jaxdiff.inference.requests import Request
from jaxdiff.inference.runner import Runner
from jaxdiff.ops.cpu import interrupts


class Group(NamedTuple):
    """Requests that are encoded together, and the runner that will write them."""

    runner: Runner
    requests: Sequence[Request]


class _Waiting(NamedTuple):
    call: Call
    groups: deque[Group]


class Scheduler:
    """Starts a group whenever fewer than `rows` rows are in use. Calls take turns to start one.

    No call starts another while it holds `rows_a_call`. Any thread may `add`, and one may `step`.
    """

    def __init__(self, mesh: Mesh, rows: int, rows_a_call: int) -> None:
        self.mesh = mesh
        self._rows = rows
        self._rows_a_call = rows_a_call
        self._runners: list[Runner] = []  # those that hold a text
        self._queue: deque[_Waiting] = deque()
        self._lock = threading.Lock()

    @property
    def running(self) -> int:
        """How many rows are in use."""
        return sum(runner.rows_in_use for runner in self._runners)

    @property
    def waiting(self) -> int:
        """How many requests have not begun."""
        with self._lock:
            return sum(len(group.requests) for each in self._queue for group in each.groups)

    @property
    def has_work(self) -> bool:
        """Whether any request waits or runs."""
        return bool(self._queue or self._runners)

    def add(self, call: Call, groups: Iterable[Group]) -> None:
        """Queues a call's requests, of which there must be some. `call.abort` withdraws them."""
        with self._lock:
            self._queue.append(_Waiting(call, deque(groups)))

    def step(self) -> None:
        """Starts the requests that have room, and advances all. Each call gets its answers."""
        seen = interrupts.count(self.mesh)  # An interrupt after this one ends the step early.
        while self.running < self._rows and (starting := self._next_group()):
            self._start(*starting)
        for runner in self._runners:
            try:
                runner.step(seen, is_alone=len(self._runners) == 1, others_wait=bool(self._queue))
            except Exception as error:  # The other runners, and later requests, go on.
                runner.fail(error)
        self._runners = [runner for runner in self._runners if runner.rows_in_use]
        with self._lock:
            self._queue = deque(each for each in self._queue if not each.call.is_aborted)

    def _next_group(self) -> tuple[Call, Group] | None:
        with self._lock:
            first = next((each for each in self._queue if self._may_start(each.call)), None)
            if first is None:
                return None
            runner, requests = first.groups[0]
            if not runner.has_room(requests):  # None may pass it, or it could wait for ever.
                return None
            self._queue.remove(first)
            if len(first.groups) > 1:
                self._queue.append(first)
            return first.call, first.groups.popleft()

    def _may_start(self, call: Call) -> bool:
        held = sum(runner.held_by(call) for runner in self._runners)
        return held < self._rows_a_call and not call.is_aborted

    def _start(self, call: Call, group: Group) -> None:
        try:
            group.runner.add(call, group.requests)
        except Exception as error:
            call.fail(error)
        if group.runner not in self._runners:
            self._runners = [*self._runners, group.runner]
