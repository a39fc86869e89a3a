"""Turns a request to edit a long source into one for each window, and joins their answers."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from jaxdiff.inference import edited
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer
from jaxdiff.types import Task


class Windows:
    """The windows of requests whose `source` is a whole text's tokens, with none around them."""

    def __init__(self, task: Task, max_source_len: int, requests: Iterable[Request]) -> None:
        before, after = task.framing.around_source(task.vocabulary)
        room = max_source_len - len(before) - len(after)
        if task.room >= room:  # Its targets are no shorter, so a window needs room to grow.
            room = min(room, max(1, 3 * task.room // 4))
        self._wholes = {request.number: request for request in requests}
        self._parts = {n: edited.windows(len(x.source), room) for n, x in self._wholes.items()}
        self._latest: dict[tuple[int, int], dict[range, Answer]] = defaultdict(dict)
        self.requests = [
            whole._replace(
                source=[*before, *whole.source[part.start : part.stop], *after], window=part
            )
            for number, whole in self._wholes.items()
            for part in self._parts[number]
        ]

    def joined(self, answer: Answer, every_pass: bool) -> Answer | None:
        """Takes a window's answer. Returns its text's, once all have one or for `every_pass`."""
        number = answer.request.number
        own = self._latest[number, answer.sequence]
        own[answer.request.window] = answer
        if every_pass or len(own) == len(self._parts[number]):
            return _whole(self._wholes[number], self._parts[number], own)
        return None


def _whole(request: Request, parts: Sequence[range], answers: dict[range, Answer]) -> Answer:
    """Returns a request's answer from its windows', some of which may not have begun."""
    changes = [
        edited.changes_in(part, request.source, answers[part].ids) if part in answers else []
        for part in parts
    ]
    joined = edited.joined(parts, changes)
    ids = edited.changed(request.source, joined)
    reasons = [answers[part].finish_reason if part in answers else None for part in parts]
    unusual = itertools.filterfalse(lambda reason: reason == "end", reasons)
    return Answer(
        request=request,
        sequence=next(iter(answers.values())).sequence,
        ids=ids,
        finish_reason=None if None in reasons else next(unusual, "end"),
        passes=max(answer.passes for answer in answers.values()),
        seconds=sum(answer.seconds for answer in answers.values()),
        previews=[ids],
        changes=joined,
    )
