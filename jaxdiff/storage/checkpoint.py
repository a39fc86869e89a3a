"""Orbax checkpoints. Each holds named items, flat dictionaries of arrays, and notes in JSON."""

import contextlib
import copy
import errno
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax

from jaxdiff.distributed import hosts
from jaxdiff.errors import Stopped, UserError, first_line
from jaxdiff.storage.migrate import FORMAT_VERSION
from jaxdiff.storage.ownership import Claimed
from jaxdiff.utils.logs import root_logger_kept

log = logging.getLogger(__name__)

_REMOVED = "removed-"

# From a checkpoint's format version: the items to read, as shapes with their shardings.
Shapes = Callable[[int], Mapping[str, Any]]


class Restored(NamedTuple):
    """What a checkpoint held."""

    step: int
    items: dict[str, Any]
    notes: dict[str, Any]


class _Saved(NamedTuple):
    step: int
    items: dict[str, Any]  # their shapes and shardings
    validation: Sequence[Mapping[str, float]]


def _orbax() -> Any:
    """Returns Orbax, which is slow to import, and which a model from the Hub never needs."""
    with root_logger_kept():  # It logs while it is imported.
        import orbax.checkpoint
    return orbax.checkpoint


def saved_steps(workdir: Path) -> list[int]:
    """Oldest first. A save that was interrupted is still under its temporary name."""
    paths = (workdir / "checkpoints").glob("*")
    return sorted(int(path.name) for path in paths if path.name.isdigit())


def best_step(validation: Sequence[Mapping[str, float]], among: Collection[int]) -> int | None:
    """The step with the lowest validation loss, on the rows that were validated last."""
    comparable = [
        line for line in validation if line.get("rows_hash") == validation[-1].get("rows_hash")
    ]
    lines = [line for line in comparable if line["step"] in among and math.isfinite(line["loss"])]
    return int(min(lines, key=lambda line: line["loss"])["step"]) if lines else None


def restore(workdir: Path, shapes: Shapes, only: int | None = None) -> Restored:
    """The newest checkpoint that every host can read, or that of the step `only`."""
    for step in reversed(saved_steps(workdir) if only is None else [only]):
        found = None
        try:
            found = _read(workdir, step, shapes)
        except jax.errors.JaxRuntimeError:
            raise  # The device's fault, not the checkpoint's.
        except Exception as error:  # Orbax and TensorStore raise many kinds, even a bare Exception.
            log.error("The checkpoint of step %d is damaged: %s", step, first_line(error)[:200])
        if not hosts.anyone(found is None):
            assert found is not None
            return found
    raise UserError(f"No checkpoint in {workdir} can be read.")


@root_logger_kept()
def _read(workdir: Path, step: int, shapes: Shapes) -> Restored:
    # Each host reads alone: one that met damage would leave the others waiting at Orbax's barrier.
    ocp = _orbax()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=None, active_processes={jax.process_index()}
    )
    reader = ocp.Checkpointer(ocp.CompositeCheckpointHandler(), multiprocessing_options=alone)
    with _under_a_plain_name(workdir) as folder, reader:
        path = folder / "checkpoints" / str(step)
        notes = reader.restore(path, args=ocp.args.Composite(notes=ocp.args.JsonRestore()))["notes"]
        like = shapes(notes["format_version"])
        wanted = {name: ocp.args.StandardRestore(_by_name(tree)) for name, tree in like.items()}
        found = reader.restore(path, args=ocp.args.Composite(**wanted))
    items = {}
    for name, tree in like.items():
        leaves = [found[name][key] for key in _by_name(tree)]
        items[name] = jax.tree.unflatten(jax.tree.structure(tree), leaves)
    return Restored(step, items, notes)


