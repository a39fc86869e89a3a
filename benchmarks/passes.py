"""A table of trained models' quality against the passes and the seconds that they take, and plots.

Each evaluation is kept in a folder within its workdir, so a second call makes only those missing.
"""

import argparse
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.evaluation.loop import eval_set, evaluate
from jaxdiff.report.comparison import Entry, plot, read_results
from jaxdiff.storage.ownership import Owner
from jaxdiff.utils.files import write_text

PLOTS = {"passes.svg": "passes", "seconds.svg": "seconds_per_text"}


def measure(args: argparse.Namespace, label: str, workdir: str, *settings: str) -> Iterator[Entry]:
    """Yields an evaluation for each combination of the values that `settings` list."""
    model = jaxdiff.load(workdir).loaded
    scoring = dataclasses.replace(
        model.settings.eval, max_examples=args.examples, replays=0, meteor=False
    )
    model = model.with_settings(dataclasses.replace(model.settings, eval=scoring))
    data = eval_set(model.settings.data, scoring, args.input, trained=model.folder)
    listed = dict(setting.split("=", 1) for setting in settings)
    for values in itertools.product(*(each.split(",") for each in listed.values())):
        options = dict(zip(listed, values, strict=True))
        names = [f"step{model.step}", f"{Path(data.name).stem}{len(data.rows)}"]
        names += [f"batch{args.batch_size}", *map("=".join, options.items())]
        folder = Path(workdir, "-".join(names))
        if not (folder / "results.json").exists():
            config = model.configure(None, args.batch_size, options)
            evaluate(model, data, Owner().results(folder), config)
        yield Entry(str(folder), label, read_results(folder) | {"options": options})


def table(entries: Sequence[Entry]) -> str:
    lines = [
        "| Model | Options | Passes | ms | ROUGE-L | BLEU-4 | A doubled word, % |",
        "|---|---|---|---|---|---|---|",
    ]
    for _, label, results in entries:
        low, high = results["intervals"]["rougeL"]
        cells = [
            label,
            " ".join(map("=".join, results["options"].items())),
            f"{results['passes']:.1f}",
            f"{1000 * results['seconds_per_text']:.0f}",
            f"{results['rougeL']:.1f} [{low:.1f}, {high:.1f}]",
            f"{results['bleu4']:.1f}",
            f"{results['doubled_words']:.1f}",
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
        help="LABEL WORKDIR [OPTION=VALUE,VALUE...], with the sampler's options",
    )
    add("--input", help="the rows to score (default: each run's evaluation data)")
    add("--examples", type=int, default=500, help="how many of the first rows")
    add("--batch_size", type=int, default=1)
    add("--output", type=Path, default=Path(), help=f"a folder for {' and '.join(PLOTS)}")
    args = parser.parse_args(argv)
    if min(map(len, args.series)) < 2:
        parser.error("--series takes a label and a workdir.")
    entries = [entry for series in args.series for entry in measure(args, *series)]
    for name, cost in PLOTS.items():
        write_text(args.output / name, plot(entries, "rougeL", cost))
    print(table(entries))


if __name__ == "__main__":
    tune_process()
    main()
