"""The engine under all generation: `add` requests, `step` until they end, or `abort` them.

This is continuous batching: a waiting request starts as soon as a row and its memory are free.
`Model.generate` calls `step` in a loop of its own, and a server gives that loop a thread.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax.sharding import Mesh

from jaxdiff.inference.call import Call
from jaxdiff.inference.kv_cache import KVCache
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


class Engine:
    """Starts a group whenever fewer than `rows` rows are in use. Calls take turns to start one.

    No call starts another while it holds `rows_a_call`. Any thread may `add` and `abort`, and one
    may `step`. If it `has_budget`, each runner was sized to take all of the memory: those that
    share the paged `cache` may then run together, and any other runs alone.
    """

    def __init__(
        self, mesh: Mesh, cache: KVCache, rows: int, rows_a_call: int, has_budget: bool = False
    ) -> None:
        self.mesh = mesh
        self.cache = cache
        self._rows = rows
        self._rows_a_call = rows_a_call
        self._has_budget = has_budget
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
        """Queues a call's requests, of which there must be some."""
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

    def abort(self, call: Call) -> None:
        """Gives up what is unfinished of a call. Its rows are free after the step under way."""
        call.is_aborted = True

    def _next_group(self) -> tuple[Call, Group] | None:
        with self._lock:
            first = next((each for each in self._queue if self._may_start(each.call)), None)
            # None may pass a group that lacks memory, or it could wait for ever.
            if first is None or not self._has_room(*first.groups[0]):
                return None
            self._queue.remove(first)
            if len(first.groups) > 1:
                self._queue.append(first)
            return first.call, first.groups.popleft()

    def _may_start(self, call: Call) -> bool:
        held = sum(runner.held_by(call) for runner in self._runners)
        return held < self._rows_a_call and not call.is_aborted

    def _has_room(self, runner: Runner, requests: Sequence[Request]) -> bool:
        together = {runner, *self._runners}
        share_memory = len(together) == 1 or all(each.program.cache_slots for each in together)
        return (share_memory or not self._has_budget) and runner.has_room(requests)

    def _start(self, call: Call, group: Group) -> None:
        try:
            if group.runner.program.cache_slots or self._has_budget:
                self.cache.resize(group.runner.program)
            group.runner.add(call, group.requests)
        except Exception as error:
            call.fail(error)
        if group.runner not in self._runners:
            self._runners = [*self._runners, group.runner]
