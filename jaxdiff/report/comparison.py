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
}


class Entry(NamedTuple):
    folder: str
    series: str  # shared by the evaluations that differ only in their steps
    steps: int
    results: dict[str, Any]


def compare(runs: Sequence[str], output: Path) -> None:
    require(
        output.suffix.lower() in (".html", ".htm"), f"--output must be an .html file, not {output}."
    )
    entries = [entry for run in runs for entry in _entries(Path(run).expanduser())]
    names = list(
        dict.fromkeys(
            name for *_, results in entries for name in results["scorers"] if name in results
        )
    )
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
    remarks = (
        [f"These were not scored on the same data: {'; '.join(data)}."] if len(data) > 1 else []
    )
    for name in names:
        if (
            len(scorers := {results["scorers"][name] for *_, results in entries if name in results})
            > 1
        ):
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
        table.add_row(
            *(
                Text(printable(cell).partition(" [")[0] if n else printable(cell))
                for n, cell in enumerate(row)
            )
        )
    Console(width=10_000).print(table, *(Text("\n" + printable(remark)) for remark in remarks))


def _entries(run: Path) -> list[Entry]:
    paths = [*run.glob("results.json"), *sorted(run.glob("*/results.json"))]
    require(
        paths,
        f"There is no results.json in {run} or in a folder within it. Score it with --mode=eval.",
    )
    entries, labels = [], dict[str, str]()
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
        label = (
            str(path.parent)
            if is_another_run
            else labels.setdefault(kind, str(path.parent if labels else run))
        )
        entries.append(Entry(str(path.parent), label, results["sample"]["steps"], results))
    return sorted(entries, key=lambda entry: (entry.series, entry.steps))


def _cell(results: dict[str, Any], name: str) -> str:
    interval = results.get("intervals", {}).get(name)
    return (
        f"{results[name]:.2f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
        if name in results
        else ""
    )


def _plot(entries: list[Entry], name: str) -> str:
    """A sampler that takes as many steps as it needs is a level line."""
    counts, series = (
        [entry.steps for entry in entries if entry.steps] or [1],
        dict[str, list[Point]](),
    )
    for _, label, steps, results in entries:
        if name in results:
            places, interval = (
                [steps] if steps else [min(counts), max(counts)],
                results.get("intervals", {}).get(name),
            )
            series.setdefault(label, []).extend(Point(x, results[name], interval) for x in places)
    return line_plot(name, "sampling steps", series, doubling=True)
