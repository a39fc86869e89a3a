"""Asada and Miwa's ablation on a generated task, with two settings that their paper leaves open.

Finished runs in --output are not trained again.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import jaxdiff
from jaxdiff.cli.process import tune_process
from jaxdiff.config.files import load_file
from jaxdiff.evaluation.loop import eval_set

_CE: dict[str, object] = {"method.objective": "cross_entropy"}
VARIANTS: dict[str, dict[str, object]] = {
    "ctc": {},
    "ctc-no-two-step-loss": {"method.own_prediction": "never"},
    "ctc-no-schedule": {"method.own_prediction": "always"},
    "ctc-bidirectional": {"model.causal_decoder": False},
    "ctc-fresh-mask": {"method.second_mask": "fresh"},
    "cross-entropy": _CE,
    "cross-entropy-no-two-step-loss": _CE | {"method.own_prediction": "never"},
    "cross-entropy-no-schedule": _CE | {"method.own_prediction": "always"},
}
CONFIG = "configs/ablation.py"


def exact_match(model: jaxdiff.Model, steps: int) -> float:
    rows = eval_set(model.settings.data, model.settings.eval).rows
    texts = model.generate([row.source for row in rows], steps=steps)
    return 100 * statistics.mean(
        text in row.references for text, row in zip(texts, rows, strict=True)
    )


def trained(folder: Path, changes: dict[str, object]) -> jaxdiff.Model:
    if (folder / "results.json").exists():
        return jaxdiff.load(folder)
    return jaxdiff.fit(CONFIG, folder, changes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ablation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--steps", nargs="+", type=int, default=[1, load_file(CONFIG)[0].sample.steps]
    )
    parser.add_argument("--output", default="runs/ablation")
    args = parser.parse_args(argv)
    print("| Variant |", *(f"Exact match at {steps} |" for steps in args.steps))
    print("|---" * (1 + len(args.steps)) + "|")
    for name in args.only:
        models = [
            trained(Path(args.output, f"{name}-{seed}"), VARIANTS[name] | {"seed": seed})
            for seed in args.seeds
        ]
        scores = [[exact_match(model, steps) for model in models] for steps in args.steps]
        cells = (
            f"{statistics.mean(row):.1f} ({', '.join(f'{x:.1f}' for x in row)}) |" for row in scores
        )
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    tune_process()
    main()
