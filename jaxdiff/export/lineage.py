"""Tells whether an export came from a given run, by a mark that says nothing of the run's data."""

import contextlib
import dataclasses
import hmac
import secrets
from pathlib import Path

from jaxdiff.errors import UserError
from jaxdiff.storage import hub, workdir
from jaxdiff.storage.ownership import EXPORT_KEY
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.files import read_json, write_text


def mark(source: Path | None, metadata: ModelMetadata, create: bool = False) -> str | None:
    """Returns the mark of the run that the model in `source` came from, if it has one.

    It is made with a random key that stays in the workdir. With `create`, a workdir gains one.
    """
    if source and hub.is_export(source):
        return read_json(source / hub.EXPORT_MARKER).get("run")
    if not (source and metadata.data_digest and source.is_dir()):
        return None
    key = source / EXPORT_KEY
    with contextlib.suppress(OSError):  # A read-only workdir can still be exported.
        if create and not key.exists():
            write_text(key, secrets.token_hex())
        return hmac.digest(key.read_bytes(), metadata.data_digest.encode(), "sha256").hex()[:32]
    return None


def is_same_run(
    export: Path, exported: ModelMetadata, source: Path | None, metadata: ModelMetadata
) -> bool:
    """Returns whether the model in `export` and the one from `source` are steps of one run."""
    # Older exports have no mark, and name their data by its hash.
    theirs = mark(export, exported) or exported.data_digest
    if not theirs or theirs not in (mark(source, metadata), metadata.data_digest):
        return False
    saved = exported.settings
    # An export's paths are cut short, and its way of reading may have been overridden.
    settings = dataclasses.replace(metadata.settings, data=saved.data, model=saved.model)
    try:
        workdir.check_resumable(export, saved, settings)
    except UserError:
        return False
    return exported.network_spec == metadata.network_spec
