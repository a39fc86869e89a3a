"""Rows from the user's files, streamed, each with the place to name in a message."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdiff.data.templates import column_key
from jaxdiff.errors import UserError, first_line, require

MAX_ROW_CHARACTERS = 2_000_000
Rows = Iterator[tuple[str, Any]]

# Numbers stay as they were typed.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"\s*")


def file_format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def is_plain_text(name: str) -> bool:
    return file_format(name) == ".txt"


def glge_targets(path: Path) -> Path:
    return path.with_name(re.sub(r"(?i)\.src(?=(\.gz)?$)", ".tgt", path.name))


def lines(path: Path, limit: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    """With their line ends. A negative limit allows any length."""
    try:
        with _opener(path)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(limit + 1 or -1), ""), 1):
                if _UNDECODED.search(line):
                    raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
                if "\0" in line:
                    raise UserError(
                        f"{path}, line {number}: there is a NUL byte. Remove it, or save the file as UTF-8."
                    )
                if 0 <= limit < len(line.removesuffix("\n")):
                    raise UserError(f"{path}, line {number}: a row may have at most {limit:,} characters.")
                yield line
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from error


def text_rows(path: Path) -> Rows:
    for number, line in enumerate(lines(path), 1):
        if line.strip():
            yield f"{path}, line {number}", line.removesuffix("\n")


def glge_pairs(path: Path) -> Iterator[tuple[str, str]]:
    targets = glge_targets(path)
    require(targets.is_file(), f"{path} needs its targets in {targets}, which does not exist.")
    last = [max((n for n, line in enumerate(lines(side), 1) if line.strip()), default=0) for side in (path, targets)]
    total = [sum(1 for _ in lines(side)) for side in (path, targets)] if last[0] != last[1] else last
    require(total[0] == total[1], f"{path} has {last[0]} lines but {targets} has {last[1]}; they must be as many.")
    for source, target in zip(lines(path), lines(targets), strict=False):
        if source.strip() or target.strip():
            yield source.removesuffix("\n"), target.removesuffix("\n")


def table_rows(path: Path, columns: Sequence[str]) -> Rows:
    kind = file_format(path.name)
    if kind in (".jsonl", ".ndjson"):
        return ((where, _parse_json_line(where, line)) for where, line in text_rows(path))
    if kind == ".json":
        return _json_rows(path, columns)
    if kind in (".csv", ".tsv"):
        return _delimited_rows(path, columns)
    if kind == ".parquet":
        return _parquet_rows(path)
    raise UserError(f"{path}: the name must end in .jsonl, .json, .csv, .tsv, .parquet, .txt or .src, then maybe .gz.")


def _opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _parse_json_line(where: str, line: str) -> Any:
    try:
        return _JSON.decode(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from error


def _json_rows(path: Path, columns: Sequence[str]) -> Rows:
    rows = (row for value in _json_values(path) for row in _unpack(value, columns))
    return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _json_values(path: Path) -> Iterator[Any]:
    """Usually one, but JSON Lines are often saved as .json too."""
    text, end = "".join(lines(path, limit=-1)), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from error
        yield value


def _unpack(value: Any, columns: Sequence[str]) -> Iterator[Any]:
    """One row, an array of rows (maybe under `data`), or SQuAD's nesting of articles, paragraphs and questions."""
    if (
        isinstance(value, dict)
        and not set(columns) & set(map(column_key, value))
        and isinstance(value.get("data"), list)
    ):
        value = value["data"]
    for row in value if isinstance(value, list) else [value]:
        paragraphs = row.get("paragraphs") if isinstance(row, dict) else None
        if paragraphs and isinstance(paragraphs, list) and all(isinstance(p, dict) and "qas" in p for p in paragraphs):
            yield from (row | paragraph | question for paragraph in paragraphs for question in paragraph["qas"])
        else:
            yield row


def _delimited_rows(path: Path, columns: Sequence[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    first = next((line for line in lines(path) if line.strip(",;\t \n")), "")

    def fit(separator: str) -> tuple[int, int]:
        names = [column_key(name) for name in next(csv.reader([first], delimiter=separator, skipinitialspace=True), [])]
        return len(set(names) & set(columns)), len(names)

    separator = max("\t,;" if file_format(path.name) == ".tsv" else ",;\t", key=fit)
    # Spreadsheets quote the cells of a TSV file. Most scripts do not, and there a quote is just text.
    quoted = separator != "\t" or _is_quoted(path, separator)
    return _parse_delimited(path, columns, separator, quoted)


def _is_quoted(path: Path, separator: str) -> bool:
    """A cell with both a separator and a line break is taken for two stray quotes on different rows."""
    rows = csv.reader(lines(path), delimiter=separator, strict=True)
    try:
        return not any(separator in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def _parse_delimited(path: Path, columns: Sequence[str], separator: str, quoted: bool) -> Rows:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(path), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=separator != "\t"
    )
    header: list[str] = []
    while True:
        where = f"{path}, line {reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UserError(f"{where}: {error}. Look for an unclosed quote or an oversized cell.") from error
        if cells is None:
            return
        if not "".join(cells).strip() and not (cells == [""] and len(header) == 1):
            continue
        if not header:
            header = cells
            while not header[-1].strip():
                header.pop()
            names = [name for name in map(column_key, header) if name in columns]
            require(len(set(names)) == len(names), f"{where}: the header names a column twice: {', '.join(header)}.")
        elif len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise UserError(
                f"{where}: {len(cells)} cells, but the header has {len(header)}. "
                f"The header must come first, and a cell that holds {separator!r} or a line break must be quoted."
            )
        else:
            yield where, dict(zip(header, cells, strict=False))


def _parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with _opener(path)(path, "rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            for number, row in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {first_line(error)}") from error
