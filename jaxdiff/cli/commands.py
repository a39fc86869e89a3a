"""What each mode of the command line does."""

import dataclasses
import functools
import itertools
import logging
import os
import socket
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxdiff.cli import serve
from jaxdiff.cli.process import share_freed_memory, tune_process
from jaxdiff.cli.results_folder import results_folder
from jaxdiff.cli.writers import STANDARD_OUTPUT, Record, fitting, write_records
from jaxdiff.config import files, resolution
from jaxdiff.data import in_memory, locations
from jaxdiff.data.examples import Reading, Row, is_plain_text, read_lines
from jaxdiff.distributed import hardware, hosts, sharding
from jaxdiff.errors import UserError, first_line, require, require_no_typo
from jaxdiff.evaluation import perplexity
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.inference import likelihood
from jaxdiff.inference.engine import Engine
from jaxdiff.inference.likelihood import DRAWS, Likelihood
from jaxdiff.inference.requests import Job, edits_sources
from jaxdiff.methods import METHODS
from jaxdiff.model import Model, load, sources_of
from jaxdiff.networks import NETWORKS
from jaxdiff.planning.plan import plan
from jaxdiff.report import terminal
from jaxdiff.sampling.base import SAMPLERS
from jaxdiff.settings import Settings
from jaxdiff.storage.ownership import Claimed, Owner
from jaxdiff.training.profiling import profile
from jaxdiff.training.runs import settle, train_and_score
from jaxdiff.utils.files import write_json
from jaxdiff.utils.limits import check_limit

log = logging.getLogger(__name__)

Flags = dict[str, str]
_MAY_CHANGE_IN_A_MODEL = (
    "data.eval",
    "data.test",
    "data.source",
    "data.target",
    "data.max_source_len",
    "data.encoding",
    "data.format",
    "model.kernels",
    "model.dtype",
)


def run(args: Namespace, overrides: Flags, options: Flags) -> None:
    """Runs `args.mode`. `overrides` are the `--config.KEY` flags, and `options` the sampler's."""
    if args.mode == "plan":
        _plan(args, overrides)
        return
    tune_process()
    if args.mode in ("serve", "chat"):
        share_freed_memory()
    if args.coordinator:
        hosts.connect(args.coordinator, args.num_processes, args.process_id)
    if not hosts.is_writer():
        logging.getLogger("jaxdiff").setLevel(logging.ERROR)
    hardware.check_not_on_cpu_by_mistake()
    log.info("Devices: %s.", sharding.describe())
    try:
        if args.mode in ("train", "profile"):
            command = _train if args.mode == "train" else _profile
            settings, folder = settle(args.config, args.workdir, overrides)
            command(args, settings, folder)
        else:
            modes: dict[str, Callable[[Namespace, Model, Flags], None]] = {
                "generate": _generate,
                "infill": _infill,
                "eval": functools.partial(_eval, overrides),
                "score": _score,
                "replay": _replay,
                "chat": _chat,
                "export": _export,
            }
            if args.mode == "serve":
                modes["serve"] = functools.partial(_serve, serve.listen(args))
            _check_input(args.input)
            model = _load(args, overrides)
            _check_spelling(args, model, options)
            modes[args.mode](args, model, options)
        hosts.wait()
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        is_device_full = _mentions(error, "RESOURCE_EXHAUSTED", "Out of memory")
        if isinstance(error, MemoryError) or is_device_full:
            raise UserError(
                "The device ran out of memory. For training, lower train.microbatch_size, or set "
                "train.rematerialize=true or mesh.fsdp=0. "
                "For generation, lower eval.batch_size (--batch_size)."
            ) from error
        if hosts.several() and _mentions(error, "Gloo", "NCCL", "UNAVAILABLE"):
            raise UserError(
                f"Lost contact with another process. Start them all again. {first_line(error)}"
            ) from error
        raise


def _mentions(error: Exception, *signs: str) -> bool:
    return any(sign in str(error) for sign in signs)


def _train(args: Namespace, settings: Settings, folder: Path) -> None:
    _show(train_and_score(settings, folder)[1], folder)


