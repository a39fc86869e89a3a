"""From a location that a user names to the files behind it."""

import contextlib
import functools
import glob
import hashlib
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression

from jaxdiff.data import hub_and_tfds
from jaxdiff.errors import UserError, require
from jaxdiff.utils.files import format_of, is_stream, local_path, private_cache, read_json

FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "txt", "src")
STANDARD_INPUT = "-"

_PIPED = ".piped"
_SPLIT_NAMES = {"train": "train|training", "eval": "validation|valid|val|dev", "test": "test"}
_GLGE_HELP = (
    " MSNews and MSQG come only in the GLGE archive: get it from "
    "https://github.com/microsoft/glge, then point data.train and data.eval at its train.src "
    "and dev.src."
)


class File(NamedTuple):
    """Rows that can be read many times: a file on disk, a zip's member or a pipe's copy."""

    name: str  # for messages
    format: str  # one of FORMATS, or empty if the name does not say
    open: Callable[[], AbstractContextManager[IO[bytes]]]  # its bytes, decompressed
    was_piped: bool = False


def is_file(location: str) -> bool:
    """As opposed to a data set that is fetched or generated."""
    return not location.startswith(("hf:", "tfds:", "task:"))


def is_pipe(location: str) -> bool:
    """Whether it can be read only once, as standard input can."""
    return location == STANDARD_INPUT or is_stream(Path(location))


def may_be_several(location: str) -> bool:
    """Whether its rows need the name of their file."""
    is_one_file = Path(location).is_file() and not location.lower().endswith(".zip")
    return is_file(location) and not (is_one_file or is_pipe(location))


def settled(location: str, split: str) -> str:
    """A config's `split` as a location that can be read many times, from any folder."""
    if not is_file(location):
        return location
    path = local_path(location, f"data.{split}")
    if is_pipe(location):
        return str(_keep_in_cache(location))
    if (path / "dataset_dict.json").is_file():
        saved = read_json(path / "dataset_dict.json")["splits"]
        path /= next((name for name in saved if re.fullmatch(_SPLIT_NAMES[split], name)), "")
    paths(str(path))  # Refuses one that is not there.
    return str(path.absolute())


@contextlib.contextmanager
def opened(location: str) -> Iterator[list[File]]:
    """A pipe is first copied to disk, since some formats are read twice or from the end."""
    if not is_pipe(location):
        yield [file for path in paths(location) for file in _files_in(path, str(path))]
        return
    with tempfile.TemporaryDirectory() as folder:
        name = "Standard input" if location == STANDARD_INPUT else location
        yield _files_in(_drain(location, Path(folder)), name)


def paths(location: str) -> list[Path]:
    """The file itself, the shards in a folder, or the matches of a pattern, in order."""
    path = Path(location)
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        return [path]
    # What exists is taken literally, so that brackets in a folder's name are no pattern.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    found = [root / match for match in sorted(matches, key=_by_number) if (root / match).is_file()]
    hint = _GLGE_HELP if format_of(location) == "src" else ""
    require(found, f"{location} does not exist.{hint}")
    return found


def everything_read(location: str) -> list[Path]:
    """With the targets of any GLGE files. It is empty for a location that is not on disk."""
    if not location or not is_file(location) or is_pipe(location):
        return []
    try:
        found = paths(location)
    except UserError:
        return []
    targets = [glge_targets(path) for path in found if format_of(path.name) == "src"]
    return found + [path for path in targets if path.exists()]


def version(location: str) -> list[Any]:
    """Changes when the data does, without reading it."""
    if location.startswith(("hf:", "tfds:")):
        return [location, hub_and_tfds.revision(location)]
    stats = [path.stat() for path in everything_read(location)]
    return [location, [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]]


def glge_targets(sources: Path) -> Path:
    """NAME.tgt for NAME.src, with any suffix of compression kept."""
    return sources.with_name(re.sub(r"(?i)\.src(?=(\.\w+)?$)", ".tgt", sources.name))


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = read_json(folder / "dataset_dict.json")["splits"]
        raise UserError(
            f"{folder} holds the splits {', '.join(splits)}. Name one, as in {folder / splits[0]}."
        )
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        shards = read_json(folder / "state.json")["_data_files"]
        return [folder / shard["filename"] for shard in shards]
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    return [folder / name for name in _shards(str(folder), names)]


def _shards(container: str, names: list[str]) -> list[str]:
    """Those of `names` that hold data. They must be parts of one table."""
    shards = [name for name in names if _is_data(name)]
    formats = sorted({format_of(name) for name in shards})
    splits = [
        words.partition("|")[0]
        for words in _SPLIT_NAMES.values()
        if any(re.search(f"(?<![a-z])({words})(?![a-z])", name.lower()) for name in shards)
    ]
    advice = "Name one file, or a pattern such as 'train-*.csv'."
    require(shards, f"{container} holds no file that ends in .{', .'.join(FORMATS)}.")
    require(len(formats) == 1, f"{container} mixes {' and '.join(formats)} files. {advice}")
    require(len(splits) <= 1, f"{container} mixes {' and '.join(splits)} files. {advice}")
    return sorted(shards, key=_by_number)


def _is_data(name: str) -> bool:
    is_hidden = any(part.startswith((".", "_", "~$")) for part in PurePath(name).parts)
    is_about_the_data = PurePath(name).stem.lower() in ("readme", "license", "licence")
    return format_of(name) in FORMATS and not (is_hidden or is_about_the_data)


def _by_number(name: str) -> list[str]:
    """A sorting key that puts part-2 before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", name)]


def _files_in(path: Path, name: str) -> list[File]:
    if path.suffix.lower() != ".zip":
        content = functools.partial(decompressed, path)
        return [File(name, _known_format(path.name), content, path.suffix == _PIPED)]
    require(zipfile.is_zipfile(path), f"{name} cannot be read: it is not a whole zip file.")
    with zipfile.ZipFile(path) as archive:
        members = [member.filename for member in archive.infolist() if not member.is_dir()]
    return [
        File(
            f"{name}/{member}",
            _known_format(member) or _known_format(path.name),
            functools.partial(_member, path, member),
        )
        for member in (members if len(members) == 1 else _shards(name, members))
    ]


def _known_format(name: str) -> str:
    return format_of(name) if format_of(name) in FORMATS else ""


@contextlib.contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed as its suffix says."""
    with path.open("rb") as file, _by_suffix(file, path.name) as content:
        yield content


@contextlib.contextmanager
def _member(path: Path, member: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        yield _by_suffix(file, member)


def _by_suffix(file: IO[bytes], name: str) -> IO[bytes]:
    return compr[infer_compression(name)](file, mode="rb")


def _drain(location: str, folder: Path) -> Path:
    """Copies a pipe into `folder`, under a name with the pipe's own ending if it has one."""
    ending = "".join(PurePath(location).suffixes)
    copy = folder / f"rows{ending if _known_format(location) else _PIPED}"
    with contextlib.ExitStack() as stack:
        is_standard = location == STANDARD_INPUT
        pipe = sys.stdin.buffer if is_standard else stack.enter_context(Path(location).open("rb"))
        shutil.copyfileobj(pipe, stack.enter_context(copy.open("wb")))
    return copy


def _keep_in_cache(location: str) -> Path:
    """Named by its content, so that piping the same rows again resumes the run."""
    pipes = private_cache("pipes")
    with tempfile.TemporaryDirectory(dir=pipes) as folder:
        copy = _drain(location, Path(folder))
        with copy.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
        return copy.replace(pipes / f"{digest}-{copy.name}")
