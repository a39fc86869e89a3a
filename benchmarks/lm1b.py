"""Patel et al.'s language-model table, and their plot of quality against sampling steps.

Each model samples from nothing with its paper's sampler, at a temperature of 1 and with no penalty.
Samples and their scores are kept in the workdir, so a second call makes only those missing.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.data.examples import read_examples
from jaxdiff.evaluation import fluency
from jaxdiff.evaluation.bootstrap import as_results
from jaxdiff.evaluation.judge import Judge
from jaxdiff.report.plots import Point, line_plot
from jaxdiff.utils.files import read_json, write_json, write_text


def scored(judge: Judge, texts: list[str]) -> dict[str, Any]:
    """Returns the texts with their NLL, entropy and length, in the judge's tokens."""
    scores = fluency.score(judge.tokenizer.encode(texts), [[]], judge.name, judge.nll)
    return as_results(scores) | {"texts": texts}


def sampled(judge: Judge, workdir: Path, steps: int, count: int, seed: int) -> dict[str, Any]:
    path = workdir / f"samples-{count}-steps{steps}-seed{seed}-{Path(judge.name).name}.json"
    if not path.exists():
        model = jaxdiff.load(workdir)
        exact: dict[str, Any] = {"sampler": "paper", "temperature": 1.0, "steps": steps}
        exact |= {key: 0 for key in ("greedy_gap", "min_count") if key in model.settings.sample}
        texts = model.generate(num_samples=count, seed=seed, batch_size=8, **exact)
        write_json(path, scored(judge, list(map(str, texts))))
    return read_json(path)


def line(label: str, steps: int | str, results: dict[str, Any]) -> str:
    nll = "{:.2f} [{:.2f}, {:.2f}]".format(results["nll"], *results["intervals"]["nll"])
    others = f"{results['entropy']:.2f} | {results['mean_length']:.1f}"
    return f"| {label} | {steps} | {nll} | {others} | {results['texts'][0]!r} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lm1b", description=__doc__)
    add = parser.add_argument
    add("--series", nargs="+", action="append", required=True, help="LABEL WORKDIR STEPS...")
    add("--real", required=True, help="a file of sentences that no model was trained on")
    add("--samples", type=int, default=200)
    add("--seed", type=int, default=0)
    add("--judge", default="openai-community/gpt2")
    add("--output", type=Path, default=Path("lm1b.svg"), help="the plot")
    args = parser.parse_args(argv)
    judge = Judge(args.judge)
    rows = itertools.islice(read_examples(args.real, "", "{text}"), args.samples)
    real = scored(judge, [text for _, text in rows])
    print(
        "| Model | Steps | NLL | Entropy | Tokens | The first sample |\n|---|---|---|---|---|---|"
    )
    print(line("Real text", "", real), flush=True)
    series: dict[str, list[Point]] = {}
    for label, workdir, *limits in args.series:
        for steps in map(int, limits):
            results = sampled(judge, Path(workdir), steps, args.samples, args.seed)
            print(line(label, steps, results), flush=True)
            point = Point(steps, results["nll"], results["intervals"]["nll"])
            series.setdefault(label, []).append(point)
    series["real text"] = [Point(0, real["nll"], real["intervals"]["nll"])]
    title = f"NLL a token under {Path(args.judge).name}"
    write_text(args.output, line_plot(title, "steps", series, {"real text"}, size=(6.0, 3.2)))


if __name__ == "__main__":
    tune_process()
    main()