def _profile(args: Namespace, settings: Settings, folder: Path) -> None:
    repeats = 5 if args.repeats is None else args.repeats
    require(repeats >= 1, "--repeats must be at least 1.")
    check_limit("--repeats", repeats)
    output = Owner.of(settings).report(folder / "profile", "profile.json", key="peak_flops")
    terminal.show_profile(profile(settings, folder, output, repeats))
    terminal.say(f"Wrote profile.json and the traces in {output}.")


def _plan(args: Namespace, overrides: Flags) -> None:
    jax.config.update("jax_platforms", "cpu")  # A GPU that is here stays free.
    settings, folder = settle(args.config, args.workdir, overrides, needs_data=False)
    folder = Owner.of(settings).report(folder, "plan.json", key="fits")
    devices = 1 if args.devices is None else args.devices
    figures = plan(settings, args.accelerator or "h100", devices)
    write_json(folder / "plan.json", figures)
    terminal.show_plan(figures)
    terminal.say(f"Wrote {folder / 'plan.json'}.")


def _check_input(location: str | None) -> None:
    """A text in place of a file's name is a common mistake."""
    if not location or location == locations.STANDARD_INPUT or not locations.is_file(location):
        return
    try:
        if not os.path.exists(location):
            locations.paths(location)
    except (OSError, ValueError) as error:
        raise UserError(
            "--input takes a file, or - for standard input, as in: echo TEXT | jaxdiff --input=-. "
            + first_line(error)[:400]
        ) from error


def _check_spelling(args: Namespace, model: Model, options: Flags) -> None:
    """Whatever is near no flag is left for the sampler to refuse."""
    known = [*vars(args), "prefix", "num_return_sequences", *model.settings.sample.keys()]
    if options.get("sampler") in SAMPLERS:
        known += SAMPLERS[options["sampler"]].defaults()
    for name in options:
        require_no_typo(name, known)


def _load(args: Namespace, overrides: Flags) -> Model:
    for key in overrides:
        require(
            key.startswith(("sample.", "eval.")) or key in _MAY_CHANGE_IN_A_MODEL,
            f"--config.{key} cannot be changed in a trained model.",
        )
    samplers = dict(SAMPLERS)
    if args.config:  # for the methods, networks and samplers that it registers
        files.run_file(args.config)
    model = load(args.model, args.checkpoint, drafter=args.drafter)
    is_built_in = (
        model.settings.method_name in METHODS.built_in
        and model.engine.metadata.network_spec.kind in NETWORKS.built_in
    )
    require(
        not (args.config and is_built_in and samplers == SAMPLERS),
        f"--config does not apply to --mode={args.mode} here: the model has its own settings, and "
        "the file registers no method, network or sampler for it.",
    )
    # The saved encoding and format are those of the run's own files.
    of_the_input = {"data.encoding": "utf-8", "data.format": ""} if args.input else {}
    source = overrides.get("data.source", model.settings.data.source)
    may_lose_it = args.mode == "score" and model.engine.metadata.task.continues_source
    require(
        may_lose_it or bool(source) == bool(model.settings.data.source),
        "A trained model cannot gain or lose its data.source.",
    )
    longest = model.settings.data.max_source_len
    settings = resolution.changed(model.settings, of_the_input | overrides)
    require(
        settings.data.max_source_len <= longest,
        f"This model's data.max_source_len can be lowered, but not raised above {longest}.",
    )
    return Model(model.engine.with_settings(settings), model.results)


def _lines(args: Namespace, model: Model, target: str = "") -> Iterator[Row]:
    """The input's rows and blank lines, or without a source an empty row for each sample."""
    data = model.settings.data
    is_unprompted = args.num_samples and not args.input and model.engine.needs_no_prompt
    if not target and (is_unprompted or not data.source):
        require(
            not args.input, "This model takes no source: give it --num_samples, and no --input."
        )
        return (Row(text, ("",)) for text in sources_of(model.engine, None, args.num_samples))
    require(
        args.input and args.num_samples is None,
        "This model needs sources: give it --input=FILE, and no --num_samples.",
    )
    reading = Reading.of(data)._replace(target=target)
    if target and _has_plain_drafts(args, model):
        reading = reading._replace(source="")
    return read_lines(args.input, reading)


