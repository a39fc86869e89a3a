"""Scores a model on held-out data: against references if it takes a source, else under a judge."""

import dataclasses
import functools
import itertools
import logging
import math
import os
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from jaxdiff.config import flatten
from jaxdiff.data import in_memory, seen
from jaxdiff.data.corpus import held_out_rows
from jaxdiff.data.examples import Reading, Row, read_rows
from jaxdiff.data.infilling import GAP
from jaxdiff.distributed import hosts
from jaxdiff.errors import require
from jaxdiff.evaluation import edit_scores, fluency, infilling, overlap, perplexity
from jaxdiff.evaluation.bootstrap import Score, as_results, estimate
from jaxdiff.evaluation.judge import Judge
from jaxdiff.evaluation.repetition import doubled_words
from jaxdiff.inference import generation
from jaxdiff.inference.loaded_model import GenerationConfig, LoadedModel
from jaxdiff.inference.requests import Job, Refusal
from jaxdiff.inference.results import Result
from jaxdiff.report.page import write_report
from jaxdiff.settings import DataSettings, EvalSettings
from jaxdiff.storage.ownership import (
    HELD_OUT,
    METRICS,
    TIMING,
    TRAINED_ROWS,
    UNSCORED,
    VALIDATION,
    Claimed,
)
from jaxdiff.storage.workdir import HELD_OUT_OF
from jaxdiff.utils.files import atomic, json_line, read_log, write_json

log = logging.getLogger(__name__)


class EvalSet(NamedTuple):
    """The rows to score. Only the first host has a judge, and only for a model with no source."""

    name: str
    rows: list[Row]
    judge: Judge | None


class Question(NamedTuple):
    """A job, with the row that it came from and the task that it is scored under."""

    job: Job
    row: Row
    task: str = "generate"
    exercise: infilling.Exercise | None = None


class Evaluation(NamedTuple):
    """What results.json and predictions.jsonl hold."""

    results: dict[str, Any]
    rows: list[dict[str, Any]]


class _Outputs(NamedTuple):
    questions: list[Question]
    predictions: list[Result]
    counts: Counter[str]
    lost: list[str]  # of each source, to its maximum length
    cuts: list[str]  # the remarks on that


def eval_set(
    data: DataSettings,
    scoring: EvalSettings,
    location: str | None = None,
    trained: Path | None = None,
) -> EvalSet:
    """Returns the first `eval.max_examples` rows of `location`.

    Without one, they are those of data.test, data.eval or the held-out rows. A run that is already
    `trained` keeps the held-out rows in its workdir, since its training file may have changed
    since.
    """
    location = location or data.test or data.eval
    if location:
        rows: Iterable[Row] = read_rows(location, Reading.of(data))
    elif trained:
        require(
            (trained / HELD_OUT).exists(),
            "This model brings no rows to score: give it --input=FILE.",
        )
        rows = read_rows(str(trained / HELD_OUT), Reading(data.source and "source", "target"))
    else:
        rows = held_out_rows(data)
    return _set_of(location or HELD_OUT_OF + data.train, rows, data, scoring)


def _set_of(name: str, rows: Iterable[Row], data: DataSettings, scoring: EvalSettings) -> EvalSet:
    limit = scoring.max_examples
    if data.source and (scoring.group_by_source or scoring.glge):
        rows = _grouped(rows, limit, ignore_case=scoring.glge)
    usable = (row for row in rows if data.source or row.has_target)
    examples = list(itertools.islice(usable, limit or None))
    require(examples, f"{name.removeprefix(HELD_OUT_OF)} has no rows to score.")
    if len(examples) == limit:
        log.info(
            "Only the first %d rows are scored; --config.eval.max_examples=0 takes them all.", limit
        )
    needs_judge = scoring.judge and not data.source and hosts.is_writer()
    judge = Judge(scoring.judge) if needs_judge else None
    return EvalSet(name, examples, judge)


def _grouped(rows: Iterable[Row], limit: int, ignore_case: bool) -> Iterable[Row]:
    """Returns the first `limit` sources, each with the references of all the rows that have it."""
    groups: dict[str, Row] = {}
    for row in rows:
        key = row.source.strip().lower() if ignore_case else row.source
        if key in groups:
            texts = [text for text in groups[key].references + row.references if text.strip()]
            groups[key] = groups[key]._replace(references=tuple(texts) or ("",))
        elif not limit or len(groups) < limit:
            groups[key] = row
    return groups.values()