class Checkpoints:
    """Saves run in the background, and leaving the `with` block waits for them.

    The newest `keep` stay, and the best. An older one goes only once the newest has been opened.
    """

    def __init__(self, workdir: Claimed, keep: int) -> None:
        self._workdir = workdir
        self._keep = keep
        self._last: _Saved | None = None
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(root_logger_kept())
        folder = self._stack.enter_context(_under_a_plain_name(workdir)) / "checkpoints"
        ocp = _orbax()
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        # After a fault on one of several hosts, the others may never reach the end of a save.
        if kind in (None, Stopped) or not hosts.several():
            with self._stack, self._naming_a_full_disk():
                self._manager.close()
                if kind in (None, Stopped):
                    self._remove_outdated()

    def save(
        self,
        step: int,
        items: Mapping[str, Any],
        notes: Mapping[str, Any],
        validation: Sequence[Mapping] = (),
    ) -> None:
        """`validation` is the log so far, whose best step is kept beside the newest ones."""
        ocp = _orbax()
        arrays = {name: ocp.args.StandardSave(_by_name(tree)) for name, tree in items.items()}
        # Orbax writes later, in a thread: by then the caller may have changed its lists.
        versioned = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **copy.deepcopy(notes)})
        with self._naming_a_full_disk():
            self._manager.wait_until_finished()
            self._remove_outdated()
            self._manager.save(step, args=ocp.args.Composite(notes=versioned, **arrays), force=True)
        shapes = jax.tree.map(ocp.utils.to_shape_dtype_struct, dict(items))
        self._last = _Saved(step, shapes, list(validation))

    def restore(self, shapes: Shapes) -> Restored:
        """For a run that goes on from there. Newer checkpoints that do not open are set aside."""
        found = restore(self._workdir, shapes)
        self._set_aside([later for later in saved_steps(self._workdir) if later > found.step])
        return found

    def _remove_outdated(self) -> None:
        if self._last is None:
            return
        steps = saved_steps(self._workdir)
        folder = self._workdir / "checkpoints"
        outdated = set(steps[: -self._keep]) - {best_step(self._last.validation, steps)}
        if not hosts.anyone(bool(outdated)):
            return
        for name, like in self._last.items.items():  # one at a time, to spare the memory
            try:
                restore(self._workdir, lambda _: {name: like}, only=self._last.step)  # noqa: B023
            except UserError as error:
                raise UserError(
                    f"The checkpoint of step {self._last.step} was saved in {folder}, but does not "
                    "open. The earlier ones are kept: check the disk, and the same command resumes."
                ) from error
        if hosts.is_writer():
            for step in outdated:  # Renamed first, so that a kill leaves no half of a checkpoint.
                (folder / str(step)).rename(folder / f"{_REMOVED}{step}")
            for path in folder.glob(f"{_REMOVED}*"):
                shutil.rmtree(path)
        hosts.wait()

    def _set_aside(self, damaged: list[int]) -> None:
        """Moves these checkpoints away, since their steps will be saved again.

        They are kept, in case it was the disk that failed for a moment.
        """
        hosts.wait()  # until all have listed them
        for step in damaged if hosts.is_writer() else ():
            shutil.move(
                self._workdir / "checkpoints" / str(step),
                tempfile.mkdtemp(prefix="damaged-", dir=self._workdir),
            )
        if damaged:
            hosts.wait()
            self._manager.reload()

    @contextlib.contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore gives the system's error only as text.
            if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
                raise
            raise UserError(
                f"The disk is full, and a checkpoint could not be saved in {self._workdir}. "
                "The earlier ones are whole: free some space, and the same command resumes."
            ) from error


@contextlib.contextmanager
def _under_a_plain_name(workdir: Path) -> Iterator[Path]:
    """The workdir, through a link if that is needed to hide [ ] * # and the like.

    Orbax takes a path for a pattern, and TensorStore for a URL.
    """
    absolute = workdir.absolute()
    without_drive = absolute.as_posix().removeprefix(absolute.drive)
    if re.fullmatch(r"[\w ./-]*", without_drive):
        yield absolute
        return
    workdir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="jaxdiff-") as folder:
        link = Path(folder, "workdir")
        link.symlink_to(absolute, target_is_directory=True)
        yield link


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(tree)
    }
