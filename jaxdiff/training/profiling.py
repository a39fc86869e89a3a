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

from jaxdiff.config import sampler_for
from jaxdiff.data.batches import Batcher
from jaxdiff.distributed import hardware, sharding
from jaxdiff.inference import costs, generation
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.requests import Request
from jaxdiff.settings import Settings
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import Claimed
from jaxdiff.storage.weights import read_trained
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.loop import prepare
from jaxdiff.training.step import State, TrainStep, training_mesh
from jaxdiff.utils.files import write_json

T = TypeVar("T")
Figures = dict[str, float]


def profile(settings: Settings, folder: Path, output: Claimed, repeats: int) -> dict[str, Any]:
    """Times training and sampling, and writes profile.json and a trace of each to `output`.

    It uses the weights of the run in `folder` if there is one, since they decide how long the
    samples are.
    """
    metadata, corpus = prepare(settings, folder)
    spec = metadata.network_spec
    mesh = training_mesh(settings.mesh.fsdp, settings.train.batch_size)
    step = TrainStep.of(settings, metadata.task, spec, mesh)
    batcher = step.batcher(corpus)
    step = step.fitted(batcher)

    def weights() -> Any:
        if saved_steps(folder):
            return sharding.to_host(read_trained(folder, spec)[1])
        return sharding.to_host(origin_of(settings).params(spec))

    peak, peak_source = hardware.peak_flops()
    results: dict[str, Any] = {
        "devices": sharding.describe(),
        "peak_flops": peak,
        "peak_flops_source": peak_source,
    }
    results["training"] = _training(
        step, batcher, step.start(step.place(weights())), output / "training", repeats
    )
    model = LoadedModel.of(metadata, sharding.place(weights(), sharding.replicated(mesh)))
    sources = [corpus.source[row % len(corpus)].tolist() for row in range(settings.eval.batch_size)]
    results["sampling"] = _sampling(model, sources, output / "sampling", repeats)
    for figures in (results["training"], results["sampling"]):
        figures["model_flops_utilisation"] = figures.pop("flops") / figures["seconds"] / peak
    write_json(output / "profile.json", results)
    return results


def _training(
    step: TrainStep, batcher: Batcher, state: State, trace: Path, repeats: int
) -> Figures:
    compiled, compile_seconds = _timed(lambda: step.prepared(state, batcher, 0))

    def run(steps: range) -> float:
        """Returns how long the device waited for batches.

        As in training, a batch is made while the step before runs.
        """
        nonlocal state
        waited = 0.0
        report = None
        for index in steps:
            inputs, seconds = _timed(functools.partial(step.inputs, batcher, index))
            if report is None or report.stop.is_ready():
                waited += seconds
            previous = report
            state, report = compiled(state, *inputs)
            jax.block_until_ready(previous)
        jax.block_until_ready(state)
        return waited

    run(range(1))
    waited, seconds = _timed(lambda: run(range(1, repeats + 1)))
    with jax.profiler.trace(trace):
        run(range(1))
    tokens, flops = np.mean([work(step, batcher, index) for index in range(1, repeats + 1)], axis=0)
    return {
        "seconds": seconds / repeats,
        "examples_per_second": step.train.batch_size * repeats / seconds,
        "tokens_per_second": tokens * repeats / seconds,
        "flops": flops,
        "compile_seconds": compile_seconds,
        "data_wait_seconds": waited / repeats,
        "peak_memory_bytes": hardware.peak_memory(),
    }


def work(step: TrainStep, batcher: Batcher, index: int) -> tuple[float, float]:
    """A step's tokens, and the FLOPs of one forward and backward pass.

    The FLOPs are over what the network reads, without padding.
    """
    batch = batcher(index)
    read = jax.jit(step.bucketer.target_lengths)
    lengths = (
        batch.source.length,
        batch.target.length,
        read(batch.target, step.keys(jnp.int32(index))),
    )
    sources, targets, inputs = (np.asarray(x, float) for x in lengths)
    tokens = sources.sum() + targets.sum()
    needs = step.model_spec.method.needs
    # With closed gaps, the slots are counted already.
    if needs.gap_slots and not needs.closes_gaps:
        inputs = 2 * inputs + 2
    flops = costs.training_flops(step.model_spec.network_spec, sources, inputs)
    return tokens, flops


def _sampling(model: LoadedModel, sources: list[list[int]], trace: Path, repeats: int) -> Figures:
    config = model.configure()
    choice = sampler_for(model.settings, {})
    requests = [Request(ids, config.sampler, config.seed, row) for row, ids in enumerate(sources)]

    def run() -> list[int]:
        return [len(answer.ids) for answer in generation.answers(model, requests, config)]

    lengths, first = _timed(run)
    seconds = statistics.median(_timed(run)[1] for _ in range(repeats))
    with jax.profiler.trace(trace):
        run()
    sizes = zip(map(len, sources), lengths, strict=True)
    return {
        "seconds": seconds,
        "examples_per_second": len(sources) / seconds,
        "tokens_per_second": sum(lengths) / seconds,
        "flops": sum(costs.sampling_flops(model.model_spec, choice, *size) for size in sizes),
        "compile_seconds": max(0.0, first - seconds),
        "peak_memory_bytes": hardware.peak_memory(),
    }


def _timed(run: Callable[[], T]) -> tuple[T, float]:
    began = time.perf_counter()
    result = run()
    return result, time.perf_counter() - began
