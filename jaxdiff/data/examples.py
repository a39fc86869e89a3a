"""Source and target texts from any location that a config can name."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdiff.data import readers
from jaxdiff.data.catalogues import catalogue_rows
from jaxdiff.data.tasks import task_rows
from jaxdiff.data.templates import Template, column_key
from jaxdiff.errors import UserError, require

MOST_HELD_OUT = 1000
_GLGE_HELP = (
    " MSNews and MSQG come only in the GLGE archive: get it from https://github.com/microsoft/glge, "
    "then point data.train and data.eval at its train.src and dev.src."
)


class Example(NamedTuple):
    source: str
    target: str


def is_file(location: str) -> bool:
    return not location.startswith(("hf:", "tfds:", "task:"))


def check_exists(location: str) -> None:
    if is_file(location):
        hint = _GLGE_HELP if readers.file_format(location) == ".src" else ""
        require(not Path(location).is_dir(), f"{location} is a folder; name a file.")
        require(Path(location).exists(), f"{location} does not exist.{hint}")


def version(location: str) -> list[Any]:
    """Changes when the data does, without reading it."""
    paths = {Path(location), readers.glge_targets(Path(location))} if is_file(location) else set()
    stats = [path.stat() for path in sorted(paths) if path.exists()]
    return [location, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]]


def read_examples(location: str, source: str, target: str) -> Iterator[Example]:
    """`source` and `target` are templates. An empty one is not read, and gives empty texts."""
    check_exists(location)
    kind = readers.file_format(location) if is_file(location) else ""
    if kind == ".src" and (target or readers.glge_targets(Path(location)).exists()):
        pairs = readers.glge_pairs(Path(location))
        return (Example(first if source else "", second if target else "") for first, second in pairs)
    if kind in (".src", ".txt"):
        require(not (source and target), f"{location} is plain text, but sources and targets are both needed here.")
        texts = (text for _, text in readers.text_rows(Path(location)))
        return (Example(text, "") if source else Example("", text) for text in texts)

    templates = [Template(text) if text else None for text in (source, target)]
    columns = [column for template in templates if template for column in template.columns]
    if is_file(location):
        rows = readers.table_rows(Path(location), columns)
    else:
        rows = task_rows(location) if location.startswith("task:") else catalogue_rows(location)
    cells = (select_cells(where, row, columns) for where, row in rows)
    return (Example(*(template.fill(row) if template else "" for template in templates)) for row in cells)


def select_cells(where: str, row: Any, columns: Sequence[str]) -> dict[str, str]:
    require(isinstance(row, Mapping), f"{where}: a row must be an object with named columns.")
    found = dict(_flatten(row))
    cells = {}
    for column in columns:
        names = [name for name in found if column_key(name) == column]
        if not names:
            raise UserError(
                f"{where}: there is no column {column!r}. The columns are: {', '.join(found)[:300]}. "
                "data.source and data.target name the ones that are read."
            )
        require(len(names) == 1, f"{where}: {' and '.join(names)} could each be the column {column!r}.")
        cells[column] = _as_text(where, column, found[names[0]])
    size = sum(map(len, cells.values()))
    limit = readers.MAX_ROW_CHARACTERS
    require(size <= limit, f"{where}: a row may have at most {limit:,} characters.")
    return cells


def _flatten(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested objects become dotted names, and the first of SQuAD's `answers` becomes `answer`."""
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
    answers = row.get("answers")
    if not prefix and "answer" not in row and isinstance(answers, Mapping | list):
        texts = answers.get("text") if isinstance(answers, Mapping) else answers
        first = next(iter(texts), "") if isinstance(texts, list | np.ndarray) else texts
        yield "answer", first.get("text") if isinstance(first, Mapping) else first


def _as_text(where: str, column: str, value: Any) -> str:
    require(not isinstance(value, list | np.ndarray), f"{where}: the column {column!r} holds a list, not text.")
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError as error:
        raise UserError(f"{where}: the column {column!r} is not valid UTF-8 text.") from error


def identity(example: Example) -> str:
    """Rows that share a source are held out together, so that none is both trained on and scored."""
    return hashlib.blake2b((example.source or example.target).strip().encode(), digest_size=8).hexdigest()


def choose_held_out(read: Callable[[], Iterable[Example]]) -> list[Example]:
    """One row in twenty, and at most MOST_HELD_OUT. The choice does not depend on the order of the rows."""
    count = sum(1 for example in read() if example.target.strip())
    usable = (example for example in read() if example.target.strip())
    return heapq.nsmallest(min(MOST_HELD_OUT, -(-count // 20)), usable, key=identity)
