"""Rows from the Hugging Face Hub and from TensorFlow Datasets."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line


def catalogue_rows(location: str) -> Iterable[Any]:
    """The rows of `hf:NAME[@REVISION][:SUBSET]:SPLIT` or of `tfds:NAME:SPLIT`."""
    # A split such as train[:100] and a TFDS version such as squad:3.0.0 both hold colons.
    match = re.fullmatch(r"(hf|tfds):([^\[]+):([^:\[]+(?:\[.*)?)", location)
    if match is None:
        raise UserError(f"{location!r} must have the form hf:NAME:SPLIT or tfds:NAME:SPLIT.")
    service, name, split = match.groups()
    try:
        return {"hf": _from_hub, "tfds": _from_tfds}[service](name, split)
    except Exception as error:  # Neither library has a common base class for its errors.
        raise UserError(
            f"{location} could not be loaded: {first_line(error)}\n"
            "Check the name and the network, or give local files as data.train and data.eval."
        ) from error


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
        }
        # Offline, the whole split may be in the cache. If not, `load_dataset` below says why.
        with contextlib.suppress(Exception):
            # `from_generator` keeps the rows for the next run.
            return datasets.Dataset.from_generator(_streamed, gen_kwargs=wanted)
    return datasets.load_dataset(name, subset or None, split=split, revision=revision or None)


def _streamed(
    name: str, subset: str, revision: str, split: str, start: str, stop: str
) -> Iterator[Any]:
    """Reads only the shards up to `stop`, where a slice would download them all."""
    import datasets

    rows = datasets.load_dataset(
        name, subset or None, split=split, revision=revision or None, streaming=True
    )
    yield from itertools.islice(rows, int(start or 0), int(stop))


def _from_tfds(name: str, split: str) -> Iterable[Any]:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("it needs jaxdiff's tfds extra (make install EXTRAS=tfds).") from error
    return tensorflow_datasets.data_source(name, split=split)
