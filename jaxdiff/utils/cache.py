"""Work that is done once, and kept in the user's cache for later processes."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxdiff.utils.files import private_cache, read_json, write_json
from jaxdiff.utils.locks import locked

_VERSION = 5  # Raise it when the same input would give other files.


def cached(key: Any, build: Callable[[Path], None]) -> Path:
    """Returns the folder for `key`, which `build` fills if the cache lacks it.

    The folder gets its name only when it is whole, so a kill or a second process leaves no part.
    """
    versioned_key = json.dumps([_VERSION, key], sort_keys=True)
    name = hashlib.sha256(versioned_key.encode()).hexdigest()[:24]
    folder = private_cache("data") / name
    if not folder.exists():
        with locked(folder.with_suffix(".lock"), wait=True):
            if not folder.exists():  # Another process may have built it meanwhile.
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def remembered(key: Any, compute: Callable[[], Any]) -> Any:
    """Returns `compute()`, a JSON value. It is computed once, if the cache can be written."""
    try:
        folder = cached(key, lambda folder: write_json(folder / "value.json", compute()))
    except OSError:
        return compute()
    return read_json(folder / "value.json")
