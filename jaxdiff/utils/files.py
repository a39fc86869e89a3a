"""Reading and writing files, so that a partial one never looks complete."""

import contextlib
import getpass
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any

from jaxdiff.errors import UserError, first_line, require

log = logging.getLogger(__name__)

_ADDRESS = re.compile(r"(gs|gcs|s3a?|az|abfss?|hdfs|https?):/|[a-z][a-z0-9+]+://", re.IGNORECASE)
_DESCRIPTOR = re.compile(r"/dev/(std(in|out|err)|fd/\d+)|/proc/\w+/fd/\d+")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|lzma|zst|zip)$")


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """Returns the Path, and refuses under its `name` an address such as gs://bucket/run."""
    require(
        not _ADDRESS.match(os.fspath(path)),
        f"{name} must be on a file system, and {path} is not. Mount the bucket, with gcsfuse for "
        "example, or use a local folder and copy it.",
    )
    return Path(path).expanduser()


def cache_folder() -> Path:
    """Returns $JAXDIFF_CACHE, or else ~/.cache/jaxdiff."""
    chosen = os.environ.get("JAXDIFF_CACHE") or Path.home() / ".cache" / "jaxdiff"
    return local_path(chosen, "$JAXDIFF_CACHE")


def private_cache(name: str) -> Path:
    """Returns a folder of the cache that only this user can open, for what holds their text."""
    folder = cache_folder() / name
    folder.mkdir(0o700, parents=True, exist_ok=True)
    try:
        folder.chmod(0o700)
    except OSError:  # It is another user's, in a cache that they share.
        folder = folder.with_name(f"{name}-{getpass.getuser()}")
        folder.mkdir(0o700, exist_ok=True)
    return folder


def format_of(name: str) -> str:
    """Returns the format that a file's name asks for: `csv` for pairs.CSV.gz."""
    return PurePath(_COMPRESSED.sub("", name.lower())).suffix.removeprefix(".")


def is_stream(path: Path) -> bool:
    """Returns whether it is a pipe, a device or a descriptor, which cannot be read twice."""
    is_special = path.exists() and not (path.is_file() or path.is_dir())
    return is_special or bool(_DESCRIPTOR.fullmatch(str(path)))


def partial_name(path: Path) -> Path:
    """Returns where `atomic` writes until it is done: beside the file that any link leads to."""
    return Path(os.path.realpath(path) + ".partial")


def journal_name(path: Path) -> Path:
    """Returns where a batch job keeps its finished results until `path` is whole."""
    return Path(os.path.realpath(path) + ".journal")


@contextlib.contextmanager
def atomic(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Writes to NAME.partial, which takes the real name when the block ends without an error.

    A link is followed, and a stream is written to directly.
    """
    encoding = None if "b" in mode else "utf-8"
    if is_stream(path):
        with path.open(mode.replace("w", "a"), encoding=encoding) as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    partial = partial_name(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    with partial.open(mode, encoding=encoding) as file:
        if target.exists():
            shutil.copymode(target, partial)
        yield file
        file.flush()
        os.fsync(file.fileno())  # After a power cut the name could otherwise hold zeros.
    partial.replace(target)


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically."""
    with atomic(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    """Replaces the file atomically, with JSON that is indented for people to read."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    """Raises a UserError that names the file if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}") from error


def read_log(path: Path) -> list[dict[str, Any]]:
    """Returns a log's whole lines. A crash may have cut one short, or left zeros for some."""
    lines = []
    damaged = 0
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            line = json.loads(text.rpartition(b"\0")[2])
        except (ValueError, RecursionError):
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int) and "loss" in line:
            lines.append(line)
        else:
            damaged += 1
    if damaged:
        log.warning("%d damaged lines of %s are left out.", damaged, path)
    return lines


def json_line(value: Any) -> str:
    """Returns a line of JSON in ASCII, since some readers split lines at U+2028 or U+0085."""
    return json.dumps(value) + "\n"
