"""A table and a plot of trained models' quality against the passes that they take.

Each evaluation is kept in a folder within its workdir, so a second call makes only those missing.
"""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.evaluation.loop import eval_set, evaluate
from jaxdiff.report.comparison import Entry, plot, read_results
from jaxdiff.storage.ownership import Owner
from jaxdiff.utils.files import write_text


def measure(args: argparse.Namespace, label: str, workdir: str, *settings: str) -> Iterator[Entry]:
    """Yields an evaluation for each limit on the passes. Left to right has one, with no limit."""
    model = jaxdiff.load(workdir).engine
    scoring = dataclasses.replace(
        model.settings.eval, max_examples=args.examples, replays=0, meteor=False
    )
    given = dict(setting.split("=", 1) for setting in settings)
    network = dataclasses.replace(model.settings.model, dtype=given.pop("dtype", "auto"))
    model = model.with_settings(dataclasses.replace(model.settings, eval=scoring, model=network))
    data = eval_set(model.settings.data, scoring, args.input, trained=model.folder)
    for passes in args.passes if model.settings.sample.steps else [0]:
        options = {"steps": passes, **given}
        rows = f"{Path(data.name).stem}{len(data.rows)}"
        folder = Path(workdir, "-".join([f"step{model.step}", rows, *settings, f"passes{passes}"]))
        if not (folder / "results.json").exists():
            evaluate(
                model,
                data,
                Owner().results(folder),
                model.configure(None, args.batch_size, options),
            )
        yield Entry(str(folder), label, read_results(folder))


def table(entries: Sequence[Entry]) -> str:
    lines = [
        "| Model | Passes allowed | Taken | ROUGE-L | BLEU-4 | A doubled word, % | Seconds |",
        "|---|---|---|---|---|---|---|",
    ]
    for _, label, results in entries:
        low, high = results["intervals"]["rougeL"]
        cells = [
            label,
            str(results["sample"]["steps"] or "any"),
            f"{results['passes']:.1f}",
            f"{results['rougeL']:.1f} [{low:.1f}, {high:.1f}]",
            f"{results['bleu4']:.1f}",
            f"{results['doubled_words']:.1f}",
            f"{results['seconds_per_text']:.2f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.passes", description=__doc__)
    add = parser.add_argument
    add(
        "--series",
        nargs="+",
        action="append",
        required=True,
        metavar="WORD",
        help="LABEL WORKDIR [OPTION=VALUE...], with the sampler's options or dtype",
    )
    add("--passes", nargs="+", type=int, default=[1, 2, 4, 6, 8, 16])
    add("--input", help="the rows to score (default: each run's evaluation data)")
    add("--examples", type=int, default=500, help="how many of the first rows")
    add("--batch_size", type=int, default=16)
    add("--output", default="passes.svg", help="the plot")
    args = parser.parse_args(argv)
    if min(map(len, args.series)) < 2:
        parser.error("--series takes a label and a workdir.")
    entries = [entry for series in args.series for entry in measure(args, *series)]
    write_text(Path(args.output), plot(entries, "rougeL", "passes", size=(6.0, 3.2)))
    print(table(entries))


if __name__ == "__main__":
    tune_process()
    main()
