"""Rows from the Hugging Face Hub and from TensorFlow Datasets."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line
from jaxdiff.utils.files import cache_folder, write_text
from jaxdiff.utils.logs import root_logger_kept

_PATIENCE_SECONDS = 10


def catalogue_rows(location: str) -> Iterable[Any]:
    """The rows of `hf:NAME[@REVISION][:SUBSET]:SPLIT` or of `tfds:NAME:SPLIT`."""
    service, name, split = _parts(location)
    try:
        return {"hf": _from_hub, "tfds": _from_tfds}[service](name, split)
    except Exception as error:  # Neither library has a common base class for its errors.
        raise UserError(
            f"{location} could not be loaded: {first_line(error)}\n"
            "Check the name and the network, or give local files as data.train and data.eval."
        ) from error


def revision(location: str) -> str:
    """Returns a text that changes when the data set does: its commit, or its files' state."""
    service, name, _ = _parts(location)
    if service == "tfds":
        source: Any = catalogue_rows(location)
        return _state_of(Path(source.dataset_info.data_dir))
    name, _, named = name.partition(":")[0].partition("@")
    return _state_of(Path(name)) if Path(name).exists() else _commit(name, named)


def _parts(location: str) -> tuple[str, ...]:
    # A split such as train[:100] and a TFDS version such as squad:3.0.0 both hold colons.
    match = re.fullmatch(r"(hf|tfds):([^\[]+):([^:\[]+(?:\[.*)?)", location)
    if match is None:
        raise UserError(f"{location!r} must have the form hf:NAME:SPLIT or tfds:NAME:SPLIT.")
    return match.groups()


def _state_of(folder: Path) -> str:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return repr([folder, *((path, path.stat().st_size, path.stat().st_mtime_ns) for path in files)])


def _commit(name: str, revision: str) -> str:
    """Returns the commit that `revision` stands for, or without the Hub the one last seen."""
    import datasets
    import huggingface_hub

    digest = hashlib.sha256(f"{name}@{revision}".encode()).hexdigest()[:24]
    last_seen = cache_folder() / "hub" / f"{digest}.commit"
    commit = last_seen.read_text() if last_seen.exists() else ""
    if not datasets.config.HF_HUB_OFFLINE:
        with contextlib.suppress(Exception):  # Loading says why, if the cache lacks the rows too.
            info = huggingface_hub.dataset_info(
                name, revision=revision or None, timeout=_PATIENCE_SECONDS
            )
            commit = info.sha or commit
            write_text(last_seen, commit)
    return commit


def _from_hub(name: str, split: str) -> Iterable[Any]:
    import datasets

    name, _, subset = name.partition(":")
    name, _, revision = name.partition("@")
    first_rows = re.fullmatch(r"(\w+)\[(\d*):(\d+)\]", split)
    if first_rows and not Path(name).exists():
        whole, start, stop = first_rows.groups()
        wanted = {
            "name": name,
            "subset": subset,
            "revision": revision,
            "split": whole,
            "start": start,
            "stop": stop,
            "commit": _commit(name, revision),
        }
        # Offline, the whole split may be in the cache. If not, `load_dataset` below says why.
        with contextlib.suppress(Exception):
            # `from_generator` keeps the rows for the next run.
            return datasets.Dataset.from_generator(_streamed, gen_kwargs=wanted)
    return datasets.load_dataset(name, subset or None, split=split, revision=revision or None)


def _streamed(
    name: str, subset: str, revision: str, split: str, start: str, stop: str, commit: str
) -> Iterator[Any]:
    """Reads only the shards up to `stop`, where a slice would download them all.

    `commit` is here for `from_generator`, which keeps the rows by these arguments.
    """
    import datasets

    rows = datasets.load_dataset(
        name, subset or None, split=split, revision=revision or None, streaming=True
    )
    yield from itertools.islice(rows, int(start or 0), int(stop))


@root_logger_kept()
def _from_tfds(name: str, split: str) -> Iterable[Any]:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("it needs jaxdiff's tfds extra (pip install '.[tfds]').") from error
    return tensorflow_datasets.data_source(name, split=split)
