"""Orbax checkpoints. Each holds named items, flat dictionaries of arrays, and notes in JSON."""

import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import orbax.checkpoint as ocp

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.workdir import FORMAT_VERSION

log = logging.getLogger(__name__)


def saved_steps(workdir: Path) -> list[int]:
    """Oldest first. A save that was interrupted is still under its temporary name."""
    return sorted(int(path.name) for path in (workdir / "checkpoints").glob("*") if path.name.isdigit())


class Checkpoints:
    """Saves run in the background, and leaving the `with` block waits for them. Without `keep` it only reads."""

    def __init__(self, workdir: Path, keep: int | None = None) -> None:
        self._workdir, self._writes = workdir, keep is not None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(keep),
            create=self._writes,
            cleanup_tmp_directories=self._writes,
        )
        self._manager = ocp.CheckpointManager((workdir / "checkpoints").absolute(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    def save(self, step: int, items: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        arrays = {name: ocp.args.StandardSave(_by_name(tree)) for name, tree in items.items()}
        versioned = ocp.args.JsonSave({"format_version": FORMAT_VERSION, **notes})
        self._manager.save(step, args=ocp.args.Composite(notes=versioned, **arrays), force=True)

    def restore(self, like: Mapping[str, Any]) -> tuple[int, dict[str, Any], dict[str, Any]]:
        """The newest checkpoint that can be read: its step, items and notes. `like` gives shapes and shardings."""
        steps = saved_steps(self._workdir)
        require(steps, f"{self._workdir} has no checkpoint yet.")
        for step in reversed(steps):
            arrays = {name: ocp.args.StandardRestore(_by_name(tree)) for name, tree in like.items()}
            try:
                found = self._manager.restore(step, args=ocp.args.Composite(notes=ocp.args.JsonRestore(), **arrays))
            except jax.errors.JaxRuntimeError:
                raise  # The device's fault, not the checkpoint's.
            except Exception as error:  # Orbax and TensorStore raise many kinds, and a bare Exception too.
                log.warning("The checkpoint of step %d is damaged: %s", step, first_line(error)[:200])
                continue
            if self._writes:
                self._set_aside(steps[steps.index(step) + 1 :])
            items = {
                name: jax.tree.unflatten(jax.tree.structure(tree), [found[name][key] for key in _by_name(tree)])
                for name, tree in like.items()
            }
            return step, items, found["notes"]
        raise UserError(f"No checkpoint in {self._workdir} can be read.")

    def _set_aside(self, damaged: list[int]) -> None:
        """Their steps will be saved again. They are kept, in case it was the disk that failed for a moment."""
        for step in damaged:
            shutil.move(
                self._workdir / "checkpoints" / str(step), tempfile.mkdtemp(prefix="damaged-", dir=self._workdir)
            )
        if damaged:
            self._manager.reload()


def _by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}
