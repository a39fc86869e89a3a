"""One request's texts, as the batcher's thread hands them to whoever asked."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.inference.editing import Windows
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer, at_stop

_MOST_UNREAD = 256  # passes of a text. A reader who falls further behind misses the oldest.


class Call:
    """A `lane.Caller`, which calls `wake` from the batcher's thread when it has news."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        requests: Sequence[Request],
        windows: Windows | None,
        max_tokens: int | None,
        every_pass: bool,
        wake: Callable[[], object],
    ) -> None:
        self.requests = requests
        self.every_pass = every_pass
        self.has_left = False
        self._tokenizer = tokenizer
        self._windows = windows
        self._max_tokens = max_tokens
        self._wake = wake
        self._lock = threading.Lock()
        self._unread = [deque[Answer](maxlen=_MOST_UNREAD if every_pass else 1) for _ in requests]
        self._error: Exception | None = None
        self.finished: dict[int, Answer] = {}  # those that have been taken, by their numbers

    @property
    def is_finished(self) -> bool:
        """Whether every text's last answer has been taken."""
        return len(self.finished) == len(self.requests)

    def take(self) -> list[Answer]:
        """Returns the new answers: one for `every_pass`, or else each text's latest."""
        if self._error:
            raise self._error
        with self._lock:
            answers = [answer for unread in self._unread for answer in unread]
            for unread in self._unread:
                unread.clear()
        self.finished |= {x.request.number: x for x in answers if x.finish_reason}
        return answers

    def leave(self) -> None:
        """Gives up whatever is unfinished, whose places are free after the turn under way."""
        self.has_left = True

    def receive(self, answer: Answer) -> bool:
        if self._windows:
            has_ended = bool(answer.finish_reason)
            shown = (
                self._windows.joined(answer, self.every_pass)
                if has_ended or self.every_pass
                else None
            )
        else:
            shown = self._at_limit(answer)
            shown = at_stop(self._tokenizer, shown) if answer.request.stop else shown
            has_ended = bool(shown.finish_reason)
        if shown:
            with self._lock:
                self._unread[shown.request.number].append(shown)
            self._wake()
        return has_ended

    def fail(self, error: Exception) -> None:
        self._error = error
        self.leave()
        self._wake()

    def _at_limit(self, answer: Answer) -> Answer:
        """Ends a text that has settled more than `max_tokens`. Of a draft, it cuts the one gap."""
        request = answer.request
        final = len(answer.ids) if answer.finish_reason else answer.settled
        if self._max_tokens is None or final <= len(request.given) + self._max_tokens:
            return answer
        [gap] = request.open_gaps
        most = gap + self._max_tokens
        ids = [*answer.ids[:most], *request.given[gap:]]
        scores = answer.log_probabilities and answer.log_probabilities[:most]
        return answer._replace(ids=ids, finish_reason="length", log_probabilities=scores)
