"""The texts that one caller asked for, as the engine hands their answers back."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal

from jaxdiff.inference.editing import Windows
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer

# Which answers a caller wants: only a text's last, also its latest so far, or one for each pass.
Updates = Literal["final", "latest", "every_pass"]
_MOST_UNREAD = 256  # passes of a text. A reader who falls further behind misses the oldest.


class Call:
    """Holds answers until they are taken, which another thread than the engine's may do."""

    def __init__(
        self,
        requests: Sequence[Request],
        updates: Updates,
        windows: Windows | None = None,
        end_early: Callable[[Answer], Answer] | None = None,
        wake: Callable[[], object] = lambda: None,
    ) -> None:
        """`end_early` may end a text, as at a stop string. `wake` is called when there is news."""
        self.requests = requests
        self.updates = updates
        self.is_aborted = False
        self.finished: dict[int, Answer] = {}  # those that have been taken, by their numbers
        self._windows = windows
        self._end_early = end_early
        self._wake = wake
        self._lock = threading.Lock()
        self._unread: dict[tuple[int, int], deque[Answer]] = {}
        self._error: Exception | None = None

    @property
    def is_finished(self) -> bool:
        """Whether a last answer has been taken for every request."""
        return len(self.finished) == len(self.requests)

    def take(self) -> list[Answer]:
        """Returns the new answers, or raises the error that stopped them."""
        if self._error:
            raise self._error
        with self._lock:
            unread, self._unread = self._unread, {}
        answers = [answer for of_one_text in unread.values() for answer in of_one_text]
        self.finished |= {x.request.number: x for x in answers if x.finish_reason}
        return answers

    def receive(self, answer: Answer) -> bool:
        """Takes where a row stands, and returns whether it has ended."""
        if not self._windows:
            answer = self._end_early(answer) if self._end_early else answer
            self._keep(answer)
            return bool(answer.finish_reason)
        has_ended = bool(answer.finish_reason)
        every_pass = self.updates == "every_pass"
        if (has_ended or every_pass) and (whole := self._windows.joined(answer, every_pass)):
            self._keep(whole)
        return has_ended

    def fail(self, error: Exception) -> None:
        """Aborts the call, with an error for `take` to raise."""
        self._error = error
        self.is_aborted = True
        self._wake()

    def _keep(self, answer: Answer) -> None:
        text = answer.request.number, answer.sequence
        most = _MOST_UNREAD if self.updates == "every_pass" else 1
        with self._lock:
            self._unread.setdefault(text, deque(maxlen=most)).append(answer)
        self._wake()
