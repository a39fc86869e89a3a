"""Writing files so that a partial one never looks complete."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from jaxdiff.errors import require

_ADDRESS = re.compile(r"(gs|gcs|s3a?|az|abfss?|hdfs|https?):/|[a-z][a-z0-9+]+://", re.IGNORECASE)


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """`Path` would take gs://bucket/run for the local folder gs:/bucket/run. `name` is for the message."""
    require(
        not _ADDRESS.match(os.fspath(path)),
        f"{name} must be on a file system, and {path} is not. Mount the bucket, with gcsfuse for example, "
        "or use a local folder and copy it.",
    )
    return Path(path).expanduser()


def cache_folder() -> Path:
    return local_path(os.environ.get("JAXDIFF_CACHE") or Path.home() / ".cache" / "jaxdiff", "$JAXDIFF_CACHE")


@contextlib.contextmanager
def atomic_text(path: Path) -> Iterator[TextIO]:
    """Writes to NAME.partial, which takes the real name only when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    with partial.open("w", encoding="utf-8") as file:
        yield file
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with atomic_text(path) as file:
        file.write(text)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def read_log(path: Path) -> list[dict[str, Any]]:
    """The JSON lines of a file, if there is one, without a last line that was cut short."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def json_line(value: Any) -> str:
    # ASCII only: readers that split at U+2028 or U+0085 would otherwise cut a row in two.
    return json.dumps(value) + "\n"
