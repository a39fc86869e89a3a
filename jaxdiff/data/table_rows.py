"""Rows under a header: CSV, TSV and spreadsheets."""

import csv
import datetime
import io
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxdiff.data.columns import column_key
from jaxdiff.data.json_rows import BLANK
from jaxdiff.data.lines import lines
from jaxdiff.data.locations import File
from jaxdiff.errors import UserError, require
from jaxdiff.utils.limits import MAX_ROW_CHARACTERS

log = logging.getLogger(__name__)

Cells = Iterator[tuple[int, list[str]]]  # each row's number, and its cells
_ROWS_ABOVE_HEADER = 100


class Header(NamedTuple):
    """The line that names a table's columns. `has_columns` is whether it has all those wanted."""

    lines_above: int
    text: str
    separator: str
    has_columns: bool


def from_delimited(file: File, encoding: str, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """Each row of a CSV or TSV file with its line's number. The header decides the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    separators = "\t,;|" if file.format == "tsv" else ",;\t|"
    header = find_header(file, encoding, columns, separators)
    if header is None:
        return iter(())
    start, line, separator, _ = header

    def body() -> Iterator[str]:
        return itertools.islice(lines(file, encoding), start, None)

    is_quoted = _is_quoted(file, body(), separator)
    reader = csv.reader(
        body(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
        strict=True,
        # A space after a separator is text, unless the header shows it to be the file's style.
        skipinitialspace=separator != "\t" and f"{separator} " in line,
    )
    return _under_header(f"{file.name}, line", _numbered(file, reader, start), columns, separator)


def find_header(
    file: File, encoding: str, columns: Sequence[str], separators: str
) -> Header | None:
    """The first line that holds the columns, or else the first that comes nearest."""
    candidates = []
    for index, line in enumerate(itertools.islice(lines(file, encoding), _ROWS_ABOVE_HEADER + 1)):
        if not line.strip(",;|\t \r\n") or line.startswith("sep="):
            continue
        fits = {separator: _fit(line, separator, columns) for separator in separators}
        separator = max(fits, key=fits.__getitem__)
        matches = fits[separator][0]
        header = Header(index, line, separator, has_columns=matches == len(columns))
        if header.has_columns:
            return header
        candidates.append((matches, header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _fit(line: str, separator: str, columns: Sequence[str]) -> tuple[int, int]:
    names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return _matches(names, columns), len(names)


def _matches(names: Sequence[str], columns: Sequence[str]) -> int:
    keys = set(map(column_key, names))
    return sum(column in keys or column.partition(".")[0] in keys for column in columns)


def _is_quoted(file: File, text: Iterable[str], separator: str) -> bool:
    """Spreadsheets and pandas quote a TSV file's cells. Most scripts do not, so a quote is text.

    It is also text where the only cells that span lines look like whole rows between stray quotes.
    """
    if separator != "\t":
        return True
    verdicts = set()
    try:
        for row in csv.reader(text, delimiter="\t", strict=True):
            whole = "\t".join(row)
            if "\n" in whole and whole.count("\t") >= len(row):
                parts = [line.split("\t") for line in whole.split("\n")]
                are_rows = all(len(cells) == len(row) and all(cells) for cells in parts)
                verdicts.add(are_rows and '"' not in whole)
    except csv.Error:
        return False
    if verdicts == {True}:
        log.warning(
            "%s has quotes that pair up across rows, and they are read as text. "
            "If they enclose cells, save the file as CSV.",
            file.name,
        )
    return verdicts != {True}


def _numbered(file: File, reader: Any, start: int) -> Cells:
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.name}, line {number}: {error}. Look for an unclosed quote or an oversized cell."
        ) from error


def _under_header(
    place: str, rows: Cells, columns: Sequence[str], separator: str = ""
) -> Iterator[tuple[int, Any]]:
    """The first of `rows` is the header. A spreadsheet has no `separator`, and may be ragged."""
    number, header = next(rows)
    header = _without_empty_end(header)
    names = [name for name in map(column_key, header) if name in columns]
    require(
        len(set(names)) == len(names),
        f"{place} {number}: the header names a column twice: {', '.join(header)}.",
    )
    width = len(header)
    titles = set(header)
    for number, cells in rows:
        if not "".join(cells).strip() and not (separator and cells == [""] and width == 1):
            yield number, BLANK
        elif cells[0] in titles and sorted(cells[:width]) == sorted(header):
            header = cells[:width]  # Files that were concatenated repeat it.
        elif (
            separator
            and len(cells) != width
            and (len(cells) < width or "".join(cells[width:]).strip())
        ):
            raise UserError(
                f"{place} {number}: {len(cells)} cells, but the header has {width}. "
                f"A cell that holds {separator!r} or a line break must be quoted."
            )
        else:
            yield number, dict(itertools.zip_longest(header, cells[:width]))


def _without_empty_end(cells: list[str]) -> list[str]:
    last_filled = max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)
    return cells[:last_filled]


def from_workbook(file: File, columns: Sequence[str]) -> Iterator[tuple[int, Any]]:
    """The rows of the sheet that has the columns. Rows under them on several are refused."""
    import openpyxl

    with file.open() as content:
        book = openpyxl.load_workbook(io.BytesIO(content.read()), read_only=True, data_only=True)
    headers = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record them wrongly.
        top = itertools.islice(_sheet_cells(sheet), _ROWS_ABOVE_HEADER + 1)
        fits = [(_matches(cells, columns), -number) for number, cells in top if any(cells)]
        if fits:
            matches, negated = max(fits)
            headers.append((matches, -negated, sheet))
    if not headers:
        return
    tables = [
        (matches, number, sheet)
        for matches, number, sheet in headers
        if matches == len(columns)
        and any(any(cells) for _, cells in itertools.islice(_sheet_cells(sheet), number, None))
    ]
    require(
        len(tables) <= 1,
        f"{file.name} has rows on several sheets: {_titles(table[2] for table in tables)}. "
        "Put those that you mean on one sheet, or save each as a file of its own.",
    )
    _, number, sheet = max(tables or headers, key=lambda header: header[0])
    if others := _titles(other for *_, other in headers if other is not sheet):
        log.warning(
            "In %s the sheet %r is read. These have no rows under its columns: %s.",
            *(file.name, sheet.title, others),
        )
    rows = itertools.islice(_sheet_cells(sheet), number - 1, None)
    yield from _under_header(f"{file.name}, row", rows, columns)


def _titles(sheets: Iterable[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _sheet_cells(sheet: Any) -> Cells:
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, [_as_typed(value) for value in values]


def _as_typed(value: Any) -> str:
    """A spreadsheet stores 7 as a float, and a date as its midnight."""
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that a spreadsheet keeps
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)