def evaluate(
    model: LoadedModel, data: EvalSet, folder: Claimed, config: GenerationConfig
) -> Evaluation | None:
    """Generates for the rows, scores the texts, and writes the results in `folder`.

    predictions.jsonl comes before results.json, so that a scorer's failure does not cost the text.
    Every host generates, and only the first one scores: the others return None.
    """
    outputs = _generate(model, data, config)
    records = list(map(_record, outputs.questions, outputs.predictions, outputs.lost))
    if hosts.is_writer():
        _write_predictions(folder, records)
    answered = itertools.takewhile(
        lambda text: text.finish_reason not in get_args(Refusal), outputs.predictions
    )
    shown = min(model.settings.eval.replays, len(list(answered)))
    jobs = [question.job for question in outputs.questions[:shown]]
    replays = [replay.frames for replay in generation.replays(model, jobs, config)]
    run = model.folder or folder
    results = _results(model, data, outputs, config)
    if not hosts.is_writer():
        return None
    seconds = statistics.mean(prediction.seconds for prediction in outputs.predictions)
    write_json(folder / TIMING, {"seconds_per_text": seconds})
    write_json(folder / "results.json", results)
    (folder / UNSCORED).unlink()
    values = dict(flatten(model.settings.to_dict()))
    logs = read_log(run / METRICS), read_log(run / VALIDATION)
    cuts = {"In training": model.metadata.cuts, "In these rows": outputs.cuts}
    name = run.absolute().name
    write_report(folder / "report.html", name, results, records, replays, logs, values, cuts)
    return Evaluation(results, records)


def scores_of(model: LoadedModel, rows: Any, config: GenerationConfig) -> dict[str, Any]:
    """Returns what results.json would hold, for all of some rows in memory or in a file."""
    settings = model.settings
    scoring = dataclasses.replace(settings.eval, max_examples=0)
    # The saved encoding and format are those of the run's own files.
    reading = Reading(settings.data.source, settings.data.target)
    if isinstance(rows, str | os.PathLike):
        name = os.fspath(rows)
        found = read_rows(name, reading)
    else:
        name = "data"
        read = functools.partial(in_memory.row_of, reading)
        found = in_memory.each(in_memory.records(rows, name), "Row", read)
    data = _set_of(name, found, settings.data, scoring)
    return _results(model, data, _generate(model, data, config), config)


def _generate(model: LoadedModel, data: EvalSet, config: GenerationConfig) -> _Outputs:
    counts = Counter[str]()
    questions = list(_questions(model, data.rows))
    jobs = [question.job for question in questions]
    written = generation.generate(
        model, jobs, config, counts=counts, timed=True, show_progress=True, total=len(jobs)
    )
    predictions = list(written)
    encoder = model.encoder(config)
    sources = [job.source for job in jobs]
    lost = encoder.lost(sources) if counts["truncated_sources"] else [""] * len(jobs)
    return _Outputs(questions, predictions, counts, lost, encoder.cuts())


def _results(
    model: LoadedModel, data: EvalSet, outputs: _Outputs, config: GenerationConfig
) -> dict[str, Any]:
    """Returns the contents of results.json. Other hosts only help with the likelihood."""
    settings = model.settings
    likelihood = perplexity.score(model, data.rows, config)
    if not hosts.is_writer():
        return {}
    texts = outputs.predictions
    training = read_log(model.folder / METRICS) if model.folder else []
    so_far = [line for line in training if line["step"] <= model.step]
    scores = _scores(model, data, outputs.questions, texts) | likelihood
    if settings.data.source and (settings.eval.edits or settings.method.needs.edits):
        sources = [row.source for row in data.rows]
        scores |= edit_scores.score(sources, texts, [row.references for row in data.rows])
    scores["doubled_words"] = doubled_words(texts)
    scores["passes"] = estimate("mean passes of the decoder for a text", [x.passes for x in texts])
    facts = {
        "examples": len(data.rows),
        **_trained_on(model, data.rows),
        "empty": sum(not text.strip() for text in texts),
        "tokens_per_pass": tokens_per_pass(outputs.predictions),
        **outputs.counts,
        **({"diverged": True} if has_diverged(so_far, model.tokenizer.vocabulary.size) else {}),
        "data": data.name,
        "method": settings.method_name,
        "step": model.step,
        "weights": model.fingerprint,
        "seed": config.seed,
        "sampler": config.sampler.algorithm,
        "sample": config.options,
    }
    return as_results(scores) | facts


def _trained_on(model: LoadedModel, rows: Sequence[Row]) -> dict[str, int]:
    """Counts the rows that are in the training data too. Only a workdir knows that data."""
    if not (model.folder and (model.folder / TRAINED_ROWS).exists()):
        return {}
    return {"trained_on": seen.count(rows, model.folder / TRAINED_ROWS)}


