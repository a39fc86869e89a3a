"""A row of the star-graph table: each method's small preset on one level, scored by exact match.

The methods train side by side, since one network so small leaves a GPU idle.
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

METHODS = ["arm", "mdm", "ilm", "dilm_s", "dilm_m"]
_TINY = {
    "train.steps": 2,
    "model.layers": 1,
    "model.width": 16,
    "sample.steps": 2,
    "eval.max_examples": 4,
}


def exact_match(level: str, method: str, folder: Path, changes: dict[str, Any]) -> float:
    """Trains one method, and gives the percentage of test rows that it gets right.

    It scores here, since the package's evaluation needs `rouge-score`, which a borrowed machine may
    lack.
    """
    import jaxdiff
    from jaxdiff.data.examples import read_examples
    from jaxdiff.training.loop import train
    from jaxdiff.training.run_settings import settle

    settings, workdir = settle(
        f"configs/star_{level}.py:{method},small", folder / f"star_{level}-{method}", changes
    )
    train(settings, workdir)
    data = settings.data
    examples = read_examples(data.test, data.source, data.target)
    rows = list(itertools.islice(examples, settings.eval.max_examples))
    texts = jaxdiff.load(workdir).generate([row.source for row in rows])
    matches = sum(text.split() == row.target.split() for text, row in zip(texts, rows, strict=True))
    return 100 * matches / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stars", description=__doc__)
    parser.add_argument("level", choices=["easy", "medium", "hard"])
    parser.add_argument("--tiny", action="store_true", help="two steps, to try the script itself")
    parser.add_argument(
        "--output", type=Path, default=Path("runs/stars.json"), help="the workdirs go beside it"
    )
    args = parser.parse_args()
    # Each process would take most of the card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    changes = {"train.validation_examples": 0} | (_TINY if args.tiny else {})
    workers = min(len(METHODS), len(os.sched_getaffinity(0)))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context) as pool:
        runs = {
            method: pool.submit(exact_match, args.level, method, args.output.parent, changes)
            for method in METHODS
        }
        scores = {method: run.result() for method, run in runs.items()}
    print(f"| Level | {' | '.join(scores)} |\n|{'---|' * (len(scores) + 1)}")
    print(f"| {args.level} | {' | '.join(f'{score:.1f}' for score in scores.values())} |")
    args.output.write_text(json.dumps({"level": args.level, "exact_match": scores}, indent=2))


if __name__ == "__main__":
    main()
