"""The one trainer: prepares or reopens a workdir, then steps, logs and saves."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from jaxdiff import networks
from jaxdiff.data.corpus import Corpus, training_corpus
from jaxdiff.data.encoding import remarks
from jaxdiff.data.examples import Example
from jaxdiff.distributed import hosts, sharding
from jaxdiff.errors import Stopped, require
from jaxdiff.inference import model_spec as blueprints
from jaxdiff.inference.model_spec import Blueprint
from jaxdiff.model import Job, Model
from jaxdiff.storage import workdir
from jaxdiff.storage.checkpoint import Checkpoints, final_weights, saved_steps
from jaxdiff.storage.ownership import RESULTS, Owner
from jaxdiff.storage.workdir import Description
from jaxdiff.training import preemption
from jaxdiff.training.metric_writer import Journal
from jaxdiff.training.optimizer import learning_rate
from jaxdiff.training.step import Report, State, Stepper, training_mesh
from jaxdiff.training.validation import Validator, row_count
from jaxdiff.types import Task
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

_CPU_CORE_FLOPS = 5e10  # what a training step sustains on one recent x86 core, roughly
_LONG_RUN_HOURS = 2


def train(config: ConfigDict, path: Path) -> None:
    """Trains up to `train.steps`, from the newest checkpoint if there is one. `config` is finalized."""
    mesh = training_mesh(config)
    folder = Owner.of(config).workdir(path)
    require(hosts.share(folder), f"The hosts do not share {folder}. Put --workdir on a file system that all mount.")
    description, corpus = prepare(config, folder)
    require(
        hosts.agree((corpus.digest, saved_steps(folder), config.seed, config.train, config.method, description.spec)),
        "The hosts differ in their settings or their training data.",
    )
    stepper = Stepper(config, Blueprint.of(config, description.task, description.spec, mesh), corpus, mesh)
    validator = Validator(stepper, description.tokenizer) if row_count(config.train) else None
    if hosts.is_writer():
        workdir.write_description(folder, description)
    with Checkpoints(folder, config.train.keep_checkpoints) as checkpoints:
        start, state, notes = _starting_point(stepper, folder, checkpoints)
        with contextlib.closing(Journal(folder, start, notes.get("metrics"))) as journal:

            def save(step: int, state: State, due: bool) -> None:
                params = state[final_weights(config)]
                if validator and due:
                    journal.validated(step, validator(params))
                checkpoints.save(step, state, {"metrics": journal.pending}, journal.validation)
                if validator and due:
                    journal.sampled(step, _samples(Model(description, params, step), validator.examples))

            if start < config.train.steps:
                _warn_if_long(config, stepper.blueprint, corpus, config.train.steps - start)
                for outdated in RESULTS:
                    (folder / outdated).unlink(missing_ok=True)
                _run(stepper, state, start, journal, save)


def _samples(model: Model, examples: list[Example]) -> list[dict[str, str]]:
    shown = examples[: model.config.eval.replays]
    replays = model.replays([Job(source) for source, _ in shown], None, {})
    return [
        {"source": source, "reference": source and target, "prediction": replay.text}
        for (source, target), replay in zip(shown, replays, strict=True)
    ]


def prepare(config: ConfigDict, folder: Path) -> tuple[Description, Corpus]:
    """What the run in `folder` began with, or else a new description."""
    saved = workdir.read_description(folder) if saved_steps(folder) else None
    if saved:
        workdir.check_resumable(folder, saved.config, config)
        step, steps = saved_steps(folder)[-1], config.train.steps
        require(step <= steps, f"The run in {folder} is at step {step}, past train.steps={steps}.")
    tokenizer = saved.tokenizer if saved else blueprints.new_tokenizer(config)
    spec = saved.spec if saved else blueprints.new_spec(config, tokenizer.vocabulary)
    corpus = training_corpus(config.data, tokenizer)
    require(
        not saved or saved.data_digest == corpus.digest,
        f"data.train has other rows than the run in {folder} began with. Put it back, or choose a new --workdir.",
    )
    size = sum(shape.size for shape in networks.param_shapes(spec).values())
    log.info(" ".join([f"{len(corpus):,} training rows, {size / 1e6:.1f}M parameters.", *remarks(corpus.counts)]))
    task = Task(
        tokenizer.vocabulary, config.data.max_target_len - 2, corpus.longest["target"], corpus.target.mean_length
    )
    return Description(config, tokenizer, spec, task, corpus.digest), corpus


def _starting_point(stepper: Stepper, folder: Path, checkpoints: Checkpoints) -> tuple[int, State, dict[str, Any]]:
    """A run of no steps saves its weights alone: the optimiser's state is all zeros, and twice their size."""
    config, like = stepper.config, stepper.abstract_state
    if any(saved_steps(folder)):
        step, state, notes = checkpoints.restore(like)
        log.info("Resuming from step %d.", step)
        return step, state, notes
    if saved_steps(folder):
        params = checkpoints.restore({"params": like["params"]})[1]["params"]
    else:
        params = stepper.place(blueprints.new_params(config, stepper.blueprint.spec))
        if not config.train.steps:
            checkpoints.save(0, {"params": params, final_weights(config): params}, {})
    return 0, stepper.start(params) if config.train.steps else {}, {}


