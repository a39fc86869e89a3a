"""Several runs side by side, each with every evaluation that its folder holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxdiff.errors import UserError, first_line, printable, require
from jaxdiff.report.page import render
from jaxdiff.report.plots import Point, line_plot
from jaxdiff.utils.files import read_json

# What results from before these options were made with.
_LATER_OPTIONS = {
    "sampler": "paper",
    "threshold": 1.0,
    "patience": 0,
    "lookahead": 0,
    "candidates": 1,
    "greedy": True,
    "greedy_gap": False,
    "min_count": 0.0,
    "repeat_penalty": 0.0,
    "neighbour_penalty": 0.0,
}


class Entry(NamedTuple):
    """One evaluation: a results.json, and the line of the plots that it belongs to."""

    folder: str
    series: str  # shared by the evaluations that differ only in their steps
    steps: int
    results: dict[str, Any]


def compare(runs: Sequence[str], output: Path) -> None:
    """Writes a page with a table and plots to `output`, and prints the table."""
    require(
        output.suffix.lower() in (".html", ".htm"), f"--output must be an .html file, not {output}."
    )
    entries = [entry for run in runs for entry in _entries(Path(run).expanduser())]
    scored = (name for *_, results in entries for name in results["scorers"] if name in results)
    names = list(dict.fromkeys(scored))
    header = ["folder", "method", "steps", "examples", *names]
    rows = [
        [
            folder,
            results["method"],
            str(steps or "any"),
            str(results["examples"]),
            *(_cell(results, n) for n in names),
        ]
        for folder, _, steps, results in entries
    ]
    data = sorted({f"{results['examples']:,} rows of {results['data']}" for *_, results in entries})
    remarks = []
    if len(data) > 1:
        remarks.append(f"These were not scored on the same data: {'; '.join(data)}.")
    for name in names:
        scorers = {results["scorers"][name] for *_, results in entries if name in results}
        if len(scorers) > 1:
            remarks.append(f"{name} comes from different scorers: {'; '.join(sorted(scorers))}.")
    plots = [_plot(entries, name) for name in names if not name.startswith("real_")]
    render(
        output,
        "comparison.html",
        title="Comparison",
        header=header,
        rows=rows,
        remarks=remarks,
        plots=plots,
    )

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        folder, *cells = map(printable, row)
        without_intervals = [cell.partition(" [")[0] for cell in cells]
        table.add_row(Text(folder), *map(Text, without_intervals))
    Console(width=10_000).print(table, *(Text("\n" + printable(remark)) for remark in remarks))


def _entries(run: Path) -> list[Entry]:
    paths = [*run.glob("results.json"), *sorted(run.glob("*/results.json"))]
    require(
        paths,
        f"There is no results.json in {run} or in a folder within it. Score it with --mode=eval.",
    )
    entries = []
    labels: dict[str, str] = {}
    for path in paths:
        try:
            results = read_json(path)
            options = sorted((_LATER_OPTIONS | results["sample"] | {"steps": 0}).items())
            kind = repr([options, *(results[key] for key in ("method", "step", "data", "seed"))])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path} does not hold jaxdiff's results: {first_line(error)}"
            ) from error
        is_another_run = path.parent != run and (path.parent / "model.json").exists()
        if is_another_run:
            label = str(path.parent)
        else:
            label = labels.setdefault(kind, str(path.parent if labels else run))
        entries.append(Entry(str(path.parent), label, results["sample"]["steps"], results))
    return sorted(entries, key=lambda entry: (entry.series, entry.steps))


def _cell(results: dict[str, Any], name: str) -> str:
    interval = results.get("intervals", {}).get(name)
    if name not in results:
        return ""
    value = f"{results[name]:.2f}"
    brackets = " [{:.2f}, {:.2f}]".format(*interval) if interval else ""
    return value + brackets


def _plot(entries: list[Entry], name: str) -> str:
    """A sampler that takes as many steps as it needs is a level line."""
    counts = [entry.steps for entry in entries if entry.steps] or [1]
    series: dict[str, list[Point]] = {}
    for _, label, steps, results in entries:
        if name in results:
            places = [steps] if steps else [min(counts), max(counts)]
            interval = results.get("intervals", {}).get(name)
            series.setdefault(label, []).extend(Point(x, results[name], interval) for x in places)
    return line_plot(name, "sampling steps", series, doubling=True)
