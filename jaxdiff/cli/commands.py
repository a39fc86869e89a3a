"""What each mode of the command line does."""

import dataclasses
import functools
import logging
import os
import socket
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import jax

from jaxdiff.cli import file_modes, serve
from jaxdiff.cli.file_modes import Flags
from jaxdiff.cli.process import share_freed_memory, tune_process
from jaxdiff.cli.results_folder import results_folder
from jaxdiff.cli.writers import STANDARD_OUTPUT
from jaxdiff.config import files, resolution
from jaxdiff.data import locations
from jaxdiff.data.chat_templates import checked_variables
from jaxdiff.distributed import hardware, hosts, sharding
from jaxdiff.errors import UserError, first_line, require, require_no_typo
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.methods import METHODS
from jaxdiff.model import Model, load
from jaxdiff.networks import NETWORKS
from jaxdiff.planning.plan import plan
from jaxdiff.report import terminal
from jaxdiff.sampling.base import SAMPLERS
from jaxdiff.settings import Settings
from jaxdiff.storage.lengths import longest_source
from jaxdiff.storage.ownership import Owner
from jaxdiff.training.profiling import profile
from jaxdiff.training.run_settings import origins, settle
from jaxdiff.training.runs import train_and_score
from jaxdiff.utils.files import write_json
from jaxdiff.utils.limits import check_limit

log = logging.getLogger(__name__)

_MAY_CHANGE_IN_A_MODEL = (
    "data.eval",
    "data.test",
    "data.source",
    "data.target",
    "data.max_source_len",
    "data.cut_sources",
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
    if args.mode == "config":
        terminal.show_settings(origins(args.config, args.workdir, overrides))
        return
    tune_process()
    if args.mode in ("train", "serve", "chat"):
        share_freed_memory()
    if args.coordinator:
        hosts.connect(args.coordinator, args.num_processes, args.process_id)
    if not hosts.is_writer():
        logging.getLogger("jaxdiff").setLevel(logging.ERROR)
    hardware.check_not_on_cpu_by_mistake()
    log.info("Devices: %s.", sharding.describe())
    try:
        if args.mode == "train":
            settings, folder = settle(args.config, args.workdir, overrides)
            _show(train_and_score(settings, folder)[1], folder)
        elif args.mode == "profile":
            _profile(args, *settle(args.config, args.workdir, overrides))
        else:
            modes: dict[str, Callable[[Namespace, Model, Flags], None]] = {
                "generate": file_modes.generate,
                "infill": file_modes.generate,
                "eval": functools.partial(_eval, overrides),
                "score": file_modes.score,
                "replay": file_modes.replay,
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
    """Refuses an --input that names no file. Giving a text in its place is a common mistake."""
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
    """Refuses an option that is a typo of a flag. Any other is left for the sampler to refuse."""
    known = [*vars(args), "prefix", "num_return_sequences", *model.settings.sample.keys()]
    known += file_modes.CHAT_OPTIONS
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
    model = load(args.model, args.checkpoint, drafter=args.drafter, max_memory=args.max_memory)
    is_built_in = (
        model.settings.method_name in METHODS.built_in
        and model.loaded.metadata.network_spec.kind in NETWORKS.built_in
    )
    require(
        not (args.config and is_built_in and samplers == SAMPLERS),
        f"--config does not apply to --mode={args.mode} here: the model has its own settings, and "
        "the file registers no method, network or sampler for it.",
    )
    # The saved encoding and format are those of the run's own files.
    of_the_input = {"data.encoding": "utf-8", "data.format": ""} if args.input else {}
    source = overrides.get("data.source", model.settings.data.source)
    may_lose_it = args.mode == "score" and model.loaded.metadata.task.continues_source
    require(
        may_lose_it or bool(source) == bool(model.settings.data.source),
        "A trained model cannot gain or lose its data.source.",
    )
    longest = longest_source(model.loaded.metadata)
    cuts = {"data.cut_sources": True} if "data.max_source_len" in overrides else {}
    settings = resolution.changed(model.settings, of_the_input | cuts | overrides)
    require(
        settings.data.max_source_len <= longest,
        f"This model reads {longest} tokens, so data.max_source_len cannot be raised above that.",
    )
    return Model(model.loaded.with_settings(settings), model.results)


def _export(args: Namespace, model: Model, options: Flags) -> None:
    require(
        args.output != STANDARD_OUTPUT, "An export is a folder, and cannot go to standard output."
    )
    model = Model(_with_defaults(model, options, is_stored=True), model.results)
    model.export(args.output, push_to_hub=args.push_to_hub)


def _serve(listener: socket.socket, args: Namespace, model: Model, options: Flags) -> None:
    serve.serve(args, _with_defaults(model, options), listener)


def _chat(args: Namespace, model: Model, options: Flags) -> None:
    serve.chat(args, _with_defaults(model, options))


def _with_defaults(model: Model, options: Flags, is_stored: bool = False) -> LoadedModel:
    """Returns the model with these options as its own. What `is_stored` holds no code."""
    config = model.loaded.configure(options=options)  # It refuses a wrong flag by its own name.
    variables = checked_variables(options.pop("chat_template_kwargs", ""))
    tokenizer = model.tokenizer.with_template_variables(variables)
    loaded = dataclasses.replace(
        model.loaded, metadata=model.loaded.metadata._replace(tokenizer=tokenizer)
    )
    if options.get("sampler") in SAMPLERS and not is_stored:
        require("stop" not in options and "chat" not in options, "Send stop and chat in a request.")
        return dataclasses.replace(loaded, own_sampler=config.sampler)
    changes = {f"sample.{key}": value for key, value in options.items()}
    return loaded.with_settings(resolution.changed(model.settings, changes))


def _eval(overrides: Flags, args: Namespace, model: Model, options: Flags) -> None:
    require(
        args.output != STANDARD_OUTPUT,
        "--mode=eval writes several files, so --output must be a folder.",
    )
    config = model.loaded.configure(args.seed, args.batch_size, options)
    data = eval_set(
        model.settings.data, model.settings.eval, args.input, trained=model.loaded.folder
    )
    owner = Owner.of(model.settings, model.loaded.folder, [args.input])
    folder = owner.results(results_folder(args, overrides | options, model.loaded, data))
    _show(evaluate(model.loaded, data, folder, config), folder)


def _show(evaluation: Evaluation | None, folder: Path) -> None:
    if evaluation:
        terminal.show_results(*evaluation)
        terminal.say(f"Wrote results.json, predictions.jsonl and report.html in {folder}.")
