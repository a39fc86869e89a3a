"""Training data, tokenized once into the cache and memory-mapped from there."""

import contextlib
import functools
import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from ml_collections import ConfigDict
from tqdm import tqdm

from jaxdiff.data import examples
from jaxdiff.data.encoding import Encoder, chunks
from jaxdiff.data.examples import Example
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require
from jaxdiff.files import cache_folder, read_json, write_json

_CACHE_VERSION = 1  # Raise it when the same input would give other files.
_SIDES = ("source", "target")


class Column:
    """Rows of tokens, end to end in one file."""

    def __init__(self, folder: Path, side: str) -> None:
        self._ends = np.memmap(folder / f"{side}.ends", np.int64, "r")
        self._tokens = np.memmap(folder / f"{side}.tokens", np.int32, "r") if self._ends[-1] else np.zeros(0, np.int32)
        self.mean_length = float(self._ends[-1]) / len(self)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._tokens[self._ends[row] : self._ends[row + 1]]

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._ends[rows + 1] - self._ends[rows]


class Corpus:
    def __init__(self, folder: Path) -> None:
        self.source, self.target = (Column(folder, side) for side in _SIDES)
        summary = read_json(folder / "summary.json")
        self.counts: dict[str, int] = summary["counts"]
        self.longest: dict[str, int] = summary["longest"]
        self.digest: str = summary["digest"]  # of the tokens, wherever their file lies

    def __len__(self) -> int:
        return len(self.target)


def training_examples(data: ConfigDict) -> Iterator[Example]:
    rows = examples.read_examples(data.train, data.source, data.target)
    if data.eval:
        return rows
    excluded = set(map(examples.identity, held_out_examples(data)))
    return (example for example in rows if examples.identity(example) not in excluded)


def held_out_examples(data: ConfigDict) -> list[Example]:
    def build(folder: Path) -> None:
        read = functools.partial(examples.read_examples, data.train, data.source, data.target)
        write_json(folder / "rows.json", examples.choose_held_out(read))

    examples.check_exists(data.train)
    folder = _cached(["held out", examples.version(data.train), data.source, data.target], build)
    return [Example(*row) for row in read_json(folder / "rows.json")]


def training_corpus(data: ConfigDict, tokenizer: Tokenizer) -> Corpus:
    def build(folder: Path) -> None:
        _write(folder, training_examples(data), Encoder(data, tokenizer), data.train)

    settings = {name: value for name, value in data.to_dict().items() if name not in ("eval", "test", "tokenizer")}
    return Corpus(
        _cached(["tokens", examples.version(data.train), settings, not data.eval, tokenizer.to_json()], build)
    )


def _cached(key: Any, build: Callable[[Path], None]) -> Path:
    name = hashlib.sha256(json.dumps([_CACHE_VERSION, key], sort_keys=True).encode()).hexdigest()[:24]
    folder = cache_folder() / "data" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():  # Another process may have built it meanwhile.
                partial = folder.with_suffix(".partial")
                partial.mkdir(exist_ok=True)
                try:
                    build(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return folder


def _write(folder: Path, rows: Iterable[Example], encoder: Encoder, name: str) -> None:
    digest, longest, total = hashlib.sha256(), dict.fromkeys(_SIDES, 0), dict.fromkeys(_SIDES, 0)
    with contextlib.ExitStack() as stack:
        files = {
            (side, part): stack.enter_context((folder / f"{side}.{part}").open("wb"))
            for side, part in itertools.product(_SIDES, ("tokens", "ends"))
        }
        for side in _SIDES:
            files[side, "ends"].write(np.int64(0).tobytes())
        for chunk in chunks(tqdm(rows, "Tokenizing", unit=" rows", delay=5, leave=False, disable=None), 512):
            sources = encoder.sources([example.source for example in chunk])
            targets = encoder.targets([example.target for example in chunk])
            pairs = [(source, piece) for source, pieces in zip(sources, targets, strict=True) for piece in pieces]
            for side, column in zip(_SIDES, zip(*pairs, strict=True), strict=False):
                lengths = np.array([len(row) for row in column], np.int64)
                tokens = np.fromiter(itertools.chain.from_iterable(column), np.int32)
                for part, array in (("tokens", tokens), ("ends", total[side] + lengths.cumsum())):
                    files[side, part].write(array.tobytes())
                    digest.update(array.tobytes())
                total[side] += len(tokens)
                longest[side] = max(longest[side], int(lengths.max()))
    require(total["target"], f"{name} leaves no row with a target to train on. With no data.eval, some are held out.")
    write_json(folder / "summary.json", {"counts": encoder.counts, "longest": longest, "digest": digest.hexdigest()})
