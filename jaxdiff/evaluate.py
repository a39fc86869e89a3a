"""Scores a model on held-out data."""

import dataclasses
import itertools
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxdiff.config import make_options
from jaxdiff.data.corpus import held_out_examples
from jaxdiff.data.examples import Example, read_examples
from jaxdiff.errors import require
from jaxdiff.files import atomic_text, json_line, write_json
from jaxdiff.metrics import overlap
from jaxdiff.model import Model
from jaxdiff.progress import tracked


class EvalSet(NamedTuple):
    name: str
    examples: list[Example]


class Evaluation(NamedTuple):
    results: dict[str, Any]
    rows: list[dict[str, Any]]

    def write(self, folder: Path) -> None:
        with atomic_text(folder / "predictions.jsonl") as file:
            file.writelines(map(json_line, self.rows))
        write_json(folder / "results.json", self.results)


def eval_set(config: ConfigDict, location: str | None = None) -> EvalSet:
    """The first `eval.max_examples` rows of `location`, or else of data.test, data.eval or the held-out rows."""
    data = config.data
    location = location or data.test or data.eval
    rows = read_examples(location, data.source, data.target) if location else held_out_examples(data)
    chosen = EvalSet(location or f"held out of {data.train}", list(itertools.islice(rows, config.eval.max_examples or None)))
    require(chosen.examples, f"{location or data.train} has no rows to score.")
    return chosen


def evaluate(
    model: Model, data: EvalSet, seed: int | None = None, batch_size: int | None = None, **options: Any
) -> Evaluation:
    config, counts = model.config, Counter[str]()
    sources, references = zip(*data.examples, strict=True)
    stream = model.predict(sources, counts, seed=seed, batch_size=batch_size, **options)
    predictions = list(tracked(stream, "Generating", len(sources)))
    texts = [prediction.text for prediction in predictions]
    results = overlap.score(texts, references, config.eval.rouge_l, config.eval.meteor)
    results |= {
        "examples": len(texts),
        "empty": texts.count(""),
        **counts,
        "data": data.name,
        "method": config.method.name,
        "step": model.step,
        "seed": config.seed if seed is None else seed,
        "sample": dataclasses.asdict(make_options(config, options)),
    }
    rows = [
        {"source": source, "reference": reference, "prediction": text, "unfinished": unfinished}
        for source, reference, (text, unfinished) in zip(sources, references, predictions, strict=True)
    ]
    return Evaluation(results, rows)
