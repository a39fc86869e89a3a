"""Runs `generate`, `infill` or `score` over a file, such that a job that is killed resumes.

A result is journalled under a hash of the job's settings, its place and its row. So a second run
takes over only what it would have computed itself, and a mended input loses only its mended rows.
"""

import contextlib
import hashlib
import json
import logging
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxdiff.cli import journal
from jaxdiff.cli.inputs import Input
from jaxdiff.cli.journal import Journal
from jaxdiff.cli.writers import STANDARD_OUTPUT, Columns, Record, fitting, write_records
from jaxdiff.data.columns import column_key
from jaxdiff.data.conversations import as_json
from jaxdiff.data.examples import Row
from jaxdiff.distributed import hosts
from jaxdiff.storage.ownership import Claimed
from jaxdiff.utils.files import is_stream
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

# Takes which results are done, and yields at least the others with their places, in any order.
Work = Callable[[Bool[np.ndarray, "results"]], Iterator[tuple[int, Record]]]
Results = Iterator[tuple[Row, Record | None]]  # A blank line has None.


@dataclass(frozen=True)
class BatchJob:
    """An input and an output. `settings` hold all else that decides a result."""

    rows: Input
    output: Claimed | None
    settings: str
    journal: Journal

    def seed(self, drawn: int) -> int:
        """Returns the seed with which this job first ran, which for a new job is `drawn`."""
        key = _key(self.settings, "seed")
        if key in self.journal:
            drawn = self.journal[key]
        else:
            self.journal.add(key, drawn)
        return hosts.first_hosts(drawn)

    def results(self, title: str, count: Callable[[Row], int], work: Work) -> Results:
        """Yields `count(row)` results for each row, in order. Only the first host gets them."""
        repeated = (row for row in self.rows.examples() for _ in range(count(row)))
        hashes = (self._key_of(place, row) for place, row in enumerate(repeated))
        keys = np.fromiter(hashes, np.uint64)
        done = hosts.first_hosts_array(np.array([int(key) in self.journal for key in keys], bool))
        computed = work(done)
        if not hosts.is_writer():
            deque(computed, maxlen=0)
            return
        if done.any():
            log.info("Resuming: %d of %d results are done.", done.sum(), len(done))
        with progress_bar(title, len(done), initial=int(done.sum())) as bar:
            waiting: dict[int, Record] = {}

            def result_at(place: int) -> Record:
                while not done[place] and place not in waiting:
                    finished, result = next(computed)
                    if not done[finished]:
                        self.journal.add(int(keys[finished]), result)
                        waiting[finished] = result
                        bar.update()
                return self.journal[int(keys[place])] if done[place] else waiting.pop(place)

            places = iter(range(len(done)))
            for row in self.rows:
                if row.is_blank:
                    yield row, None
                else:
                    yield from ((row, result_at(next(places))) for _ in range(count(row)))
        deque(computed, maxlen=0)  # Its remarks come at its end.

    def write(self, own: Columns, results: Results) -> None:
        """Writes a record for each result: these columns, and then the input's other ones."""
        others = self.rows.other_columns()
        names = _apart_from(own, others)

        def record(row: Row, result: Record) -> Record:
            values = row._asdict() | result
            carried = {new: row.record.get(old) for old, new in names.items()}
            return {name: values[name] for name in own} | carried

        records = (result and record(row, result) for row, result in results)
        if self.output and hosts.is_writer():
            columns = {**own, **{new: others[old] for old, new in names.items()}}
            write_records(self.output, columns, records)
        else:
            deque(records, maxlen=0)

    def _key_of(self, place: int, row: Row) -> int:
        # Its type tells a source that is missing from one that is empty.
        source = type(row.source).__name__, as_json(row.source)
        return _key(self.settings, place, source, row.references)


@contextlib.contextmanager
def opened(
    rows: Iterable[Row], read: Collection[str], output: Claimed | None, settings: str
) -> Iterator[BatchJob]:
    """Locks the output, and reads the rows, of whose columns those that are `read` are not kept."""
    with contextlib.ExitStack() as stack:
        kept = Journal()
        if (
            output
            and hosts.is_writer()
            and str(output) != STANDARD_OUTPUT
            and not is_stream(output)
        ):
            kept = stack.enter_context(journal.beside(output))
        scratch = stack.enter_context(tempfile.TemporaryFile())
        copied = Input(fitting(output, rows) if output else rows, read, scratch)
        yield BatchJob(copied, output, hashlib.sha256(settings.encode()).hexdigest(), kept)


def _apart_from(own: Collection[str], others: Mapping[str, type]) -> dict[str, str]:
    """Returns each other column's name in the output, where one like ours begins with `input_`."""
    names = {}
    taken = set(map(column_key, [*own, *others]))
    for name in others:
        new = name
        while column_key(name) in own and column_key(new) in taken:
            new = f"input_{new}"
        taken.add(column_key(new))
        names[name] = new
    return names


def _key(*parts: Any) -> int:
    digest = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest)
