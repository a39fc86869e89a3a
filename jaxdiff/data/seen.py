"""Hashes of the rows that a run trained on, by which an evaluation counts those that it repeats."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jaxdiff.data import corpus, locations
from jaxdiff.data.examples import Reading, Row
from jaxdiff.settings import DataSettings
from jaxdiff.utils.cache import cached

# Published test files are often tokenized: they space words, and spell quotes and brackets, apart.
_SPELLING = re.compile(r"""-[lr][rsc]b-|[][(){}"'`]""")
_SPACES = re.compile(r"(?<!\d) | (?!\d)")  # but for those that keep two numbers apart


def training_hashes(data: DataSettings) -> Path:
    """Returns a file in the cache, with a hash for each training row and curriculum row."""
    parts = [data, *([dataclasses.replace(data, train=data.curriculum)] if data.curriculum else [])]

    def build(folder: Path) -> None:
        examples = (example for part in parts for example in corpus.training_examples(part))
        np.save(folder / "hashes.npy", np.unique(_hashes(x.source or x.target for x in examples)))

    versions = [locations.version(part.train) for part in parts]
    return cached(["seen", versions, Reading.of(data), not data.eval], build) / "hashes.npy"


def count(rows: Sequence[Row], hashes: Path) -> int:
    """Returns how many rows have their source, or without one their text, among the `hashes`."""
    trained = np.load(hashes, mmap_mode="r")
    scored = _hashes(row.source or row.references[0] for row in rows)
    found = np.searchsorted(trained, scored, "right") > np.searchsorted(trained, scored, "left")
    return int(found.sum())


def _hashes(texts: Iterable[object]) -> np.ndarray:
    def hashed(text: object) -> int:
        words = _SPELLING.sub(" ", str(text).casefold()).split()
        plain = _SPACES.sub("", " ".join(words))
        return int.from_bytes(hashlib.blake2b(plain.encode(), digest_size=8).digest())

    return np.fromiter(map(hashed, texts), np.uint64)