def _has_plain_drafts(args: Namespace, model: Model) -> bool:
    """Whether the input has whole texts with gaps, for a model that could also take prompts."""
    may_have = model.engine.fills_plain_text and args.input
    return bool(may_have) and is_plain_text(args.input, Reading.of(model.settings.data))


def _generate(args: Namespace, model: Model, options: Flags) -> None:
    job = _source_job(options.pop("prefix", ""))
    _write_predictions(args, model, options, _lines(args, model), job)


def _source_job(prefix: str) -> Callable[[Row], Job]:
    """Returns the function that makes a row's job."""
    [prefix] = in_memory.each(prefix, "Prefix", in_memory.text_of)
    return lambda row: Job(row.source, prefix=prefix)


def _replay(args: Namespace, model: Model, options: Flags) -> None:
    """The input of an insertion model without a source can only be drafts."""
    reads_drafts = model.settings.method.needs.infills and not model.settings.data.source
    fills_gaps = bool(args.keywords or args.tokens is not None or (args.input and reads_drafts))
    if fills_gaps:
        rows = _lines(args, model, "{draft}")
        if _has_plain_drafts(args, model):
            options.setdefault("chat", "false")
        jobs = (_draft_job(args, row) for row in rows if not row.is_blank)
    else:
        job_of = _source_job(options.pop("prefix", ""))
        jobs = (job_of(row) for row in _lines(args, model) if not row.is_blank)
    config = model.engine.configure_afresh(args.seed, None, options, fills_gaps=fills_gaps)
    replayed, echoed = itertools.tee(jobs)
    for replay, job in zip(model.engine.replays(replayed, config), echoed, strict=True):
        terminal.show_replay(job.source, job.draft, replay.frames)


def _export(args: Namespace, model: Model, options: Flags) -> None:
    require(
        args.output != STANDARD_OUTPUT, "An export is a folder, and cannot go to standard output."
    )
    model = Model(_with_defaults(model, options), model.results)
    model.export(args.output, push_to_hub=args.push_to_hub)


def _serve(listener: socket.socket, args: Namespace, model: Model, options: Flags) -> None:
    serve.serve(args, _with_defaults(model, options), listener)


def _chat(args: Namespace, model: Model, options: Flags) -> None:
    serve.chat(args, _with_defaults(model, options))


def _with_defaults(model: Model, options: Flags) -> Engine:
    """Returns the model's engine, with these options as its own."""
    model.engine.configure(options=options)  # to refuse a wrong flag by its own name
    settings = resolution.changed(model.settings, {f"sample.{k}": x for k, x in options.items()})
    return model.engine.with_settings(settings)


def _infill(args: Namespace, model: Model, options: Flags) -> None:
    job = functools.partial(_draft_job, args)
    if _has_plain_drafts(args, model):
        options.setdefault("chat", "false")
    _write_predictions(args, model, options, _lines(args, model, "{draft}"), job)


def _draft_job(args: Namespace, row: Row) -> Job:
    draft = " ".join(row.references)  # There are several if the keywords come as a list.
    return Job(row.source, draft.split() if args.keywords else draft, args.tokens)


def _output_file(args: Namespace, model: Model) -> Claimed:
    if args.output == STANDARD_OUTPUT:
        return Claimed(Path(STANDARD_OUTPUT))
    return Owner.of(model.settings, model.engine.folder, [args.input]).file(Path(args.output))


