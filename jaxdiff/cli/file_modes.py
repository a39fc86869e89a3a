"""The modes that take the rows of a file: `generate`, `infill`, `score` and `replay`."""

import contextlib
import functools
import itertools
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdiff.cli import batch_jobs
from jaxdiff.cli.batch_jobs import BatchJob, Results
from jaxdiff.cli.writers import STANDARD_OUTPUT, Record
from jaxdiff.data import in_memory, locations
from jaxdiff.data.examples import Reading, Row, is_plain_text, read_lines
from jaxdiff.distributed import hosts
from jaxdiff.errors import UserError, require
from jaxdiff.evaluation import perplexity
from jaxdiff.inference import generation, likelihood
from jaxdiff.inference.likelihood import DRAWS, Likelihood
from jaxdiff.inference.requests import Job
from jaxdiff.model import Model, sources_of
from jaxdiff.report import terminal
from jaxdiff.storage.lengths import widest_task
from jaxdiff.storage.ownership import Claimed, Owner

log = logging.getLogger(__name__)

Flags = dict[str, str]
CHAT_OPTIONS = {"chat", "chat_template_kwargs"}


def generate(args: Namespace, model: Model, options: Flags) -> None:
    """Writes texts for each source, or under `--mode=infill` completes each draft."""
    fills_gaps = args.mode == "infill"
    reading = _reading(args, model, options, fills_gaps)
    settings = _settings_of(args, model, options)
    job_of = _job_maker(args, options, fills_gaps)
    lines = _lines(args, model, reading)
    asked: Any = options.pop("num_return_sequences", None)
    config = model.loaded.configure_afresh(args.seed, args.batch_size, options, asked, fills_gaps)

    def work(done: np.ndarray) -> Iterator[tuple[int, Record]]:
        is_done = np.all(done.reshape(-1, config.sequences), axis=1).__getitem__
        seeded = config._replace(seed=job.seed(config.seed))
        jobs = map(job_of, job.rows.examples())
        for place, text in generation.generate_unordered(model.loaded, jobs, seeded, is_done):
            yield place, {"prediction": str(text)} | {name: getattr(text, name) for name in facts}

    def with_drafts(results: Results) -> Results:
        return ((row, result and result | {"draft": job_of(row).draft}) for row, result in results)

    facts: dict[str, type] = {"unfinished": bool, "passes": int, "finish_reason": str}
    facts |= {"edits": str} if model.loaded.prompt_format.edits else {}
    facts |= {"source_cut": bool} if reading.source and args.input else {}
    columns: dict[str, type] = dict.fromkeys(["source", *["draft"] * fills_gaps, "prediction"], str)
    columns |= {"unfinished": bool, **_place_columns(args), **facts}
    with _opened(args, model, reading, lines, settings) as job:
        job.write(columns, with_drafts(job.results("Generating", lambda _: config.sequences, work)))
    rows = job.rows.lines - job.rows.blank_lines
    if job.rows.blank_lines:
        log.warning("%d blank lines were skipped.", job.rows.blank_lines)
    if args.input and not rows:
        log.warning("The input %s has no rows, so the output is empty.", args.input)
    log.info("Wrote %d outputs to %s.", rows * config.sequences, job.output)


def score(args: Namespace, model: Model, options: Flags) -> None:
    """Scores each reference of each row. The summary goes to the log, and the rows to --output."""
    settings = _settings_of(args, model, options)
    of_a_chat = {key: options.pop(key) for key in options.keys() & CHAT_OPTIONS}
    config = model.loaded.configure(options=of_a_chat)
    for name in options:
        raise UserError(f"--{name} is an option of a sampler, and --mode=score uses none.")
    draws = DRAWS if args.draws is None else args.draws
    scorer = likelihood.unordered_scorer(model.loaded, args.seed, args.batch_size, draws)
    task = widest_task(model.loaded.metadata)
    reading = Reading.of(model.settings.data)
    may_be_plain = task.continues_source and not locations.is_pipe(args.input)
    if may_be_plain and is_plain_text(args.input, reading):
        reading = reading._replace(source="")
    encoder = model.loaded.encoder(config)
    scores: list[Likelihood] = []

    def pair(row: Row, target: str) -> likelihood.Pair:
        where = f"The target at line {row.line} of {row.file or args.input}"
        source = row.source if reading.source else None
        return likelihood.encode_pair(task, encoder, where, source, target)

    def work(done: np.ndarray) -> Iterator[tuple[int, Record]]:
        pairs = (pair(row, target) for row in job.rows.examples() for target in row.references)
        return ((place, each._asdict()) for place, each in scorer(pairs, done=done.__getitem__))

    def with_targets(results: Results) -> Results:
        targets = (target for row in job.rows.examples() for target in row.references)
        for row, result in results:
            if result:
                scores.append(Likelihood(**result))
                yield row, result | {"target": next(targets)}

    columns: dict[str, type] = {"source": str} if reading.source else {}
    columns |= {"target": str, **Likelihood.__annotations__, **_place_columns(args)}
    with _opened(args, model, reading, read_lines(args.input, reading), settings) as job:
        require(job.rows.lines > job.rows.blank_lines, f"{args.input} has no rows to score.")
        job.write(columns, with_targets(job.results("Scoring", lambda x: len(x.references), work)))
    for remark in encoder.remarks():
        log.warning(remark)
    if hosts.is_writer():
        log.info(perplexity.in_words(scores))


