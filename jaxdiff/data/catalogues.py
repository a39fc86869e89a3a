"""Rows from the Hugging Face Hub and from TensorFlow Datasets."""

import re
from collections.abc import Iterable
from typing import Any

from jaxdiff.data.readers import Rows
from jaxdiff.errors import UserError, first_line


def catalogue_rows(location: str) -> Rows:
    # A split such as train[:100] and a TFDS version such as squad:3.0.0 both hold colons.
    match = re.fullmatch(r"(hf|tfds):([^\[]+):([^:\[]+(?:\[.*)?)", location)
    if match is None:
        raise UserError(f"{location!r} must have the form hf:NAME:SPLIT or tfds:NAME:SPLIT.")
    service, name, split = match.groups()
    try:
        rows = {"hf": _from_hub, "tfds": _from_tfds}[service](name, split)
    except Exception as error:  # Neither library has a common base class for its errors.
        raise UserError(
            f"{location} could not be loaded: {first_line(error)}\n"
            "Check the name and the network, or give local files as data.train and data.eval."
        ) from error
    return ((f"{location}, row {number}", row) for number, row in enumerate(rows, 1))


def _from_hub(name: str, split: str) -> Iterable[Any]:
    import datasets

    name, _, subset = name.partition(":")
    name, _, revision = name.partition("@")
    return datasets.load_dataset(name, subset or None, split=split, revision=revision or None)


def _from_tfds(name: str, split: str) -> Iterable[Any]:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("it needs jaxdiff's tfds extra (make install EXTRAS=tfds).") from error
    return tensorflow_datasets.data_source(name, split=split)
