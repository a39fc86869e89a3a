"""Asada and Miwa's Table 3 on SQuAD, at one small budget.

Finished runs in --output are not trained again.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.utils.files import read_json

CONFIG = "configs/squad.py:paper,small"
# Few words around the answer make a step cheap. After 80 steps CTC only matches a template.
BUDGET: dict[str, Any] = {
    "train.steps": 200,
    "train.validation_examples": 0,
    "data.window.words": 10,
    "data.max_source_len": 32,
    "data.max_target_len": 20,
    "sample.steps": 4,
    "eval.max_examples": 500,
    "eval.replays": 0,
    "eval.meteor": False,
}
_PARTS = {"": "linear", "-no-two-step-loss": "never", "-no-schedule": "always"}
VARIANTS: dict[str, dict[str, Any]] = {
    objective + name: {"method.objective": objective, "method.own_prediction": p_k}
    for objective in ("ctc", "cross_entropy")
    for name, p_k in _PARTS.items()
}


def results_of(folder: Path, changes: dict[str, Any]) -> dict[str, Any]:
    if not (folder / "results.json").exists():
        jaxdiff.fit(CONFIG, folder, changes)
    return read_json(folder / "results.json")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as data.train=FILE")
    add("--output", default="runs/ablation")
    args = parser.parse_args(argv)
    changes = BUDGET | dict(setting.split("=", 1) for setting in args.set)
    print("| Variant | ROUGE-L | BLEU-4 | A doubled word, % |\n|---|---|---|---|")
    for name in args.only:
        results = results_of(Path(args.output, name), changes | VARIANTS[name])
        rouge = "{:.1f} [{:.1f}, {:.1f}]".format(results["rougeL"], *results["intervals"]["rougeL"])
        others = f"{results['bleu4']:.1f} | {results['doubled_words']:.1f}"
        print(f"| {name} | {rouge} | {others} |", flush=True)


if __name__ == "__main__":
    tune_process()
    main()
