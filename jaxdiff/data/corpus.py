"""Training data, tokenized once into the cache and memory-mapped from there."""

import contextlib
import dataclasses
import hashlib
import itertools
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tqdm import tqdm

from jaxdiff.data import examples, locations
from jaxdiff.data.conversations import as_json, from_json
from jaxdiff.data.encoding import Cut, Encoder, chunks
from jaxdiff.data.examples import Example, Reading, Row, examples_of, read_rows
from jaxdiff.data.tokenizer import Tokenizer, learn_backend, read_backend
from jaxdiff.errors import require
from jaxdiff.settings import DataSettings
from jaxdiff.types import Framing
from jaxdiff.utils.cache import cached
from jaxdiff.utils.files import read_json, write_json, write_text

_SIDES = ("source", "target")
_CUT_FLAGS = "target.is_cut"
_UNSPELT_KEPT = 10
_ROWS_FOR_TOKENIZER = 200_000
_CHARACTERS_FOR_TOKENIZER = 50_000_000
_CHARACTERS_AT_A_TIME = 2_000_000
_TAKES_ADVICE = hasattr(mmap, "MADV_DONTNEED")  # Windows does not


class Column:
    """Rows of tokens, end to end in one file."""

    def __init__(self, folder: Path, side: str) -> None:
        self._maps: list[mmap.mmap] = []
        self._ends = self._map(folder / f"{side}.ends", np.int64)
        if self._ends[-1]:
            self._tokens = self._map(folder / f"{side}.tokens", np.int32)
        else:  # An empty file cannot be mapped.
            self._tokens = np.zeros(0, np.int32)
        self.mean_length = float(self._ends[-1]) / len(self)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._tokens[self._ends[row] : self._ends[row + 1]]

    def release(self) -> None:
        """Pages that were read would otherwise stay resident, until the whole corpus is."""
        for mapped in self._maps if _TAKES_ADVICE else ():
            mapped.madvise(mmap.MADV_DONTNEED)

    def _map(self, path: Path, dtype: type) -> np.ndarray:
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        if _TAKES_ADVICE:
            self._maps[-1].madvise(mmap.MADV_RANDOM)
        return np.frombuffer(self._maps[-1], dtype)


class Corpus:
    """The tokenized sources and targets in a folder of the cache, with a summary of them."""

    def __init__(self, folder: Path) -> None:
        self.source, self.target = (Column(folder, side) for side in _SIDES)
        self.is_cut = np.memmap(folder / _CUT_FLAGS, bool, "r")  # of each target
        summary = read_json(folder / "summary.json")
        self.counts: dict[str, int] = summary["counts"]
        self.remarks: list[str] = summary["remarks"]
        self.cuts: list[str] = summary["cuts"]  # the remarks on lengths
        self.unspelt: dict[str, int] = summary["unspelt"]  # the commonest, by their targets
        self.longest: dict[str, int] = summary["longest"]
        self.digest: str = summary["digest"]  # of the tokens, wherever their file lies

    def __len__(self) -> int:
        return len(self.target)


def training_examples(data: DataSettings) -> Iterator[Example]:
    """Those of data.train, less the held-out rows if there is no data.eval."""
    rows = read_rows(data.train, Reading.of(data))
    if not data.eval:
        excluded = set(map(examples.identity, held_out_rows(data)))
        rows = (row for row in rows if examples.identity(row) not in excluded)
    return examples_of(rows)


def validation_rows(data: DataSettings) -> Iterable[Row]:
    """Those of data.eval, or else the held-out rows."""
    return read_rows(data.eval, Reading.of(data)) if data.eval else held_out_rows(data)


def held_out_rows(data: DataSettings) -> list[Row]:
    """The rows of data.train that stand in for data.eval, chosen once and cached."""

    def build(folder: Path) -> None:
        rows = examples.choose_held_out(lambda: read_rows(data.train, Reading.of(data)))
        write_json(folder / "rows.json", [(as_json(row.source), row.references) for row in rows])

    folder = cached(["held out", locations.version(data.train), Reading.of(data)], build)
    return [
        Row(from_json(source), tuple(references))
        for source, references in read_json(folder / "rows.json")
    ]


