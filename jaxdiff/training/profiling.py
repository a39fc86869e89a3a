"""Where the time goes in training and in sampling. The run's own files are left as they are."""

import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from jaxdiff.distributed import hardware, sharding
from jaxdiff.inference import costs
from jaxdiff.inference import model_spec as blueprints
from jaxdiff.inference.generation import Request
from jaxdiff.inference.model_spec import Blueprint
from jaxdiff.model import Model, saved_weights
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import Claimed
from jaxdiff.training.loop import prepare
from jaxdiff.training.step import State, Stepper, training_mesh
from jaxdiff.utils.files import write_json

T = TypeVar("T")
Figures = dict[str, float]


def profile(config: ConfigDict, folder: Path, output: Claimed, repeats: int) -> dict[str, Any]:
    """Uses the weights of the run in `folder` if there is one, since they decide how long the samples are."""
    description, corpus = prepare(config, folder)
    stepper = Stepper(config, Blueprint.of(config, description.task, description.spec), corpus, training_mesh(config))

    def weights() -> Any:
        if not saved_steps(folder):
            return sharding.to_host(blueprints.new_params(config, description.spec))
        return sharding.to_host(saved_weights(folder, description)[1])

    peak, peak_source = hardware.peak_flops()
    results: dict[str, Any] = {"devices": sharding.describe(), "peak_flops": peak, "peak_flops_source": peak_source}
    results["training"] = _training(stepper, stepper.start(stepper.place(weights())), output / "training", repeats)
    model = Model(description, sharding.place(weights(), sharding.replicated(stepper.mesh)), 0)
    sources = [corpus.source[row % len(corpus)].tolist() for row in range(config.eval.batch_size)]
    results["sampling"] = _sampling(model, sources, output / "sampling", repeats)
    for figures in (results["training"], results["sampling"]):
        figures["model_flops_utilisation"] = figures.pop("flops") / figures["seconds"] / peak
    write_json(output / "profile.json", results)
    return results


def _training(stepper: Stepper, state: State, trace: Path, repeats: int) -> Figures:
    compiled, compile_seconds = _timed(lambda: stepper.compile(state))

    def run(steps: range) -> float:
        """As in training, a batch is made while the step before runs. Returns how long the device waited for them."""
        nonlocal state
        waited, report = 0.0, None
        for step in steps:
            inputs, seconds = _timed(functools.partial(stepper.inputs, step))
            waited += seconds if report is None or report.stop.is_ready() else 0.0
            previous, (state, report) = report, compiled(state, *inputs)
            jax.block_until_ready(previous)
        jax.block_until_ready(state)
        return waited

    run(range(1))
    waited, seconds = _timed(lambda: run(range(1, repeats + 1)))
    with jax.profiler.trace(trace):
        run(range(1))
    tokens, flops = np.mean([work(stepper, step) for step in range(1, repeats + 1)], axis=0)
    return {
        "seconds": seconds / repeats,
        "examples_per_second": stepper.config.train.batch_size * repeats / seconds,
        "tokens_per_second": tokens * repeats / seconds,
        "flops": flops,
        "compile_seconds": compile_seconds,
        "data_wait_seconds": waited / repeats,
        "peak_memory_bytes": hardware.peak_memory(),
    }


def work(stepper: Stepper, step: int) -> tuple[float, float]:
    """A step's tokens, and the FLOPs of one forward and backward pass over what the network reads, without padding."""
    batch, read = stepper.batches(step), jax.jit(stepper.grouping.target_lengths)
    lengths = batch.source.length, batch.target.length, read(batch.target, stepper.keys(jnp.int32(step)))
    sources, targets, inputs = (np.asarray(x, float) for x in lengths)
    return sources.sum() + targets.sum(), costs.training_flops(stepper.blueprint.spec, sources, inputs)


def _sampling(model: Model, sources: list[list[int]], trace: Path, repeats: int) -> Figures:
    generator = model.generator(None, None, {})

    def run() -> list[int]:
        return [len(answer.ids) for answer in generator(map(Request, sources))]

    lengths, first = _timed(run)
    seconds = statistics.median(_timed(run)[1] for _ in range(repeats))
    with jax.profiler.trace(trace):
        run()
    sizes = zip(map(len, sources), lengths, strict=True)
    return {
        "seconds": seconds,
        "examples_per_second": len(sources) / seconds,
        "tokens_per_second": sum(lengths) / seconds,
        "flops": sum(costs.sampling_flops(generator.blueprint, model.config.sample.steps, *size) for size in sizes),
        "compile_seconds": max(0.0, first - seconds),
        "peak_memory_bytes": hardware.peak_memory(),
    }


def _timed(run: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    return run(), time.perf_counter() - began
