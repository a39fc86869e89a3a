"""The one trainer: prepares or reopens a workdir, then steps, logs and saves."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from jaxdiff import blueprint as blueprints
from jaxdiff import interrupts, networks, sharding, workdir
from jaxdiff.blueprint import Blueprint
from jaxdiff.checkpoint import Checkpoints, saved_steps
from jaxdiff.data.batches import Batcher
from jaxdiff.data.corpus import Corpus, training_corpus
from jaxdiff.data.encoding import remarks
from jaxdiff.errors import require
from jaxdiff.metrics_log import MetricsLog
from jaxdiff.optimizer import learning_rate
from jaxdiff.progress import progress_bar
from jaxdiff.train_step import Metrics, State, initial_state, make_step
from jaxdiff.types import Task
from jaxdiff.workdir import Description

log = logging.getLogger(__name__)

_CPU_CORE_FLOPS = 5e10  # what a training step sustains on one recent x86 core, roughly
_LONG_RUN_HOURS = 2


def train(config: ConfigDict, folder: Path) -> None:
    """Trains up to `train.steps`, from the newest checkpoint if there is one. `config` is finalized."""
    mesh = sharding.make_mesh()
    require(
        config.train.batch_size % mesh.size == 0,
        f"train.batch_size is {config.train.batch_size}, which does not divide among {mesh.size} devices. "
        f"Make it a multiple of {mesh.size}.",
    )
    workdir.check_ours(folder)
    description, corpus = _prepare(config, folder)
    blueprint = Blueprint.of(config, description.task, description.spec)
    batcher = Batcher(
        corpus,
        mesh,
        seed=config.seed,
        batch_size=config.train.batch_size,
        microbatch_size=config.train.microbatch_size or (4 if sharding.on_cpu() else 32),
        buckets=config.train.length_buckets,
        canvas=blueprint.task.room if blueprint.method.needs.full_canvas else None,
        pad=blueprint.task.vocabulary.pad,
    )
    workdir.write_description(folder, description)
    with Checkpoints(folder, config.train.keep_checkpoints) as checkpoints:
        start, state, notes = _starting_point(config, folder, blueprint.spec, mesh, checkpoints)
        metrics_log = MetricsLog(folder / "metrics.jsonl", start, notes.get("metrics"))
        if start < config.train.steps:
            _warn_if_long(config, blueprint, corpus, config.train.steps - start)
            for outdated in workdir.RESULTS:
                (folder / outdated).unlink(missing_ok=True)
            _run(config, blueprint, batcher, mesh, state, start, metrics_log, checkpoints)
        elif not saved_steps(folder):
            checkpoints.save(0, state, {})


def _prepare(config: ConfigDict, folder: Path) -> tuple[Description, Corpus]:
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


def _starting_point(
    config: ConfigDict, folder: Path, spec: networks.Spec, mesh: Mesh, checkpoints: Checkpoints
) -> tuple[int, State, dict[str, Any]]:
    layout = sharding.replicated(mesh)
    if not saved_steps(folder):
        params = sharding.place(blueprints.new_params(config, spec), layout)
        return 0, jax.jit(lambda p: initial_state(config, p), out_shardings=layout, donate_argnums=0)(params), {}
    shapes = jax.eval_shape(lambda p: initial_state(config, p), networks.param_shapes(spec))
    step, state, notes = checkpoints.restore(jax.tree.map(lambda x: x.update(sharding=layout), shapes))
    log.info("Resuming from step %d.", step)
    return step, state, notes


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
    config: ConfigDict,
    blueprint: Blueprint,
    batcher: Batcher,
    mesh: Mesh,
    state: State,
    start: int,
    metrics_log: MetricsLog,
    checkpoints: Checkpoints,
) -> None:
    train, rate = config.train, learning_rate(config.train)
    layouts = jax.tree.map(lambda x: x.sharding, state), sharding.replicated(mesh)
    train_step = jax.jit(make_step(config, blueprint, batcher.shapes), out_shardings=layouts, donate_argnums=0)
    began = time.monotonic()

    def record(step: int, on_device: Metrics) -> None:
        metrics = jax.tree.map(float, jax.device_get(on_device))
        require(
            all(map(math.isfinite, metrics["means"].values())),
            f"The loss or its gradient is not finite at step {step}. Nothing was saved since. "
            "Start again with a lower train.learning_rate.",
        )
        metrics_log.add(metrics)
        if step % train.log_every == 0 or step == train.steps:
            line = metrics_log.write(step, learning_rate=float(rate(step - 1)))
            bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)
        bar.update()

    with progress_bar("Training", train.steps, start) as bar, interrupts.deferred() as interrupt:
        unrecorded = None
        for step in range(start + 1, train.steps + 1):
            state, metrics = train_step(state, batcher(step - 1), np.int32(step - 1))
            # Fetched a step late, so that the device works while the next batch is made.
            if unrecorded:
                record(*unrecorded)
            unrecorded = step, metrics
            stopping = interrupt.is_set()
            if step % train.checkpoint_every == 0 or step == train.steps or stopping:
                record(*unrecorded)
                unrecorded = None
                checkpoints.save(step, state, {"metrics": metrics_log.pending})
            if stopping:
                raise KeyboardInterrupt(f"Step {step} is saved; the same command resumes.")
    log.info("Trained %d steps in %.1f minutes.", train.steps - start, (time.monotonic() - began) / 60)