def learned_backend(data: DataSettings, kind: str, size: int) -> tokenizers.Tokenizer:
    """A tokenizer learned from the first training examples, once, and cached."""

    def build(folder: Path) -> None:
        first = itertools.islice(training_examples(data), _ROWS_FOR_TOKENIZER)
        rows = next(sized_chunks(first, _CHARACTERS_FOR_TOKENIZER), [])
        texts = [text for row in rows for text in row]
        backend = learn_backend(kind, texts, size)
        write_text(folder / "tokenizer.json", backend.to_str())

    settings = Reading.of(data), not data.eval, kind, size
    return read_backend(cached(["tokenizer", locations.version(data.train), settings], build))


def training_corpus(
    data: DataSettings, tokenizer: Tokenizer, framing: Framing, rows: DataSettings | None = None
) -> Corpus:
    """Tokenizes the training examples, unless the cache holds them for these settings.

    They are read as `rows` says, if that is given, and encoded as `data` says.
    """
    read = rows or data

    def build(folder: Path) -> None:
        _write(folder, training_examples(read), Encoder(data, tokenizer, framing), data.train)

    reading = dataclasses.asdict(dataclasses.replace(data, eval="", test="", tokenizer=""))
    encoding = tokenizer.to_json(), tokenizer.rules, dataclasses.asdict(framing)
    key = ["tokens", locations.version(read.train), reading, not read.eval, encoding]
    key.append(tokenizer.conventions and dataclasses.asdict(tokenizer.conventions))
    return Corpus(cached(key, build))


def curriculum_corpus(data: DataSettings, tokenizer: Tokenizer, framing: Framing) -> Corpus | None:
    """Returns the rows of data.curriculum, read and encoded as those of data.train are, if any."""
    if not data.curriculum:
        return None
    return training_corpus(dataclasses.replace(data, train=data.curriculum), tokenizer, framing)


def sized_chunks(rows: Iterable[Example], characters: int) -> Iterator[list[Example]]:
    """A chunk ends once it has that many characters, so that long documents do not fill memory."""
    chunk = []
    size = 0
    for row in rows:
        chunk.append(row)
        size += sum(map(len, row))
        if size >= characters:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _as_arrays(pairs: list[tuple[list[int], list[int]]]) -> dict[str, tuple[np.ndarray, ...]]:
    """For each side, the tokens end to end and the rows' lengths."""
    return {
        side: (
            np.fromiter(itertools.chain.from_iterable(pair[index] for pair in pairs), np.int32),
            np.array([len(pair[index]) for pair in pairs], np.int64),
        )
        for index, side in enumerate(_SIDES)
    }


def _write(folder: Path, rows: Iterable[Example], encoder: Encoder, name: str) -> None:
    digest = hashlib.sha256()
    longest = dict.fromkeys(_SIDES, 0)
    total = dict.fromkeys(_SIDES, 0)
    with contextlib.ExitStack() as stack:
        files = {
            (side, part): stack.enter_context((folder / f"{side}.{part}").open("wb"))
            for side, part in itertools.product(_SIDES, ("tokens", "ends"))
        }
        cut_flags = stack.enter_context((folder / _CUT_FLAGS).open("wb"))
        for side in _SIDES:
            files[side, "ends"].write(np.int64(0).tobytes())
        progress = tqdm(rows, "Tokenizing", unit=" rows", delay=5, leave=False, disable=None)
        # The digest is taken chunk by chunk, and workdirs hold it: the chunks' size is part of
        # their format.
        for chunk in chunks(progress, 512):
            pieces = []
            for pairs in map(encoder.pairs, sized_chunks(chunk, _CHARACTERS_AT_A_TIME)):
                pieces.append(_as_arrays(pairs))
                cut_flags.write(bytes(isinstance(target, Cut) for _, target in pairs))
            for side in _SIDES:
                tokens = np.concatenate([piece[side][0] for piece in pieces])
                lengths = np.concatenate([piece[side][1] for piece in pieces])
                for part, array in (("tokens", tokens), ("ends", total[side] + lengths.cumsum())):
                    files[side, part].write(array.tobytes())
                    digest.update(array.tobytes())
                total[side] += len(tokens)
                longest[side] = max(longest[side], int(lengths.max(initial=0)))
    require(
        total["target"],
        f"{name} leaves no row with a target to train on. With no data.eval, some are held out. "
        + " ".join(encoder.cuts()),
    )
    summary: dict[str, Any] = {
        "counts": encoder.counts,
        "remarks": encoder.remarks(),
        "cuts": encoder.cuts(),
    }
    summary["unspelt"] = dict(encoder.unspelt.most_common(_UNSPELT_KEPT))
    write_json(
        folder / "summary.json", summary | {"longest": longest, "digest": digest.hexdigest()}
    )