def _warn_if_long(config: ConfigDict, blueprint: Blueprint, corpus: Corpus, steps: int) -> None:
    target = config.data.max_target_len if blueprint.method.needs.full_canvas else corpus.target.mean_length
    flops = 3 * blueprint.spec.forward_flops(corpus.source.mean_length, target) * config.train.batch_size * steps
    hours = flops / (_CPU_CORE_FLOPS * sharding.cpu_cores()) / 3600
    if sharding.on_cpu() and hours > _LONG_RUN_HOURS:
        log.warning(
            "On this CPU the run will take roughly %s. It is sized for accelerators: "
            "for a preset that suits a CPU, add :small to the config's name.",
            f"{hours / 24:,.0f} days" if hours > 48 else f"{hours:.0f} hours",
        )


def _run(
    stepper: Stepper, state: State, start: int, journal: Journal, save: Callable[[int, State, bool], None]
) -> None:
    train, rate, began = stepper.config.train, learning_rate(stepper.config.train), time.monotonic()

    def record(step: int, on_device: Report) -> bool:
        """Whether a host asked to stop. All of them learn it at the same step."""
        metrics, stop = jax.tree.map(float, jax.device_get(on_device))
        require(
            all(map(math.isfinite, metrics["means"].values())),
            f"The loss or its gradient is not finite at step {step}. Nothing was saved since. "
            "Start again with a lower train.learning_rate.",
        )
        journal.add(step, metrics)
        if step % train.log_every == 0 or step == train.steps:
            line = journal.write(step, learning_rate=float(rate(step - 1)))
            bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)
        bar.update()
        return bool(stop)

    with progress_bar("Training", train.steps, start) as bar, preemption.deferred() as interrupt:
        unrecorded = None
        for step in range(start + 1, train.steps + 1):
            state, report = stepper(state, stepper.inputs(step - 1, interrupt.is_set()))
            # Fetched a step late, so that the device works while the next batch is made.
            stopping = bool(unrecorded and record(*unrecorded)) or (interrupt.is_set() and not hosts.several())
            unrecorded, due = (step, report), step % train.checkpoint_every == 0 or step == train.steps
            if due or stopping:
                record(step, report)
                save(step, state, due)
                stopping, unrecorded = hosts.anyone(interrupt.is_set()), None
            if stopping:
                raise Stopped(f"Step {step} is saved; the same command resumes.")
    log.info("Trained %d steps in %.1f minutes.", train.steps - start, (time.monotonic() - began) / 60)
