"""The results that a batch job has finished, kept beside its output until that is whole."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from jaxdiff.utils import locks
from jaxdiff.utils.files import journal_name, json_line


class Journal:
    """Values by key, in a file with a line of JSON for each. Without a file it keeps nothing."""

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        offset = 0
        for line in file or ():
            with contextlib.suppress(ValueError, TypeError):  # A kill may have cut a line short.
                key, _ = json.loads(line)
                self._offsets[key] = offset
            offset += len(line)
        if file and offset:
            file.write(b"\n")

    def __contains__(self, key: int) -> bool:
        """Returns whether an earlier run left a value under this key."""
        return key in self._offsets

    def __getitem__(self, key: int) -> Any:
        assert self._file
        self._file.seek(self._offsets[key])
        return json.loads(self._file.readline())[1]

    def add(self, key: int, value: Any) -> None:
        """Writes the value at once, so that it outlives the process."""
        if self._file:
            self._file.write(json_line([key, value]).encode())
            self._file.flush()


@contextlib.contextmanager
def beside(output: Path) -> Iterator[Journal]:
    """Opens the output's journal, and keeps other jobs out. The block's success deletes it."""
    path = journal_name(output)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f"{path.name}.lock")
    busy = f"Another job is writing to {output}. Wait for it, or choose another --output."
    with locks.locked(lock, wait=False, refusal=busy):
        try:
            with open(path, "a+b", opener=functools.partial(os.open, mode=0o600)) as file:
                file.seek(0)
                yield Journal(file)
                file.truncate(0)
        finally:
            if path.exists() and not path.stat().st_size:
                path.unlink()
            lock.unlink(missing_ok=True)
