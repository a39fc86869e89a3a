"""Writes a stream of predictions in the format that the file's name asks for."""

import contextlib
import csv
import io
import itertools
import json
import logging
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from jaxdiff.data.encoding import chunks
from jaxdiff.data.examples import Row
from jaxdiff.errors import UserError, require
from jaxdiff.storage.ownership import Claimed
from jaxdiff.utils.files import atomic, format_of, json_line

log = logging.getLogger(__name__)

Record = dict[str, Any]
Columns = Mapping[str, type]  # each of which is bool, int, float or str
Records = Iterable[Record | None]  # None stands for a blank line of the input
STANDARD_OUTPUT = "-"

_FORMULA = re.compile(r"[\t\r]|\s*(?:[=@]|[-+](?![0-9]+(\.[0-9]+)?\Z))")
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_NOT_IN_XML = re.compile("[\0-\x08\v-\x1f\ufffe\uffff]")
_SHEET_ROWS = 1_048_575
_SHEET_CHARACTERS = 32_767
_CELL_ADVICE = f"A cell holds {_SHEET_CHARACTERS:,} characters, and a .jsonl --output any number."


def write_records(path: Claimed, columns: Columns, records: Records) -> None:
    """Writes the records in the format of the file's name, which is by default JSON Lines."""
    kind = format_of(path.name)
    if kind == "xlsx":
        records = _whole_or_set_aside(path, columns, records)
    with _opened(path) as file:
        if kind in ("txt", "tgt"):
            _write_lines(file, _plain_lines(records))
        else:
            _WRITERS.get(kind, _json_lines)(file, columns, filter(None, records))


def fitting(path: Claimed, rows: Iterable[Row]) -> Iterator[Row]:
    """Yields the input's rows, whose texts must fit in the cells if the output is a workbook."""
    is_workbook = format_of(path.name) == "xlsx"
    for row in rows:
        require(
            not is_workbook or all(map(_fits_a_cell, (row.source, *row.references))),
            f"Line {row.line} of the input has a text that {path} would cut. {_CELL_ADVICE}",
        )
        yield row


def _whole_or_set_aside(path: Claimed, columns: Columns, records: Records) -> list[Record]:
    """Returns the records if a workbook holds them, and otherwise saves them beside `path`."""
    kept = list(filter(None, records))
    cells = (cell for row in _table(columns, kept) for cell in row)
    if all(_fits_a_cell(cell) for cell in cells if isinstance(cell, str)):
        return kept
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f"{path.stem}-", suffix=".jsonl", delete=False
    ) as file:
        _write_lines(file, map(json_line, kept))
    raise UserError(f"{path} would cut an output, so all are in {file.name}. {_CELL_ADVICE}")


def _fits_a_cell(text: str) -> bool:
    return len(_as_xml(text).encode("utf-16-le", "surrogatepass")) <= 2 * _SHEET_CHARACTERS


def _as_xml(text: str) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


@contextlib.contextmanager
def _opened(path: Claimed) -> Iterator[IO[bytes]]:
    if str(path) == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(atomic(path, "wb"))
        compression = infer_compression(path.name)
        if compression == "zip":
            archive = stack.enter_context(zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED))
            file = stack.enter_context(archive.open(path.stem, "w", force_zip64=True))
        elif compression:
            file = stack.enter_context(compr[compression](file, mode="wb"))
        yield file


def _write_lines(file: IO[bytes], lines: Iterable[str]) -> None:
    for line in lines:
        file.write(line.encode())


def _plain_lines(records: Records) -> Iterator[str]:
    """Yields a line for each line of the input. A break within a prediction is spelt as `\\n`."""
    broken = 0
    for record in records:
        text = record["prediction"] if record else ""
        line, breaks = _LINE_BREAK.subn(lambda found: ascii(found[0])[1:-1], text)
        broken += bool(breaks)
        yield line + "\n"
    if broken:
        log.warning(
            "%d outputs hold line breaks, written as \\n. A .jsonl file keeps them.", broken
        )


def _json_lines(file: IO[bytes], columns: Columns, records: Iterable[Record]) -> None:
    _write_lines(file, map(json_line, records))


def _json_array(file: IO[bytes], columns: Columns, records: Iterable[Record]) -> None:
    rows = (("," if n else "") + "\n" + json.dumps(record) for n, record in enumerate(records))
    _write_lines(file, itertools.chain(["["], rows, ["\n]\n"]))


def _delimited(separator: str) -> Callable[[IO[bytes], Columns, Iterable[Record]], None]:
    def write(file: IO[bytes], columns: Columns, records: Iterable[Record]) -> None:
        marked = 0
        for cells in _table(columns, records):
            safe = list(map(_not_a_formula, cells))
            marked += sum(new is not old for new, old in zip(safe, cells, strict=True))
            text = io.StringIO()
            csv.writer(text, delimiter=separator).writerow(safe)
            file.write(text.getvalue().encode())
        if marked:
            log.warning(
                "%d cells begin with an added ', so that a spreadsheet shows them as text and runs "
                "no formula. A .jsonl or .xlsx file keeps them exactly.",
                marked,
            )

    return write


def _not_a_formula(cell: Any) -> Any:
    """Returns a cell that looks like a formula with an apostrophe, so that it shows as text."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _table(columns: Columns, records: Iterable[Record]) -> Iterator[Sequence[Any]]:
    """Yields the header and the rows. In a column of texts, any other value becomes its JSON."""

    def cell(name: str, value: Any) -> Any:
        if columns[name] is not str or isinstance(value, str | None):
            return value
        if name == "draft" and isinstance(value, list):  # keywords
            return " ".join(map(str, value))
        return json.dumps(value, ensure_ascii=False)

    yield list(columns)
    for record in records:
        yield [cell(name, record[name]) for name in columns]


def _workbook(file: IO[bytes], columns: Columns, records: Iterable[Record]) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    for group in list(chunks(records, _SHEET_ROWS)) or [[]]:  # A workbook needs one sheet.
        sheet = book.create_sheet()
        for values in _table(columns, group):
            cells = []
            for value in values:
                if isinstance(value, str):
                    value = WriteOnlyCell(sheet, _as_xml(value))
                    value.data_type = "s"  # text, even if it starts with =
                cells.append(value)
            sheet.append(cells)
    content = io.BytesIO()
    book.save(content)
    file.write(content.getvalue())


def _parquet(file: IO[bytes], columns: Columns, records: Iterable[Record]) -> None:
    import pyarrow
    import pyarrow.parquet

    kinds = {bool: "bool", int: "int64", float: "float64", str: "string"}
    schema = pyarrow.schema([(name, kinds[kind]) for name, kind in columns.items()])
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for rows in chunks(itertools.islice(_table(columns, records), 1, None), 4096):
            writer.write_table(pyarrow.table(list(zip(*rows, strict=True)), schema=schema))


_WRITERS = {
    "json": _json_array,
    "csv": _delimited(","),
    "tsv": _delimited("\t"),
    "xlsx": _workbook,
    "parquet": _parquet,
}
