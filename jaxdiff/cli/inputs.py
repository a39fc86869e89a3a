"""A batch job's input, which is read whole before any work, so that a broken row shows at once."""

import base64
import json
import math
import pickle
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO, Any

from jaxdiff.data.columns import column_key
from jaxdiff.data.examples import Row
from jaxdiff.data.json_rows import Number

_MOST_DIGITS = 40  # A longer number stays text.
_MOST_EXACT = 2**53  # A float, and so a spreadsheet, rounds a larger integer.


class Input:
    """Rows, copied to a `scratch` file. Each keeps the columns that are not `read`."""

    def __init__(self, rows: Iterable[Row], read: Collection[str], scratch: IO[bytes]) -> None:
        self._file = scratch
        self.lines = 0
        self.blank_lines = 0
        self._types: dict[str, set[type]] = defaultdict(set)
        for row in rows:
            others = _as_json(
                {k: x for k, x in row.record.items() if column_key(str(k)) not in read}
            )
            for name, value in others.items():
                self._types[name] |= _type_of(value)
            pickle.dump(row._replace(record=others), scratch)
            self.lines += 1
            self.blank_lines += row.is_blank

    def __iter__(self) -> Iterator[Row]:
        offset = 0
        for _ in range(self.lines):
            self._file.seek(offset)  # Another iterator may have moved on.
            row = pickle.load(self._file)
            offset = self._file.tell()
            yield row

    def examples(self) -> Iterator[Row]:
        """Yields the rows that are not blank lines."""
        return (row for row in self if not row.is_blank)

    def other_columns(self) -> dict[str, type]:
        """Returns the columns that are not read, each with a type that holds all of its values."""
        simple: list[tuple[set[type], type]] = [({bool}, bool), ({int}, int), ({int, float}, float)]
        return {
            name: next((kind for held, kind in simple if found and found <= held), str)
            for name, found in self._types.items()
        }


def _as_json(value: Any) -> Any:
    """Returns the value in JSON's types: a date as text, bytes in base64, and NaN as missing."""
    if isinstance(value, Number) and len(value) <= _MOST_DIGITS:
        value = json.loads(value)
    if isinstance(value, Mapping):
        return {_as_json(str(key)): _as_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, int | float | None):
        return value
    text = (
        base64.b64encode(value) if isinstance(value, bytes) else str(value).encode(errors="replace")
    )
    return text.decode()


def _type_of(value: Any) -> set[type]:
    if type(value) is int and abs(value) > _MOST_EXACT:
        return {str}
    return set() if value is None else {type(value)}
