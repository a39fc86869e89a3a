"""Scores a model on held-out data: against references if it takes a source, and under a judge if not."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxdiff import hosts
from jaxdiff.config import flatten, make_options
from jaxdiff.data.corpus import held_out_examples
from jaxdiff.data.encoding import Encoder
from jaxdiff.data.examples import Example, read_examples
from jaxdiff.errors import require
from jaxdiff.files import atomic_text, json_line, read_log, write_json
from jaxdiff.judge import Judge
from jaxdiff.metrics import fluency, overlap
from jaxdiff.model import Job, Model
from jaxdiff.report.page import write_report
from jaxdiff.workdir import HELD_OUT, HELD_OUT_OF, METRICS, VALIDATION

log = logging.getLogger(__name__)


class EvalSet(NamedTuple):
    name: str
    examples: list[Example]
    judge: Judge | None


class Evaluation(NamedTuple):
    results: dict[str, Any]
    rows: list[dict[str, Any]]


def eval_set(config: ConfigDict, location: str | None = None, trained: Path | None = None) -> EvalSet:
    """The first `eval.max_examples` rows of `location`, or else of data.test, data.eval or the held-out rows.

    A run that is already `trained` keeps those in its workdir, since its training file may have changed since.
    """
    data, limit = config.data, config.eval.max_examples
    location = location or data.test or data.eval
    if location:
        rows: Iterable[Example] = read_examples(location, data.source, data.target)
    elif trained:
        require((trained / HELD_OUT).exists(), "This model brings no rows to score: give it --input=FILE.")
        rows = read_examples(str(trained / HELD_OUT), data.source and "source", "target")
    else:
        rows = held_out_examples(data)
    usable = (row for row in rows if data.source or row.target.strip())
    examples = list(itertools.islice(usable, limit or None))
    require(examples, f"{location or data.train} has no rows to score.")
    if len(examples) == limit:
        log.info("Only the first %d rows are scored; --config.eval.max_examples=0 takes them all.", limit)
    judge = Judge(config.eval.judge) if config.eval.judge and not data.source and hosts.is_writer() else None
    return EvalSet(location or HELD_OUT_OF + data.train, examples, judge)


def evaluate(
    model: Model, data: EvalSet, folder: Path, seed: int | None, batch_size: int | None, options: Mapping[str, Any]
) -> Evaluation | None:
    """Writes predictions.jsonl, and then results.json, so that a scorer's failure does not cost the text.

    Every host generates, and only the first one scores.
    """
    config, counts = model.config, Counter[str]()
    sources, references = zip(*data.examples, strict=True)
    jobs = map(Job, sources)
    predictions = list(model.predict(jobs, counts, seed, batch_size, options, show_progress=True, total=len(sources)))
    rows = [
        {
            "source": source,
            "reference": reference if config.data.source else "",
            "prediction": text,
            "unfinished": unfinished,
        }
        for source, reference, (text, unfinished) in zip(sources, references, predictions, strict=True)
    ]
    if hosts.is_writer():
        for outdated in ("results.json", "report.html"):
            (folder / outdated).unlink(missing_ok=True)
        with atomic_text(folder / "predictions.jsonl") as file:
            file.writelines(map(json_line, rows))
    replays = [replay.frames for replay in model.replays(map(Job, sources[: config.eval.replays]), seed, options)]
    if not hosts.is_writer():
        return None

    texts = [prediction.text for prediction in predictions]
    if config.data.source:
        results = overlap.score(texts, references, config.eval.rouge_l, config.eval.meteor)
    else:
        results = _fluency(model, data.judge, texts, references)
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
    write_json(folder / "results.json", results)
    run = model.folder or folder
    logs = read_log(run / METRICS), read_log(run / VALIDATION)
    write_report(folder / "report.html", run.absolute().name, results, rows, replays, logs, dict(flatten(config)))
    model.results = results
    return Evaluation(results, rows)


def _fluency(model: Model, judge: Judge | None, samples: Sequence[str], real: Sequence[str]) -> dict[str, Any]:
    # Real text as the model would have to write it: within its room, and lower-cased if its tokenizer does that.
    encoded = Encoder(model.config.data, model.tokenizer).targets(real)
    real = [model.tokenizer.decode(pieces[0]) if pieces else "" for pieces in encoded]
    own = model.tokenizer.encode(samples), model.tokenizer.encode(real)
    if judge is None:
        return fluency.score(*own, "the model", None)
    return fluency.score(judge.tokenizer.encode(samples), judge.tokenizer.encode(real), judge.name, judge.nll, own)
