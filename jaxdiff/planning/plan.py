"""Compiles a config's training step and sampler for absent GPUs. It reads no weights and no data.

Every row is as long as the config allows, which is the case that decides whether a run fits.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxdiff import networks
from jaxdiff.config import sampler_for
from jaxdiff.data.lexicon import planned_lexicon
from jaxdiff.distributed import sharding
from jaxdiff.errors import require_choice
from jaxdiff.inference import costs
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime, sampled_spec
from jaxdiff.inference.programs import Program, Rows, Shared, advance, as_rows, start
from jaxdiff.inference.requests import Request
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.planning import programs
from jaxdiff.planning.cards import CARDS, Card, absent_devices
from jaxdiff.sampling.base import untraced
from jaxdiff.sampling.driver import NO_LIMIT
from jaxdiff.sampling.options import Choice
from jaxdiff.settings import Settings
from jaxdiff.storage.workdir import framing_of
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.step import TrainStep, training_mesh
from jaxdiff.types import Batch, Stock, Task, Tokens
from jaxdiff.utils.integers import ceil_divide

log = logging.getLogger(__name__)

Figures = dict[str, Any]
_USABLE_MEMORY = 0.75  # the share of a card that JAX takes by default


def plan(settings: Settings, accelerator: str, devices: int) -> Figures:
    """Returns the contents of plan.json."""
    require_choice("--accelerator", accelerator, CARDS)
    card = CARDS[accelerator]
    mesh = training_mesh(
        settings.mesh.fsdp, settings.train.batch_size, absent_devices(card, devices)
    )
    origin = origin_of(settings)
    vocabulary = origin.planned_vocabulary()
    spec = origin.network_spec(vocabulary)
    room = settings.data.room
    base = origin.base_task()
    stock = base.stock if base else None
    if isinstance(spec, PublishedSpec):
        stock = Stock(opening=(), forbidden=(), forces_end=False, positions=spec.positions)
    lexicon = planned_lexicon(vocabulary.size, settings.method.needs.table_size)
    task = Task(vocabulary, room, room, room, framing_of(spec, stock), stock, lexicon=lexicon)
    source = settings.data.max_source_len if settings.data.source else 0

    step = TrainStep.of(settings, task, spec, mesh, check_kernels=False)
    runtime = choose_runtime(settings.model, spec, mesh, training=False, check_kernels=False)
    for_sampling = ModelSpec(settings.method, task, sampled_spec(settings.method, spec), runtime)
    choice = sampler_for(settings, {})
    microbatch = step.bucketer.rows_a_device(settings.train.batch_size)
    sampled_rows = ceil_divide(settings.eval.batch_size, mesh.size)
    limit = int(_USABLE_MEMORY * card.memory)
    train = _fitted(functools.partial(_train, step, source, card), microbatch, limit)
    compile_sampler = functools.partial(_sample, for_sampling, choice, source, mesh, card)
    sample = _fitted(compile_sampler, sampled_rows, limit)

    mends = {}
    if rows := train.pop("rows_that_fit"):
        mends["train.microbatch_size"] = rows
    if rows := sample.pop("rows_that_fit"):
        mends["eval.batch_size"] = rows * mesh.size
    return {
        "accelerator": accelerator,
        "devices": devices,
        "memory_limit_bytes": limit,
        "fits": train["fits"] and sample["fits"],
        "fits_with": mends,
        "train": train,
        "sample": sample,
    }


def _fitted(compile_for: Callable[[int], Figures], rows: int, limit: int) -> Figures:
    """Returns the figures at `rows` a device.

    If those do not fit, they name a smaller number that was compiled and does.
    """
    figures = trial = compile_for(rows)
    fewer = rows
    while trial["memory_bytes"] > limit and fewer > 1:
        # Temporaries grow about in step with the rows. A power of two divides the usual batches.
        spare = limit - (trial["memory_bytes"] - trial["temporary_bytes"])
        estimate = max(1, fewer * spare // trial["temporary_bytes"])
        fewer = 1 << (estimate.bit_length() - 1)
        trial = compile_for(fewer)
    has_mend = fewer < rows and trial["memory_bytes"] <= limit
    return {
        "fits": figures["memory_bytes"] <= limit,
        "rows": rows,
        **figures,
        "rows_that_fit": has_mend and fewer,
    }


def _train(step: TrainStep, source: int, card: Card, microbatch: int) -> Figures:
    log.info("Compiling the training step for %d rows a device at a time.", microbatch)
    bucketer = dataclasses.replace(step.bucketer, per_device=microbatch)
    step = dataclasses.replace(step, bucketer=bucketer)
    model_spec = step.model_spec
    mesh = step.mesh
    rows = step.train.batch_size
    target = _tokens(mesh, rows, model_spec.task.room)
    batch = Batch(_tokens(mesh, rows, source), target, _rows(mesh, (rows,), bool))
    everywhere = sharding.replicated(mesh)
    clock = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((), x.dtype, sharding=everywhere), step.clock(0)
    )
    lowered = step.jitted.lower(step.abstract_state, batch, clock, _rows(mesh, (mesh.size,), bool))
    compiled = lowered.compile()

    # The noise decides how much of a target an insertion model reads.
    targets = Tokens(
        jnp.zeros(batch.target.ids.shape, jnp.int32), jnp.full(rows, model_spec.task.room)
    )
    read = np.asarray(jax.jit(step.bucketer.target_lengths)(targets, step.keys(0)), float)
    flops = costs.training_flops(model_spec.network_spec, np.full(rows, source), read) / mesh.size
    # Each microbatch reads the matrices forwards and backwards, and the update reads and writes the
    # state.
    passes = 2 * step.bucketer.microbatch_count(rows)
    traffic = passes * _matrix_bytes(model_spec) + 2 * _memory(compiled).alias_size_in_bytes
    return _measure(compiled) | {"least_seconds": max(flops / card.flops, traffic / card.bandwidth)}


def _sample(
    model_spec: ModelSpec, choice: Choice, source: int, mesh: Mesh, card: Card, own_rows: int
) -> Figures:
    log.info("Compiling the sampler for %d rows a device.", own_rows)
    rows = own_rows * mesh.size
    room = model_spec.task.room
    sampler = choice.sampler
    program = Program(model_spec, untraced(sampler), mesh, source)
    one_row = as_rows(program, [Request([], sampler)])
    inputs = jax.tree.map(lambda x: _rows(mesh, (rows, *x.shape[1:]), x.dtype), one_row)

    def begin(params: Any, inputs: Rows) -> Any:
        shared = Shared(model_spec.pack(params, mesh, int8=sampler.quantize == "int8"))
        return shared, start(program, shared, inputs)

    def sample(params: Any, inputs: Rows) -> Any:
        shared, batch = begin(params, inputs)
        wanted = jnp.ones((mesh.size, own_rows), bool)
        return advance(program, shared, *batch, wanted, False, NO_LIMIT)[1]

    weights = networks.param_shapes(model_spec.network_spec)
    weights = jax.tree.map(lambda x: x.update(sharding=sharding.replicated(mesh)), weights)
    compiled = jax.jit(sample).lower(weights, inputs).compile()
    # A second batch waits, encoded, for places in the first.
    waiting = jax.eval_shape(begin, weights, inputs)[1]
    held = sum(_sizes(waiting)) // mesh.size
    cache = {size // mesh.size for size in _sizes(getattr(waiting[1].state, "cache", None))}
    copies = programs.copies(programs.instructions(compiled.as_text() or ""), cache)

    flops = own_rows * costs.sampling_flops(model_spec, choice, source, room)
    passes = costs.sampling_passes(model_spec, choice, room)
    traffic = passes * _matrix_bytes(model_spec, encoder=False)
    seconds = max(flops / card.flops, traffic / card.bandwidth)
    figures = _measure(compiled) | {"cache_copies_in_loops": copies, "least_seconds": seconds}
    return figures | {name: figures[name] + held for name in ("memory_bytes", "temporary_bytes")}


def _sizes(tree: Any) -> list[int]:
    return [x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)]


def _memory(compiled: jax.stages.Compiled) -> Any:
    memory = compiled.memory_analysis()
    assert memory is not None
    return memory


def _measure(compiled: jax.stages.Compiled) -> Figures:
    memory = _memory(compiled)
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    program = programs.instructions(compiled.as_text() or "")
    exchanges = programs.collectives(program)
    return {
        "memory_bytes": held + memory.temp_size_in_bytes,
        "temporary_bytes": memory.temp_size_in_bytes,
        "kernels": programs.kernels(program),
        "collective_bytes": sum(exchange.size for exchange in exchanges),
        "collectives_in_loops": sum(exchange.in_loop for exchange in exchanges),
        "host_stops_in_loops": programs.host_stops(program),
    }


def _matrix_bytes(model_spec: ModelSpec, encoder: bool = True) -> float:
    """Returns the bytes of the weights that a pass reads. A token makes two FLOPs of each."""
    spec = model_spec.network_spec
    source_tokens = int(encoder and spec.has_encoder)
    weights = spec.forward_flops(source_tokens, 1) / 2
    return weights * jnp.dtype(model_spec.runtime.dtype).itemsize


def _rows(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.by_rows(mesh))


def _tokens(mesh: Mesh, rows: int, width: int) -> Tokens:
    return Tokens(_rows(mesh, (rows, width), jnp.int32), _rows(mesh, (rows,), jnp.int32))
