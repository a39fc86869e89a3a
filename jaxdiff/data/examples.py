"""Source and target texts from any location that a config can name."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jaxdiff.data import locations, readers
from jaxdiff.data.columns import has_columns
from jaxdiff.data.damage import damaged
from jaxdiff.data.hub_and_tfds import catalogue_rows
from jaxdiff.data.json_rows import BLANK
from jaxdiff.data.locations import File
from jaxdiff.data.synthetic import task_rows
from jaxdiff.data.templates import Template
from jaxdiff.errors import UserError, require
from jaxdiff.utils.limits import MAX_ROW_CHARACTERS

MOST_HELD_OUT = 1000


class Example(NamedTuple):
    """What is trained on."""

    source: str
    target: str


class Row(NamedTuple):
    """What a file holds: a source with all of its references, and where that is."""

    source: str
    references: tuple[str, ...]  # one at least, which may be empty
    line: int = 0  # or the row's number, in a format without lines
    file: str = ""
    is_blank: bool = False  # a line with nothing on it, which is no example
    record: Mapping[str, Any] = {}  # all of its columns, as they were read

    @property
    def has_target(self) -> bool:
        """Whether the first reference is more than white space."""
        return bool(self.references[0].strip())


class Reading(NamedTuple):
    """How a location is read. An empty template is not read, and gives empty texts."""

    source: str
    target: str
    encoding: str = "utf-8"
    format: str = ""  # of a file whose name does not say
    damage: str = ""  # makes the source of a row that has only a target

    @classmethod
    def of(cls, data: Any) -> "Reading":
        """From a config's `data` section."""
        return cls(data.source, data.target, data.encoding, data.format, data.damage)

    def columns(self) -> list[str]:
        """Returns the columns that its templates name."""
        templates = [Template(text) for text in (self.source, self.target) if text]
        return [column for template in templates for column in template.columns]


def read_examples(location: str, *reading: str) -> Iterator[Example]:
    """`reading` is the fields of a Reading. A row with several references gives an example each."""
    return examples_of(read_rows(location, Reading(*reading)))


def examples_of(rows: Iterable[Row]) -> Iterator[Example]:
    """An example for each reference of each row."""
    return (Example(row.source, target) for row in rows for target in row.references)


def read_rows(location: str, reading: Reading) -> Iterator[Row]:
    """The rows of a file, a data set or a generated task, without the blank lines."""
    return (row for row in read_lines(location, reading) if not row.is_blank)


def read_lines(location: str, reading: Reading) -> Iterator[Row]:
    """The rows, and the blank lines between them."""
    if not locations.is_file(location):
        records = task_rows(location) if location.startswith("task:") else catalogue_rows(location)
        yield from _filled(enumerate(records, 1), reading, f"{location}, row", "")
        return
    with locations.opened(location) as files:
        for file in files:
            with readers.naming_faults(file):
                file = _with_format(file, reading)
                yield from _of_file(file, reading)


def is_plain_text(location: str, reading: Reading) -> bool:
    """Whether it holds texts alone, with no sources."""
    if not locations.everything_read(location):
        return False
    with locations.opened(location) as (first, *_), readers.naming_faults(first):
        return _with_format(first, reading).format == "txt"


def _with_format(file: File, reading: Reading) -> File:
    if file.format or reading.format:
        return file._replace(format=file.format or reading.format)
    require(
        file.was_piped,
        f"{file.name}: the name must end in .{', .'.join(locations.FORMATS)}, then perhaps in "
        ".gz, .bz2, .xz, .zst or .zip. Or name its format, as in --config.data.format=csv.",
    )
    return file._replace(format=readers.format_of_pipe(file, reading.encoding, reading.columns()))


def _of_file(file: File, reading: Reading) -> Iterator[Row]:
    name = file.name
    if file.format not in readers.PLAIN_TEXT:
        records = readers.rows(file, reading.encoding, reading.columns())
        return _filled(records, reading, f"{file.name}, {readers.unit(file)}", name)
    if file.format == "src" and (reading.target or readers.glge_targets(file)):
        pairs = readers.glge_pairs(file, reading.encoding)
    else:
        require(
            reading.damage or not (reading.source and reading.target),
            f"{file.name} is plain text, but sources and targets are both needed here.",
        )
        texts = readers.text_rows(file, reading.encoding)
        pairs = (
            (number, text if text is BLANK else _pair(text, reading)) for number, text in texts
        )
    return (
        _blank(number, name)
        if pair is BLANK
        else Row(reading.source and pair[0], (reading.target and pair[1],), number, name)
        for number, pair in pairs
    )


def _pair(text: str, reading: Reading) -> tuple[str, str]:
    """Returns the source and the target of a plain text. A source to edit is never damaged."""
    return damaged(reading.damage, text) if reading.damage and reading.target else text, text


def _filled(
    records: Iterable[tuple[int, Any]], reading: Reading, place: str, name: str
) -> Iterator[Row]:
    source, target = (Template(text) if text else None for text in reading[:2])
    for number, record in records:
        if record is BLANK:
            yield _blank(number, name)
            continue
        try:
            is_clean = (
                source and target and reading.damage and not has_columns(record, source.columns)
            )
            text = source.source(record) if source and not is_clean else ""
            references = target.alternatives(record) if target else ("",)
            text = damaged(reading.damage, references[0]) if is_clean else text
            if len(text) + sum(map(len, references)) > MAX_ROW_CHARACTERS:
                raise UserError(f"a row may have at most {MAX_ROW_CHARACTERS:,} characters.")
        except UserError as error:
            raise UserError(f"{place} {number}: {error}") from error
        yield Row(text, references, number, name, record=record)


def _blank(number: int, name: str) -> Row:
    return Row("", ("",), number, name, is_blank=True)


def identity(row: Row) -> str:
    """Rows that share a source are held out together, so that none is trained on and scored."""
    text = row.source or row.references[0]
    return hashlib.blake2b(text.strip().encode(), digest_size=8).hexdigest()


def choose_held_out(read: Callable[[], Iterable[Row]]) -> list[Row]:
    """One row in twenty, and at most MOST_HELD_OUT, whatever the order of the rows."""
    count = sum(row.has_target for row in read())
    usable = (row for row in read() if row.has_target)
    wanted = min(MOST_HELD_OUT, -(-count // 20))
    return heapq.nsmallest(wanted, usable, key=identity)
