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
from jaxdiff.storage.ownership import TIMING
from jaxdiff.utils.files import read_json

# What a sampler costs, by its key in the results, with the name of its axis.
COSTS = {"passes": "passes taken, on average", "seconds_per_text": "seconds for a text"}


class Entry(NamedTuple):
    """One evaluation: a results.json, and the line of the plots that it belongs to."""

    folder: str
    series: str  # shared by the evaluations that differ only in their steps
    results: dict[str, Any]


def compare(runs: Sequence[str], output: Path) -> None:
    """Writes a page with a table and plots to `output`, and prints the table."""
    require(
        output.suffix.lower() in (".html", ".htm"), f"--output must be an .html file, not {output}."
    )
    entries = [entry for run in runs for entry in read_entries(Path(run).expanduser())]
    scored = (name for *_, results in entries for name in results["scorers"] if name in results)
    scores = [name for name in dict.fromkeys(scored) if name not in COSTS]
    header = ["folder", "method", "sampler", "steps", "examples", *COSTS, *scores]
    rows = [
        [
            folder,
            results["method"],
            sampler_name(results),
            str(results["sample"].get("steps", 0) or "any"),
            str(results["examples"]),
            *(_cell(results, name) for name in [*COSTS, *scores]),
        ]
        for folder, _, results in entries
    ]
    remarks = _remarks(entries, scores)
    plots = {
        axis: [plot(entries, name, cost) for name in scores if not name.startswith("real_")]
        for cost, axis in COSTS.items()
        if any(cost in entry.results for entry in entries)
    }
    values = {"header": header, "rows": rows, "remarks": remarks, "plots": plots}
    render(output, "comparison.html", title="Comparison", **values)

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        folder, *cells = map(printable, row)
        without_intervals = [cell.partition(" [")[0] for cell in cells]
        table.add_row(Text(folder), *map(Text, without_intervals))
    Console(width=10_000).print(table, *(Text("\n" + printable(remark)) for remark in remarks))


def read_entries(run: Path) -> list[Entry]:
    """Returns the evaluations in `run` and in the folders directly within it."""
    paths = [*run.glob("results.json"), *sorted(run.glob("*/results.json"))]
    require(
        paths,
        f"There is no results.json in {run} or in a folder within it. Score it with --mode=eval.",
    )
    entries = []
    labels: dict[str, str] = {}
    for path in paths:
        try:
            results = read_results(path.parent)
            options = sorted((results["sample"] | {"steps": 0}).items())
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
        entries.append(Entry(str(path.parent), f"{label}: {sampler_name(results)}", results))
    return sorted(
        entries, key=lambda entry: (entry.series, entry.results["sample"].get("steps", 0))
    )


def read_results(folder: Path) -> dict[str, Any]:
    """Returns an evaluation's scores, with its time if that was kept."""
    timing = read_json(folder / TIMING) if (folder / TIMING).exists() else {}
    return read_json(folder / "results.json") | timing


def sampler_name(results: dict[str, Any]) -> str:
    """Returns the sampler that made the results. A method with only one has its paper's."""
    sample = results["sample"]
    name = sample.get("sampler", "paper")
    if sample.get("beams", 1) > 1:
        name = f"{sample['beams']} beams"
    return f"{name} (left to right)" if _is_left_to_right(results) else name


def plot(entries: Sequence[Entry], score: str, cost: str, **layout: Any) -> str:
    """Returns an SVG of a score against a cost. Left to right is also a level line, to read off."""
    series: dict[str, list[Point]] = {}
    levels = set()
    for _, label, results in entries:
        if score in results and cost in results:
            interval = results.get("intervals", {}).get(score)
            series.setdefault(label, []).append(Point(results[cost], results[score], interval))
            if _is_left_to_right(results):
                levels.add(label)
    return line_plot(score, COSTS[cost], series, levels, **layout)


def _is_left_to_right(results: dict[str, Any]) -> bool:
    sampler = results["sample"].get("sampler")
    return results["method"] == "arm" or sampler in ("plain", "verified", "beam")


def _remarks(entries: Sequence[Entry], scores: Sequence[str]) -> list[str]:
    """Says what makes the entries unlike."""
    remarks = []
    data = sorted({f"{results['examples']:,} rows of {results['data']}" for *_, results in entries})
    if len(data) > 1:
        remarks.append(f"These were not scored on the same data: {'; '.join(data)}.")
    for name in scores:
        scorers = {results["scorers"][name] for *_, results in entries if name in results}
        if len(scorers) > 1:
            remarks.append(f"{name} comes from different scorers: {'; '.join(sorted(scorers))}.")
    unplotted = [folder for folder, _, results in entries if "passes" not in results]
    if unplotted:
        remarks.append(f"To be plotted, these must be scored again: {', '.join(unplotted)}.")
    return remarks


def _cell(results: dict[str, Any], name: str) -> str:
    if name not in results:
        return ""
    value = f"{results[name]:.3g}" if name == "seconds_per_text" else f"{results[name]:.2f}"
    interval = results.get("intervals", {}).get(name)
    return value + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
