"""metrics.jsonl: a line every few steps, with the means and counts since the line before."""

import json
from pathlib import Path
from typing import Any

from jaxdiff.files import atomic_text, json_line


class MetricsLog:
    """`pending` goes into each checkpoint, so that a resumed run writes the lines of an undisturbed one."""

    def __init__(self, path: Path, step: int, pending: dict[str, Any] | None) -> None:
        """Drops the lines after `step`, which are about to be written again."""
        self._path = path
        self.pending = pending or _empty()
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
        with atomic_text(path) as file:
            file.writelines(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step)

    def add(self, metrics: dict[str, dict[str, float]]) -> None:
        self.pending["steps"] += 1
        for kind, values in metrics.items():
            for name, value in values.items():
                self.pending[kind][name] = self.pending[kind].get(name, 0.0) + value

    def write(self, step: int, **others: float) -> dict[str, float]:
        means = {name: total / self.pending["steps"] for name, total in self.pending["means"].items()}
        counts = {name: round(total) for name, total in self.pending["counts"].items()}
        line = {"step": step, **means, **counts, **others}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json_line(line))
        self.pending = _empty()
        return line


def _empty() -> dict[str, Any]:
    return {"steps": 0, "means": {}, "counts": {}}