def tokens_per_pass(predictions: Sequence[Result]) -> float:
    """Returns Σ tokens / Σ passes, with the end tokens: 1 for plain left-to-right decoding."""
    passes = sum(prediction.passes for prediction in predictions)
    tokens = sum(len(each.tokens) + (not each.unfinished) for each in predictions)
    return tokens / max(passes, 1)


def has_diverged(lines: Sequence[Mapping[str, float]], vocabulary: int) -> bool:
    """Returns whether the loss ended far above both its start and that of random guesses."""
    if not lines:
        return False
    initial = lines[0].get("initial_loss", lines[0]["loss"])
    final = statistics.median(line["loss"] for line in lines[-5:])
    return final > 3 * max(initial, math.log(vocabulary))


def _questions(model: LoadedModel, rows: Sequence[Row]) -> Iterator[Question]:
    """Yields a question for each row, and under `eval.infill` its two drafts before that."""
    settings = model.settings
    infills = settings.eval.infill and settings.method.needs.infills and not settings.data.source
    for number, row in enumerate(rows):
        if infills:
            text = row.references[0]
            if item := infilling.exercise(model.tokenizer, settings.data.room, number, text):
                original = Row("", (item.original,))
                yield Question(Job(draft=item.with_span(GAP)), original, "gaps", item)
                yield Question(Job(draft=item.keywords), original, "keywords", item)
        # A sample of a model with no source answers no row, and so has no reference.
        yield Question(Job(row.source), row if settings.data.source else Row("", ("",)))


def _record(question: Question, prediction: Result, lost: str) -> dict[str, Any]:
    references = question.row.references
    draft = question.job.draft
    return {
        "source": question.row.source,
        **({"cut": lost} if lost else {}),
        **({} if draft is None else {"draft": draft}),
        "reference": references[0],
        **({"references": references} if len(references) > 1 else {}),
        "prediction": str(prediction),
        "unfinished": prediction.unfinished,
        "passes": prediction.passes,
        "finish_reason": prediction.finish_reason,
        **({} if prediction.edits is None else {"edits": prediction.edits}),
    }


def _write_predictions(folder: Claimed, records: Iterable[dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNSCORED).touch()
    for outdated in ("results.json", "report.html"):
        (folder / outdated).unlink(missing_ok=True)
    with atomic(folder / "predictions.jsonl") as file:
        file.writelines(map(json_line, records))


def _scores(
    model: LoadedModel, data: EvalSet, questions: Sequence[Question], texts: Sequence[str]
) -> dict[str, Score]:
    scoring = model.settings.eval
    references = [row.references for row in data.rows]
    if not model.settings.data.source:
        by_task = defaultdict(list)
        for question, text in zip(questions, texts, strict=True):
            by_task[question.task].append(text)
        scores = _fluency(model, data.judge, by_task["generate"], [real for real, *_ in references])
        exercises = [q.exercise for q in questions if q.exercise and q.task == "gaps"]
        if exercises:
            nll = functools.partial(nll_under, data.judge)
            scores |= infilling.score_gaps(exercises, by_task["gaps"], nll)
            scores |= infilling.score_keywords(exercises, by_task["keywords"], nll)
        elif scoring.infill:
            scores["gaps_nll"] = Score("not computed: no text has words to cut")
        return scores
    rouge_l = "coco" if scoring.glge else scoring.rouge_l
    return overlap.score(
        texts, references, rouge_l, scoring.meteor, scoring.language, treebank=scoring.glge
    )


def nll_under(judge: Judge | None, texts: Sequence[str]) -> Score:
    """Returns the texts' NLL, or why there is none."""
    if judge is None:
        return fluency.nll_score([], "", None)
    return fluency.nll_score(judge.tokenizer.encode(texts), judge.name, judge.nll)


def _fluency(
    model: LoadedModel, judge: Judge | None, samples: Sequence[str], real: Sequence[str]
) -> dict[str, Score]:
    # Real text as the model would have to write it: within its maximum length, and lower-cased if
    # its tokenizer does that.
    encoded = model.encoder().targets(real)
    real = [model.tokenizer.decode(pieces[0]) if pieces else "" for pieces in encoded]
    own = model.tokenizer.encode(samples), model.tokenizer.encode(real)
    if judge is None:
        return fluency.score(*own, "the model", None)
    return fluency.score(
        judge.tokenizer.encode(samples), judge.tokenizer.encode(real), judge.name, judge.nll, own
    )
