"""Rows that a Python program holds: strings, pairs, mappings or chats, in a list or a frame."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from jaxdiff.data.columns import cell
from jaxdiff.data.conversations import as_json, is_conversation
from jaxdiff.data.examples import Reading, Row
from jaxdiff.data.templates import Template
from jaxdiff.errors import UserError, require
from jaxdiff.utils.files import json_line, private_cache
from jaxdiff.utils.limits import MAX_ROW_CHARACTERS

T = TypeVar("T")

Record = str | tuple[str, Any] | Mapping[str, Any]
Data = Iterable[Record] | Any  # or a data frame

_TEXT = Template("text")


def is_one(data: Any) -> bool:
    """Whether it is one string, one chat, or one row by its columns, in place of many."""
    return isinstance(data, str | Mapping) or is_conversation(data)


def as_row(record: Any) -> Any:
    """Returns a chat as a row, whose target is the assistant's last message, and all else as is."""
    return {"messages": record} if is_conversation(record) else record


def records(data: Any, name: str) -> Iterable[Any]:
    """A data frame iterates over its columns, where its rows are meant."""
    has_rows = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    require(
        has_rows and not isinstance(data, Mapping),
        f"{name} must be rows: a list, a data frame or a Dataset, and not a {type(data).__name__}."
        + " Choose one split, or make a data frame of the columns." * isinstance(data, Mapping),
    )
    if not hasattr(data, "columns"):
        return data
    if hasattr(data, "notna"):  # pandas, which has several values for a missing one
        return data.astype(object).where(data.notna(), None).to_dict("records")
    import pyarrow

    return pyarrow.table(data).to_pylist()


def each(data: Data, name: str, read: Callable[[Any], T]) -> Iterator[T]:
    """`read` of every record, whose number any error then gives."""
    rows = records([data] if is_one(data) else data, f"{name}s")

    def numbered(number: int, record: Any) -> T:
        try:
            return read(record)
        except UserError as error:
            raise UserError(f"{name} {number}: {error}") from error

    return (numbered(number, record) for number, record in enumerate(rows, 1))


def text_of(text: Any) -> str:
    """Refuses what is no string, or cannot be encoded."""
    require(isinstance(text, str), f"a string is needed, and not a {type(text).__name__}.")
    return _within_limit(_TEXT.text({"text": text}))


def source_of(template: str, record: Record) -> str:
    """A string, a chat or a pair's first is the source with its template filled in already."""
    if isinstance(record, Mapping):
        return _within_limit(Template(template).source(record))
    return _within_limit(_TEXT.text({"text": record if is_one(record) else _pair(record)[0]}))


def _within_limit(text: str) -> str:
    require(
        len(text) <= MAX_ROW_CHARACTERS,
        f"it has {len(text):,} characters, and may have at most {MAX_ROW_CHARACTERS:,}.",
    )
    return text


def row_of(reading: Reading, record: Record) -> Row:
    """A source with its references. Where no source is read, a string is the target."""
    record = as_row(record)
    if isinstance(record, Mapping):
        references = Template(reading.target).alternatives(record)
    elif isinstance(record, str):
        require(not reading.source, "this model needs a source with each target, as in a pair.")
        references = (text_of(record),)
    else:
        _, target = _pair(record)
        require(reading.source, "this model takes no source, so give it strings and not pairs.")
        references = _TEXT.alternatives({"text": target})
    source = reading.source and source_of(reading.source, record)
    require(
        len(source) + sum(map(len, references)) <= MAX_ROW_CHARACTERS,
        f"a row may have at most {MAX_ROW_CHARACTERS:,} characters.",
    )
    return Row(source, references)


def kept_in_cache(data: Iterable[Record], reading: Reading, split: str) -> str:
    """A file of the columns that are read, named by its content so that the same rows resume."""
    columns = reading.columns()

    def line(record: Record) -> str:
        record = as_row(record)
        if not isinstance(record, Mapping):
            values = [record] if isinstance(record, str) else list(_pair(record))
            values = values if reading.target else values[:1]
            require(
                len(values) == len(columns),
                f"it must fill the columns that data.source and data.target name: {columns}.",
            )
            record = dict(zip(columns, values, strict=True))
        return json_line({column: as_json(cell(record, column)) for column in columns})

    folder = private_cache("rows")
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        copy = Path(staging, "rows")
        with copy.open("w", encoding="utf-8", newline="") as file:
            file.writelines(each(data, f"{split}, row", line))
        require(copy.stat().st_size, f"{split} has no rows.")
        with copy.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()[:24]
        kept = folder / f"{split}-{digest}.jsonl"
        if not kept.exists():  # A newer file would be tokenized again.
            os.replace(copy, kept)
    return str(kept)


def _pair(record: Any) -> tuple[Any, Any]:
    require(
        isinstance(record, tuple | list) and len(record) == 2,
        "it is neither a string, a pair nor a mapping of columns.",
    )
    return record[0], record[1]
