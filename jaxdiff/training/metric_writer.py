"""What a run logs: metrics.jsonl, validation.jsonl and TensorBoard.

All hosts keep count, and the first one writes.
"""

import importlib.util
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxdiff.distributed import hosts
from jaxdiff.storage.ownership import METRICS, VALIDATION, Claimed
from jaxdiff.utils.files import atomic, json_line, read_log

if TYPE_CHECKING:
    from jaxdiff.training.tensorboard import TensorBoardWriter

log = logging.getLogger(__name__)


class MetricWriter:
    """Sums each step's metrics in `pending`, until a line is written.

    `pending` goes into each checkpoint, so that a resumed run writes the lines of an undisturbed
    one.
    """

    def __init__(self, folder: Claimed, step: int, pending: dict[str, Any] | None) -> None:
        """Drops what was logged after `step`, which is about to be logged again."""
        self._folder = folder
        self.pending = pending or _empty()
        self._rewind(METRICS, step)
        self.validation = self._rewind(VALIDATION, step)
        self._board = _open_board(folder / "tensorboard", step) if hosts.is_writer() else None

    def add(self, step: int, metrics: dict[str, dict[str, float]]) -> None:
        """Adds one step's "means" and "counts" to the next line."""
        if step == 1:  # before any update, and so what a run that diverges is measured against
            self.pending["once"] = {"initial_loss": metrics["means"]["loss"]}
        self.pending["steps"] += 1
        for kind, values in metrics.items():
            for name, value in values.items():
                self.pending[kind][name] = self.pending[kind].get(name, 0.0) + value

    def write(self, step: int, **others: float) -> dict[str, float]:
        """The means and counts since the line before."""
        means = {
            name: total / self.pending["steps"] for name, total in self.pending["means"].items()
        }
        counts = {name: round(total) for name, total in self.pending["counts"].items()}
        once = self.pending.get("once", {})
        self.pending = _empty()
        return self._append(METRICS, "training", step, means | counts | once | others)

    def validated(self, step: int, values: dict[str, float]) -> None:
        """Logs a line of validation.jsonl, and keeps it in `validation`."""
        self.validation.append(self._append(VALIDATION, "validation", step, values))

    def sampled(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        """Shows these texts in TensorBoard. No other file gets them."""
        if self._board:
            for number, sample in enumerate(samples, 1):
                self._board.texts(f"samples/{number}", step, sample)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def _rewind(self, name: str, step: int) -> list[dict[str, Any]]:
        lines = [line for line in read_log(self._folder / name) if line["step"] <= step]
        if hosts.is_writer():
            with atomic(self._folder / name) as file:
                file.writelines(map(json_line, lines))
        return lines

    def _append(
        self, name: str, group: str, step: int, values: dict[str, float]
    ) -> dict[str, float]:
        line = {"step": step, **values}
        if hosts.is_writer():
            with (self._folder / name).open("a", encoding="utf-8") as file:
                file.write(json_line(line))
        if self._board:
            plotted = {key: value for key, value in values.items() if key != "rows_hash"}
            self._board.scalars(group, step, plotted)
        return line


def _open_board(folder: Path, step: int) -> "TensorBoardWriter | None":
    """A borrowed machine may lack TensorBoard, and can train without it."""
    if importlib.util.find_spec("tensorboard") is None:
        log.warning("TensorBoard is not installed, so the run is logged to %s alone.", METRICS)
        return None
    from jaxdiff.training.tensorboard import TensorBoardWriter

    return TensorBoardWriter(folder, step)


def _empty() -> dict[str, Any]:
    return {"steps": 0, "means": {}, "counts": {}}
