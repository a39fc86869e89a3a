"""A file's text, a line at a time."""

import io
import re
from collections.abc import Iterator

from jaxdiff.data.locations import File
from jaxdiff.errors import UserError
from jaxdiff.utils.limits import MAX_ROW_CHARACTERS

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # The surrogates stand for bytes that did not decode.
_ENCODING_HELP = (
    "Name the file's encoding, as in --config.data.encoding=utf-16 or cp1252, or save it as UTF-8."
)


def lines(
    file: File, encoding: str, newline: str = "", limit: int = MAX_ROW_CHARACTERS
) -> Iterator[str]:
    """With their ends, and CRLF as LF. `newline` is as for `open`; a `limit` of 0 is none.

    A byte-order mark may start any line, since files get concatenated.
    """
    number = 0
    size = limit + len("\r\n") if limit else -1
    with file.open() as content:
        text = io.TextIOWrapper(content, encoding, errors="surrogateescape", newline=newline)
        try:
            for number, line in enumerate(iter(lambda: text.readline(size), ""), 1):
                if ("\0" in line or not line.isascii()) and (found := _NOT_TEXT.search(line)):
                    fault = "there is a NUL byte" if found[0] == "\0" else _not_in(encoding)
                    raise UserError(f"{file.name}, line {number}: {fault}. {_ENCODING_HELP}")
                if 0 < limit < len(line) and limit < len(_without_end(line)):
                    raise UserError(
                        f"{file.name}, line {number}: a row may have at most {limit:,} characters."
                    )
                yield line.removeprefix("\ufeff").replace("\r\n", "\n")
        except UnicodeError as error:
            where = f"{file.name}, line {number + 1} or later"
            raise UserError(f"{where}: {_not_in(encoding)}. {_ENCODING_HELP}") from error


def texts(file: File, encoding: str) -> Iterator[str]:
    """One text a line. A lone CR is part of its line, except in a file that has no LF."""
    for number, line in enumerate(lines(file, encoding, newline="\n")):
        if number or line.endswith("\n"):
            yield line.removesuffix("\n")
        elif line:
            yield from line.removesuffix("\r").split("\r")


def _without_end(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def _not_in(encoding: str) -> str:
    return f"this is not {encoding.upper()} text"
