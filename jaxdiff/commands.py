"""What each mode of the command line does."""

import itertools
import logging
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import jax

from jaxdiff import config as configs
from jaxdiff import sharding, workdir
from jaxdiff.data.examples import read_examples
from jaxdiff.errors import UserError, require
from jaxdiff.evaluate import Evaluation, eval_set, evaluate
from jaxdiff.files import atomic_text, cache_folder, json_line
from jaxdiff.model import Job, Model, load
from jaxdiff.progress import tracked
from jaxdiff.train import train

log = logging.getLogger(__name__)

Flags = dict[str, str]
_EXAMPLES_SHOWN = 5


def run(args: Namespace, overrides: Flags, options: Flags) -> None:
    if not jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    if "data.eval" in overrides:  # The config's own test set would otherwise be scored in its place.
        overrides = {"data.test": ""} | overrides
    log.info("Devices: %s.", sharding.describe(sharding.make_mesh()))
    try:
        if args.mode == "train":
            _train(args, overrides)
        else:
            command = {"generate": _generate, "infill": _infill, "eval": _eval}[args.mode]
            command(args, _load(args.model, overrides), options)
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            "The device ran out of memory. Lower train.microbatch_size for training, or eval.batch_size "
            "(--batch_size) for generation."
        ) from error


def _train(args: Namespace, overrides: Flags) -> None:
    config, name = configs.load_file(args.config)
    configs.override(config, overrides)
    config = configs.finalize(config)
    data = eval_set(config)  # A fault in it should show before the training, not after.
    folder = Path(args.workdir or f"runs/{name}")
    with workdir.exclusive(folder):
        train(config, folder)
        evaluation = evaluate(load(folder), data, folder, None, None, {})
    _show(evaluation, folder)


def _load(path: str, overrides: Flags) -> Model:
    for key in overrides:
        require(
            key.startswith(("sample.", "eval.")) or key in ("data.eval", "data.test", "data.source", "data.target"),
            f"--config.{key} cannot be changed in a trained model.",
        )
    model = load(path)
    has_source = bool(model.config.data.source)
    configs.override(model.config, overrides)
    require(bool(model.config.data.source) == has_source, "A trained model cannot gain or lose its data.source.")
    configs.check(model.config)
    return model


def _generate(args: Namespace, model: Model, options: Flags) -> None:
    template = model.config.data.source
    require(args.input or not template, "This model needs sources: give it --input=FILE.")
    texts = (example.source for example in read_examples(args.input, template, "")) if args.input else None
    _write_predictions(args, model, options, map(Job, model.sources(texts, args.num_samples)))


def _infill(args: Namespace, model: Model, options: Flags) -> None:
    rows = read_examples(args.input, model.config.data.source, "{draft}")
    jobs = (Job(source, draft.split() if args.keywords else draft, args.tokens) for source, draft in rows)
    _write_predictions(args, model, options, jobs)


def _write_predictions(args: Namespace, model: Model, options: Flags, jobs: Iterable[Job]) -> None:
    output = Path(args.output)
    require(not output.is_dir(), f"--output must be a file, and {output} is a folder.")
    require(not args.input or Path(args.input).resolve() != output.resolve(), "--output would overwrite --input.")
    jobs, echoed = itertools.tee(jobs)
    predictions = tracked(
        model.predict(jobs, Counter(), args.seed, args.batch_size, options), "Generating", args.num_samples
    )
    with atomic_text(output) as file:
        for (text, unfinished), job in zip(predictions, echoed, strict=True):
            draft = {} if job.draft is None else {"draft": job.draft}
            file.write(json_line({"source": job.source, **draft, "prediction": text, "unfinished": unfinished}))
    log.info("Wrote %s.", output)


def _eval(args: Namespace, model: Model, options: Flags) -> None:
    folder = Path(args.output or args.model)
    folder.mkdir(parents=True, exist_ok=True)
    data = eval_set(model.config, args.input, trained=Path(args.model))
    _show(evaluate(model, data, folder, args.seed, args.batch_size, options), folder)


def _show(evaluation: Evaluation, folder: Path) -> None:
    for row in evaluation.rows[:_EXAMPLES_SHOWN]:
        print()
        for name in ("source", "reference", "prediction"):
            if row.get(name) or name == "prediction":
                printable = "".join(character if character.isprintable() else " " for character in row[name])
                print(f"{name:>10}: {textwrap.shorten(printable, 240, placeholder=' ...')}")
    results = evaluation.results
    print(f"\n{results['examples']:,} examples, {results['data']}")
    for name, scorer in results["scorers"].items():
        print(f"{name:>18}: {results[name]:6.2f}  ({scorer})" if name in results else f"{name:>18}: {scorer}")
    print(f"Wrote results.json and predictions.jsonl in {folder}.")