def replay(args: Namespace, model: Model, options: Flags) -> None:
    """Shows each text's steps. An insertion model without a source can only be given drafts."""
    reads_drafts = model.settings.method.needs.infills and not model.settings.data.source
    fills_gaps = bool(args.keywords or args.tokens is not None or (args.input and reads_drafts))
    job_of = _job_maker(args, options, fills_gaps)
    rows = _lines(args, model, _reading(args, model, options, fills_gaps))
    config = model.loaded.configure_afresh(args.seed, None, options, fills_gaps=fills_gaps)
    replayed, echoed = itertools.tee(job_of(row) for row in rows if not row.is_blank)
    for each, job in zip(generation.replays(model.loaded, replayed, config), echoed, strict=True):
        terminal.show_replay(job.source, job.draft, each.frames)


def _opened(
    args: Namespace, model: Model, reading: Reading, lines: Iterable[Row], settings: str
) -> contextlib.AbstractContextManager[BatchJob]:
    output = args.output and Claimed(Path(args.output))
    if args.output and args.output != STANDARD_OUTPUT:
        output = Owner.of(model.settings, model.loaded.folder, [args.input]).file(output)
    return batch_jobs.opened(lines, reading.columns(), output, settings)


def _settings_of(args: Namespace, model: Model, options: Flags) -> str:
    """Returns all that decides a row's result. A job may resume with another batch size."""
    flags = args.mode, args.seed, args.tokens, args.keywords, args.draws, args.drafter
    own = model.settings.to_dict() | {"eval": None}
    return repr((flags, sorted(options.items()), own, model.loaded.fingerprint))


def _place_columns(args: Namespace) -> dict[str, type]:
    if not args.input:
        return {}
    return {"line": int, "file": str} if locations.may_be_several(args.input) else {"line": int}


def _reading(args: Namespace, model: Model, options: Flags, fills_gaps: bool) -> Reading:
    """Returns how to read the input. Plain texts with gaps have no source, and turn `chat` off."""
    reading = Reading.of(model.settings.data)
    may_be_plain = fills_gaps and model.loaded.prompt_format.fills_plain_text and args.input
    if may_be_plain and is_plain_text(args.input, reading):
        options.setdefault("chat", "false")
        reading = reading._replace(source="")
    return reading._replace(target="{draft}" if fills_gaps else "")


def _lines(args: Namespace, model: Model, reading: Reading) -> Iterator[Row]:
    """Returns the input's rows and blank lines, or without a source an empty row a sample."""
    needs_source = model.loaded.prompt_format.needs_source
    is_unprompted = args.num_samples and not args.input and not needs_source
    if not reading.target and (is_unprompted or not reading.source):
        require(
            not args.input, "This model takes no source: give it --num_samples, and no --input."
        )
        return (Row(text, ("",)) for text in sources_of(model.loaded, None, args.num_samples))
    require(
        args.input and args.num_samples is None,
        "This model needs sources: give it --input=FILE, and no --num_samples.",
    )
    return read_lines(args.input, reading)


def _job_maker(args: Namespace, options: Flags, fills_gaps: bool) -> Callable[[Row], Job]:
    """Returns the function that makes a row's job. It takes any prefix out of the options."""
    if fills_gaps:
        return functools.partial(_draft_job, args)
    [prefix] = in_memory.each(options.pop("prefix", ""), "Prefix", in_memory.text_of)
    return lambda row: Job(row.source, prefix=prefix)


def _draft_job(args: Namespace, row: Row) -> Job:
    draft = " ".join(row.references)  # There are several if the keywords come as a list.
    return Job(row.source, draft.split() if args.keywords else draft, args.tokens)
