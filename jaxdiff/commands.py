"""What each mode of the command line does."""

import dataclasses
import itertools
import logging
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterable
from pathlib import Path

import jax
from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff import hardware, hosts, hub, sharding
from jaxdiff.data.examples import read_examples
from jaxdiff.errors import UserError, first_line, require
from jaxdiff.evaluate import Evaluation, eval_set, evaluate
from jaxdiff.files import atomic_text, json_line, write_json
from jaxdiff.model import Job, Model, load
from jaxdiff.planning.plan import plan
from jaxdiff.process import tune_process
from jaxdiff.profiling import profile
from jaxdiff.report import terminal
from jaxdiff.runs import settle, train_and_score

log = logging.getLogger(__name__)

Flags = dict[str, str]
_MAY_CHANGE_IN_A_MODEL = ("data.eval", "data.test", "data.source", "data.target", "model.kernels", "model.dtype")


def run(args: Namespace, overrides: Flags, options: Flags) -> None:
    if args.mode == "plan":
        _plan(args, overrides)
        return
    tune_process()
    if args.coordinator:
        hosts.connect(args.coordinator, args.num_processes, args.process_id)
    if not hosts.is_writer():
        logging.getLogger("jaxdiff").setLevel(logging.ERROR)
    hardware.check_not_on_cpu_by_mistake()
    log.info("Devices: %s.", sharding.describe())
    try:
        if args.mode in ("train", "profile"):
            {"train": _train, "profile": _profile}[args.mode](args, *settle(args.config, args.workdir, overrides))
        else:
            modes = {"generate": _generate, "infill": _infill, "eval": _eval, "replay": _replay, "export": _export}
            modes[args.mode](args, _load(args, overrides), options)
        hosts.wait()
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(
            sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise UserError(
                "The device ran out of memory. For training, lower train.microbatch_size, or set "
                "train.rematerialize=true or mesh.fsdp=0. For generation, lower eval.batch_size (--batch_size)."
            ) from error
        if hosts.several() and any(sign in str(error) for sign in ("Gloo", "NCCL", "UNAVAILABLE")):
            raise UserError(f"Lost contact with another process. Start them all again. {first_line(error)}") from error
        raise


def _train(args: Namespace, config: ConfigDict, folder: Path) -> None:
    _show(train_and_score(config, folder)[1], folder)


def _profile(args: Namespace, config: ConfigDict, folder: Path) -> None:
    repeats = 5 if args.repeats is None else args.repeats
    require(repeats >= 1, "--repeats must be at least 1.")
    terminal.show_profile(profile(config, folder, repeats))
    print(f"Wrote profile.json and the traces in {folder / 'profile'}.")


def _plan(args: Namespace, overrides: Flags) -> None:
    jax.config.update("jax_platforms", "cpu")  # A GPU that is here stays free.
    config, folder = settle(args.config, args.workdir, overrides, needs_data=False)
    figures = plan(config, args.accelerator or "h100", 1 if args.devices is None else args.devices)
    write_json(folder / "plan.json", figures)
    terminal.show_plan(figures)
    print(f"Wrote {folder / 'plan.json'}.")


def _load(args: Namespace, overrides: Flags) -> Model:
    for key in overrides:
        require(
            key.startswith(("sample.", "eval.")) or key in _MAY_CHANGE_IN_A_MODEL,
            f"--config.{key} cannot be changed in a trained model.",
        )
    model = load(args.model, args.checkpoint)
    has_source = bool(model.config.data.source)
    configs.override_by_user(model.config, overrides)
    require(bool(model.config.data.source) == has_source, "A trained model cannot gain or lose its data.source.")
    configs.check(model.config)
    return model


def _jobs(args: Namespace, model: Model) -> Iterable[Job]:
    template = model.config.data.source
    require(args.input or not template, "This model needs sources: give it --input=FILE.")
    texts = (example.source for example in read_examples(args.input, template, "")) if args.input else None
    return map(Job, model.sources(texts, args.num_samples))


def _generate(args: Namespace, model: Model, options: Flags) -> None:
    _write_predictions(args, model, options, _jobs(args, model))


def _replay(args: Namespace, model: Model, options: Flags) -> None:
    jobs, echoed = itertools.tee(_jobs(args, model))
    for replay, job in zip(model.replays(jobs, args.seed, options), echoed, strict=True):
        terminal.show_replay(job.source, replay.frames)


def _export(args: Namespace, model: Model, options: Flags) -> None:
    model.config.sample.update(dataclasses.asdict(configs.make_options(model.config, options)))
    model.export(args.output, push_to_hub=args.push_to_hub)


def _infill(args: Namespace, model: Model, options: Flags) -> None:
    rows = read_examples(args.input, model.config.data.source, "{draft}")
    jobs = (Job(source, draft.split() if args.keywords else draft, args.tokens) for source, draft in rows)
    _write_predictions(args, model, options, jobs)


def _write_predictions(args: Namespace, model: Model, options: Flags, jobs: Iterable[Job]) -> None:
    output = Path(args.output)
    require(not output.is_dir(), f"--output must be a file, and {output} is a folder.")
    require(not args.input or Path(args.input).resolve() != output.resolve(), "--output would overwrite --input.")
    jobs, echoed = itertools.tee(jobs)
    predictions = model.predict(
        jobs, Counter(), args.seed, args.batch_size, options, show_progress=True, total=args.num_samples
    )
    rows = zip(predictions, echoed, strict=True)
    if not hosts.is_writer():
        deque(rows, maxlen=0)
        return
    with atomic_text(output) as file:
        for (text, unfinished), job in rows:
            draft = {} if job.draft is None else {"draft": job.draft}
            file.write(json_line({"source": job.source, **draft, "prediction": text, "unfinished": unfinished}))
    log.info("Wrote %s.", output)


def _eval(args: Namespace, model: Model, options: Flags) -> None:
    require(args.output or Path(args.model).is_dir(), "A model from the Hub needs --output=FOLDER for its results.")
    folder = Path(args.output or args.model)
    data = eval_set(model.config, args.input, trained=model.folder)
    if hub.is_export(folder):
        log.warning("This puts rows of the data in the export %s. --output=FOLDER keeps them out of it.", folder)
    folder.mkdir(parents=True, exist_ok=True)
    _show(evaluate(model, data, folder, args.seed, args.batch_size, options), folder)


def _show(evaluation: Evaluation | None, folder: Path) -> None:
    if evaluation:
        terminal.show_results(*evaluation)
        print(f"Wrote results.json, predictions.jsonl and report.html in {folder}.")