def _score(args: Namespace, model: Model, options: Flags) -> None:
    """Each reference of each row. The summary goes to the log, and the rows to any --output."""
    config = model.engine.configure(options={"chat": options.pop("chat", True)})
    for name in options:
        raise UserError(f"--{name} is an option of a sampler, and --mode=score uses none.")
    draws = DRAWS if args.draws is None else args.draws
    scorer = likelihood.scorer(model.engine, args.seed, args.batch_size, draws)
    output = args.output and _output_file(args, model)
    data = model.settings.data
    may_be_plain = model.engine.metadata.task.continues_source and not locations.is_pipe(args.input)
    if may_be_plain and is_plain_text(args.input, Reading.of(data)):
        data = dataclasses.replace(data, source="")
    encoder = model.engine.encoder(config.use_template)
    lines: Iterable[Row] = read_lines(args.input, Reading.of(data))
    rows = (row for row in (fitting(output, lines) if output else lines) if not row.is_blank)
    texts, echoed = itertools.tee((row, target) for row in rows for target in row.references)
    pairs = (
        likelihood.encode_pair(
            model.engine.metadata.task,
            encoder,
            f"The target at line {row.line} of {row.file or args.input}",
            row.source if data.source else None,
            target,
        )
        for row, target in texts
    )
    columns = [*(["source"] if data.source else []), "target", *Likelihood._fields, "line"]
    columns += ["file"] if locations.may_be_several(args.input) else []
    scores = []

    def records() -> Iterator[Record]:
        for score, (row, target) in zip(scorer(pairs), echoed, strict=True):
            scores.append(score)
            values = row._asdict() | score._asdict() | {"target": target}
            yield {name: values[name] for name in columns}

    if output and hosts.is_writer():
        write_records(output, columns, records())
    else:
        deque(records(), maxlen=0)
    for remark in encoder.remarks():
        log.warning(remark)
    require(scores, f"{args.input} has no rows to score.")
    log.info(perplexity.in_words(scores))


def _write_predictions(
    args: Namespace, model: Model, options: Flags, lines: Iterable[Row], job: Callable[[Row], Job]
) -> None:
    output = _output_file(args, model)
    asked: Any = options.pop("num_return_sequences", None)
    config = model.engine.configure_afresh(
        args.seed, args.batch_size, options, asked, args.mode == "infill"
    )
    sequences = config.sequences
    lines, echoed = itertools.tee(fitting(output, lines))
    jobs = (job(row) for row in lines if not row.is_blank)
    predictions = model.engine.generate(jobs, config, show_progress=True, total=args.num_samples)
    columns = ["source", *(["draft"] if args.mode == "infill" else []), "prediction", "unfinished"]
    if args.input:
        columns += ["line", "file"] if locations.may_be_several(args.input) else ["line"]
    columns += ["passes", "finish_reason", *["edits"] * edits_sources(model.engine.metadata)]
    blank = Counter[bool]()

    def records() -> Iterator[Record | None]:
        for row in echoed:
            blank[row.is_blank] += 1
            if row.is_blank:
                yield None
                continue
            for prediction in itertools.islice(predictions, sequences):
                values = row._asdict() | {
                    "draft": job(row).draft,
                    "prediction": str(prediction),
                    "unfinished": prediction.unfinished,
                    "passes": prediction.passes,
                    "finish_reason": prediction.finish_reason,
                    "edits": prediction.edits,
                }
                yield {name: values[name] for name in columns}
        deque(predictions, maxlen=0)  # Its remarks come at its end.

    if not hosts.is_writer():
        deque(records(), maxlen=0)
        return
    write_records(output, columns, records())
    if blank[True]:
        log.warning("%d blank lines were skipped.", blank[True])
    if args.input and not blank[False]:
        log.warning("The input %s has no rows, so the output is empty.", args.input)
    log.info("Wrote %d outputs to %s.", blank[False] * sequences, output)


def _eval(overrides: Flags, args: Namespace, model: Model, options: Flags) -> None:
    require(
        args.output != STANDARD_OUTPUT,
        "--mode=eval writes several files, so --output must be a folder.",
    )
    config = model.engine.configure(args.seed, args.batch_size, options)
    data = eval_set(
        model.settings.data, model.settings.eval, args.input, trained=model.engine.folder
    )
    owner = Owner.of(model.settings, model.engine.folder, [args.input])
    folder = owner.results(results_folder(args, overrides | options, model.engine, data))
    _show(evaluate(model.engine, data, folder, config), folder)


def _show(evaluation: Evaluation | None, folder: Path) -> None:
    if evaluation:
        terminal.show_results(*evaluation)
        terminal.say(f"Wrote results.json, predictions.jsonl and report.html in {folder}.")
