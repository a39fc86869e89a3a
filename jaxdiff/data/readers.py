"""A file's rows, by its format. Each comes with its line's number, or its row's."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdiff.data import json_rows, locations, table_rows
from jaxdiff.data.json_rows import BLANK
from jaxdiff.data.lines import lines, texts
from jaxdiff.data.locations import File
from jaxdiff.errors import UserError, first_line, require

Rows = Iterator[tuple[int, Any]]
PLAIN_TEXT = ("txt", "src")
_BY_LINE = (*PLAIN_TEXT, "jsonl", "ndjson", "csv", "tsv")


def rows(file: File, encoding: str, columns: Sequence[str]) -> Rows:
    """Of any format with named columns."""
    if file.format in ("jsonl", "ndjson"):
        return json_rows.from_lines(file, encoding)
    if file.format == "json":
        return json_rows.from_document(file, encoding, columns)
    if file.format in ("csv", "tsv"):
        return table_rows.from_delimited(file, encoding, columns)
    if file.format == "xlsx":
        return table_rows.from_workbook(file, columns)
    return enumerate(_arrow_rows(file), 1)


def unit(file: File) -> str:
    """What the numbers of this file's rows count, for messages."""
    return "line" if file.format in _BY_LINE else "row"


def format_of_pipe(file: File, encoding: str, columns: Sequence[str]) -> str:
    """A pipe has no name to go by. It is JSON, a table with these columns, or else plain text."""
    start = next((line.strip() for line in lines(file, encoding, limit=0) if line.strip()), "")
    if start.startswith("{") and start.endswith("}"):
        return "jsonl"
    if start in ("{", "[") or start.startswith(("[{", '{"')):
        return "json"
    header = table_rows.find_header(file, encoding, columns, ",;\t|")
    return "csv" if header and header.has_columns else "txt"


def text_rows(file: File, encoding: str) -> Rows:
    """One text a line, or BLANK for a line with nothing on it."""
    for number, text in enumerate(texts(file, encoding), 1):
        yield number, text if text.strip() else BLANK


def glge_targets(sources: File) -> File | None:
    """The .tgt file beside a .src file, if there is one."""
    path = locations.glge_targets(Path(sources.name))
    if path == Path(sources.name) or not path.is_file():
        return None
    return File(str(path), "txt", functools.partial(locations.decompressed, path))


def glge_pairs(sources: File, encoding: str) -> Rows:
    """GLGE keeps the sources in NAME.src, and the targets on the same lines of NAME.tgt."""
    targets = glge_targets(sources)
    if targets is None:
        expected = locations.glge_targets(Path(sources.name))
        raise UserError(f"{sources.name} needs its targets in {expected}, which does not exist.")
    last, total = _extent(sources, encoding)
    other_last, other_total = _extent(targets, encoding)
    require(
        last == other_last or total == other_total,
        f"{sources.name} has {last} lines but {targets.name} has {other_last}; "
        "they must be as many.",
    )
    pairs = itertools.zip_longest(texts(sources, encoding), texts(targets, encoding), fillvalue="")
    for number, pair in enumerate(itertools.islice(pairs, total), 1):
        yield number, pair if "".join(pair).strip() else BLANK


def _extent(file: File, encoding: str) -> tuple[int, int]:
    """The number of the last line with text, and of the last line."""
    last = total = 0
    for total, text in enumerate(texts(file, encoding), 1):
        last = total if text.strip() else last
    return last, total


@contextlib.contextmanager
def naming_faults(file: File) -> Iterator[None]:
    """Turns an error in reading `file` into a UserError that names it."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each decompressor and parser has its own kinds.
        raise UserError(
            f"{file.name} cannot be read as {file.format or 'text'}: {first_line(error)}"
        ) from error


def _arrow_rows(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc
    import pyarrow.parquet

    with file.open() as content:
        if file.format == "parquet":
            # Parquet is read from its end, which a compressed stream cannot do cheaply.
            is_plain = isinstance(content, io.BufferedReader)
            table = pyarrow.parquet.ParquetFile(content if is_plain else io.BytesIO(content.read()))
            batches = table.iter_batches(1024)
        else:
            batches = pyarrow.ipc.open_stream(content)
        for batch in batches:
            yield from batch.to_pylist()
