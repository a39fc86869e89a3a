"""Runs requests to edit a source of any length, each as one row for every window of it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from jaxdiff.inference import edited
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer
from jaxdiff.inference.scheduler import Scheduler


@dataclass(frozen=True)
class WindowScheduler:
    """A Scheduler for requests whose `source` is a whole text's tokens, with none around them."""

    scheduler: Scheduler

    def compile(self, request: Request) -> None:
        """Compiles for sources that are as long as this one with their control tokens."""
        self.scheduler.compile(request)

    def run(self, requests: Iterable[Request], every_pass: bool = False) -> Iterator[Answer]:
        """Yields what `Scheduler.run` would, if the network had positions for any source."""
        task = self.scheduler.model_spec.task
        before, after = task.framing.around_source(task.vocabulary)
        room = self.scheduler.max_source_len - len(before) - len(after)
        if task.room >= room:  # Its targets are no shorter, so a window needs room to grow.
            room = min(room, max(1, 3 * task.room // 4))
        wholes = {request.number: request for request in requests}
        parts = {number: edited.windows(len(x.source), room) for number, x in wholes.items()}
        rows = (
            whole._replace(
                source=[*before, *whole.source[part.start : part.stop], *after], window=part
            )
            for number, whole in wholes.items()
            for part in parts[number]
        )
        latest: dict[tuple[int, int], dict[range, Answer]] = defaultdict(dict)
        for answer in self.scheduler.run(rows, every_pass):
            number = answer.request.number
            own = latest[number, answer.sequence]
            own[answer.request.window] = answer
            if every_pass or len(own) == len(parts[number]):
                yield _whole(wholes[number], parts[number], own)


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
