"""A table and a plot of trained models' quality and latency against the passes they are allowed.

Each figure is kept in a folder within its workdir, so a second call measures only what is missing.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.evaluation.loop import eval_set, evaluate
from jaxdiff.report.plots import Point, line_plot
from jaxdiff.storage.ownership import Owner
from jaxdiff.utils.files import read_json, write_json, write_text

Row = tuple[str, int, dict[str, Any], float | None]  # label, passes, results, seconds


def latency(model: jaxdiff.Model, sources: Sequence[str], options: dict[str, Any]) -> float:
    """The median seconds from one text in to its text out, once compiled."""

    def seconds(source: str) -> float:
        began = time.perf_counter()
        model.generate([source], **options)
        return time.perf_counter() - began

    seconds(sources[0])
    return statistics.median(map(seconds, sources))


def measure(args: argparse.Namespace, label: str, workdir: str, *settings: str) -> list[Row]:
    model = jaxdiff.load(workdir)
    rows = []
    scoring = dataclasses.replace(
        model.settings.eval,
        max_examples=args.examples,
        replays=0,
        meteor=False,
        rouge_l="rouge-score",
    )
    model.settings = dataclasses.replace(model.settings, eval=scoring)
    data = eval_set(model.settings.data, scoring, trained=model.folder)
    # Those of middling length share one compiled width.
    ordered = sorted(
        (row.source for row in data.rows), key=lambda text: len(model.tokenizer.encode([text])[0])
    )
    start = max(0, len(ordered) - args.timed) // 2
    typical = ordered[start:][: args.timed]
    for passes in args.passes if model.settings.sample.steps else [0]:
        options = {"steps": passes, **dict(setting.split("=", 1) for setting in settings)}
        name = "-".join([f"step{model.step}", f"rows{args.examples}", *settings, f"passes{passes}"])
        folder = Path(workdir, name)
        folder.mkdir(parents=True, exist_ok=True)
        results = folder / "results.json"
        timing = folder / f"latency-{args.timed}.json"
        if not results.exists():
            evaluate(model, data, Owner().results(folder), None, args.batch_size, options)
        if typical and not timing.exists():
            write_json(timing, {"seconds": latency(model, typical, options)})
        rows.append(
            (label, passes, read_json(results), read_json(timing)["seconds"] if typical else None)
        )
    return rows


def table(rows: Sequence[Row]) -> str:
    lines = ["| Model | Passes | ROUGE-L | BLEU-4 | Seconds |", "|---|---|---|---|---|"]
    for number, (label, passes, results, seconds) in enumerate(rows):
        scores = [
            "{:.1f} [{:.1f}, {:.1f}]".format(results[x], *results["intervals"][x])
            for x in ("rougeL", "bleu4")
        ]
        name = "" if number and rows[number - 1][0] == label else label
        cells = [
            name,
            str(passes or "one a token"),
            *scores,
            "" if seconds is None else f"{seconds:.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: Sequence[Row], passes: Sequence[int]) -> str:
    series: dict[str, list[Point]] = {}
    for label, count, results, _ in rows:
        points = (
            Point(x, results["rougeL"], results["intervals"]["rougeL"])
            for x in ([count] if count else passes)
        )
        series.setdefault(label, []).extend(points)
    return line_plot("ROUGE-L", "passes allowed", series, doubling=True, size=(7.0, 4.2))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.passes", description=__doc__)
    add = parser.add_argument
    add(
        "--series",
        nargs="+",
        action="append",
        required=True,
        metavar="WORD",
        help="LABEL WORKDIR [OPTION=VALUE...]",
    )
    add("--passes", nargs="+", type=int, default=[1, 2, 4, 8, 20, 50])
    add("--examples", type=int, default=200, help="the first rows of each run's evaluation data")
    add(
        "--batch_size",
        type=int,
        default=50,
        help="for the scores; latency is of one text at a time",
    )
    add("--timed", type=int, default=7, help="how many texts to time; 0 leaves latency out")
    add("--output", default="passes.svg", help="the plot")
    args = parser.parse_args(argv)
    if min(map(len, args.series)) < 2:
        parser.error("--series takes a label and a workdir.")
    rows = [row for series in args.series for row in measure(args, *series)]
    write_text(Path(args.output), plot(rows, args.passes))
    print(table(rows))


if __name__ == "__main__":
    tune_process()
    main()
