"""Rows from JSON Lines, and from the shapes in which tools save a table as JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxdiff.data.columns import column_key, has_columns
from jaxdiff.data.lines import lines
from jaxdiff.data.locations import File
from jaxdiff.errors import UserError, require
from jaxdiff.utils.limits import MAX_NESTING


class Number(str):
    """A JSON number, as it was typed."""


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else name,
)
_SPACE = re.compile(r"\s*")
_TOO_DEEP = f"JSON may be nested at most {MAX_NESTING} deep."
BLANK: Any = object()  # stands for a line with nothing on it


def from_lines(file: File, encoding: str) -> Iterator[tuple[int, Any]]:
    """Each line's number and its value, which is BLANK for a line with nothing on it."""
    for number, line in enumerate(lines(file, encoding), 1):
        if not line.strip():
            yield number, BLANK
            continue
        try:
            row = _DECODER.decode(line)
            if len(line) > 2 * MAX_NESTING and line.count("[") + line.count("{") > MAX_NESTING:
                _check_nesting(row)
        except json.JSONDecodeError as error:
            fault = f"not valid JSON ({error.msg}, column {error.colno})."
            raise UserError(f"{file.name}, line {number}: {fault}") from error
        except RecursionError as error:
            raise UserError(f"{file.name}, line {number}: {_TOO_DEEP}") from error
        yield number, row


def from_document(file: File, encoding: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """A document usually holds one value, but JSON Lines are often saved as .json too."""
    values = list(_values(file, "".join(lines(file, encoding, limit=0))))
    if len(values) == 1 and isinstance(values[0], dict):
        values = _rows_of_object(file, values[0], columns)
    rows = (row for value in values for row in (value if isinstance(value, list) else [value]))
    return enumerate((flat for row in rows for flat in _squad_questions(row)), 1)


def _values(file: File, text: str) -> Iterator[Any]:
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, start)
            _check_nesting(value)
        except json.JSONDecodeError as error:
            fault = f"not valid JSON ({error.msg})."
            raise UserError(f"{file.name}, line {error.lineno}: {fault}") from error
        except RecursionError as error:
            raise UserError(f"{file.name}: {_TOO_DEEP}") from error
        yield value


def _check_nesting(value: Any) -> None:
    """Python's own limit differs between its versions."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nests = [x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)]
        if not nests:
            return
        level = [item for nest in nests for item in nest]
    raise RecursionError


def _rows_of_object(file: File, document: dict[str, Any], columns: Sequence[str]) -> list[Any]:
    values = list(document.values())
    names_whole_fields = set(columns) <= set(map(column_key, document))
    if names_whole_fields and all(isinstance(value, dict) for value in values):  # as pandas saves
        indices = dict.fromkeys(index for value in values for index in value)
        return [{name: cells.get(index) for name, cells in document.items()} for index in indices]
    if names_whole_fields and all(isinstance(value, list) for value in values):
        sizes = ", ".join(f"{name} has {len(cells)}" for name, cells in document.items())
        require(
            len(set(map(len, values))) == 1, f"{file.name}: the columns differ in length: {sizes}."
        )
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    if has_columns(document, columns):
        return [document]
    if _is_list_of(list, document.get("data")) and _is_list_of(str, document.get("columns")):
        return [dict(zip(document["columns"], cells, strict=False)) for cells in document["data"]]
    if _is_list_of(dict, values):
        return [{"id": key} | row for key, row in document.items()]
    tables = [name for name, value in document.items() if value and _is_list_of(dict, value)]
    if isinstance(document.get("data"), list):
        return document["data"]
    require(
        len(tables) <= 1,
        f"{file.name} holds several tables: {', '.join(tables)}. Save each in a file of its own.",
    )
    return document[tables[0]] if tables else [document]


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _squad_questions(row: Any) -> list[Any]:
    """SQuAD nests questions in paragraphs in articles. Any other row stays as it is."""
    paragraphs = row.get("paragraphs") if isinstance(row, dict) else None
    if not (paragraphs and _is_list_of(dict, paragraphs)):
        return [row]
    if not all(_is_list_of(dict, paragraph.get("qas")) for paragraph in paragraphs):
        return [row]
    flat = (row | paragraph | question for paragraph in paragraphs for question in paragraph["qas"])
    return [{k: x for k, x in each.items() if k not in ("paragraphs", "qas")} for each in flat]
