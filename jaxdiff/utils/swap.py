"""Replaces several files of a folder at one instant, and leaves its other files alone.

The new files are written in a hidden folder. Each name then becomes a link, through one shared
link, to its old content. One rename points the shared link at the new files, and then they take
their names. So wherever a process is killed, any program reads all old files or all new ones.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxdiff.utils import locks

STAGE = ".partial-swap"


@contextlib.contextmanager
def replacing(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields an empty folder, whose files replace `names` when the block ends without an error.

    A name that was not written is removed. On a file system without links, the files are
    replaced one by one, in the order of `names`.
    """
    with _tidied(folder, names) as stage:
        new = stage / "new"
        new.mkdir(parents=True)
        yield new
        present = [name for name in names if (folder / name).exists() or (new / name).exists()]
        for name in present:
            (folder / name).parent.mkdir(exist_ok=True)
        try:
            (stage / "current").symlink_to("old", target_is_directory=True)
        except OSError:
            for name in present:
                _move(new / name, folder / name)
            return
        for name in present:
            _keep(folder / name, stage / "old" / name)
            _link(folder / name, stage / "current" / name, stage)
        _link(stage / "current", new, stage)


def finish(folder: Path, names: Sequence[str]) -> None:
    """Clears up after a swap that was killed. What readers see stays the same."""
    if (folder / STAGE).exists():
        with _tidied(folder, names):
            pass


def is_pending(path: Path) -> bool:
    """Returns whether `path` is a link that a swap made, and has not yet replaced."""
    return path.is_symlink() and STAGE in path.readlink().parts


@contextlib.contextmanager
def _tidied(folder: Path, names: Sequence[str]) -> Iterator[Path]:
    """Yields a place to work in, under a lock, with no swap half done before or after."""
    stage = folder / STAGE
    stage.mkdir(parents=True, exist_ok=True)
    busy = f"Another process is writing to {folder}. Wait for it."
    try:
        with locks.locked(stage / "lock", wait=False, refusal=busy):
            _settle(folder, names, stage / "files")
            try:
                yield stage / "files"
            finally:
                _settle(folder, names, stage / "files")
    finally:
        if not (stage / "files").exists():  # which would be another process's, or still needed
            with contextlib.suppress(OSError):
                (stage / "lock").unlink(missing_ok=True)
                stage.rmdir()


def _settle(folder: Path, names: Sequence[str], stage: Path) -> None:
    for name in names:
        if is_pending(folder / name):
            _move((folder / name).resolve(), folder / name)
    if stage.exists():
        shutil.rmtree(stage)


def _move(source: Path, path: Path) -> None:
    if source.exists():
        source.replace(path)
    else:
        path.unlink()


def _keep(path: Path, copy: Path) -> None:
    if path.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        try:
            copy.hardlink_to(path.resolve())
        except OSError:  # A mounted bucket has no hard links.
            shutil.copy(path, copy)


def _link(path: Path, target: Path, stage: Path) -> None:
    """Makes `path` a link in one rename. It is relative, so that the folder can be moved."""
    (stage / "link").symlink_to(os.path.relpath(target, path.parent), target.is_dir())
    (stage / "link").replace(path)
