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
from jaxdiff.distributed import sharding
from jaxdiff.errors import require_choice
from jaxdiff.inference import costs
from jaxdiff.inference.generation import arranged
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
from jaxdiff.inference.programs import Rows, Shared, program_for, sample_batch
from jaxdiff.planning import programs
from jaxdiff.planning.cards import CARDS, Card, absent_devices
from jaxdiff.settings import Settings
from jaxdiff.storage.workdir import framing_of
from jaxdiff.training import distillation, initialization
from jaxdiff.training.step import TrainStep, training_mesh
from jaxdiff.types import Batch, Prompt, Task, Tokens
from jaxdiff.utils.integers import ceil_divide

log = logging.getLogger(__name__)

Figures = dict[str, Any]
_USABLE_MEMORY = 0.75  # the share of a card that JAX takes by default


def plan(settings: Settings, accelerator: str, devices: int) -> Figures:
    """The contents of plan.json."""
    require_choice("--accelerator", accelerator, CARDS)
    card = CARDS[accelerator]
    mesh = training_mesh(
        settings.mesh.fsdp, settings.train.batch_size, absent_devices(card, devices)
    )
    vocabulary = initialization.planned_vocabulary(settings)
    spec = initialization.new_network_spec(settings, vocabulary)
    room = settings.data.room
    stock = None
    if settings.method.needs.drafts_only:
        stock = distillation.base_of(settings.model.pretrained).task.stock
    task = Task(vocabulary, room, room, room, framing_of(spec, stock), stock)
    source = settings.data.max_source_len if settings.data.source else 0

    step = TrainStep.of(settings, task, spec, mesh, check_kernels=False)
    runtime = choose_runtime(settings.model, spec, mesh, training=False, check_kernels=False)
    sampled = spec if settings.method.needs.drafts_only else networks.without_adapters(spec)
    for_sampling = ModelSpec(settings.method, task, sampled, runtime)
    microbatch = step.bucketer.rows_a_device(settings.train.batch_size)
    sampled_rows = ceil_divide(settings.eval.batch_size, mesh.size)
    limit = int(_USABLE_MEMORY * card.memory)
    train = _fitted(functools.partial(_train, step, source, card), microbatch, limit)
    compile_sampler = functools.partial(_sample, for_sampling, settings.sample, source, mesh, card)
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
    """The figures at `rows` a device.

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
    batch = Batch(_tokens(mesh, rows, source), _tokens(mesh, rows, model_spec.task.room))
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
    model_spec: ModelSpec, options: Any, source: int, mesh: Mesh, card: Card, own_rows: int
) -> Figures:
    log.info("Compiling the sampler for %d rows a device.", own_rows)
    rows = own_rows * mesh.size
    room = model_spec.task.room
    open_gaps = _rows(mesh, (rows, room + 1), bool)
    expected = _rows(mesh, (rows,), jnp.float32)
    prompt = Prompt(_tokens(mesh, rows, source), _tokens(mesh, rows, room), open_gaps, expected)
    arrange = functools.partial(arranged, model_spec, options=options, mesh=mesh)
    weights = jax.eval_shape(arrange, networks.param_shapes(model_spec.network_spec))
    program, numbers = program_for(model_spec, options, mesh)
    shared = Shared(weights, *jax.eval_shape(lambda: (jax.random.key(0), numbers)))
    shared = jax.tree.map(lambda x: x.update(sharding=sharding.replicated(mesh)), shared)
    lowered = sample_batch.lower(program, shared, Rows(prompt, _rows(mesh, (rows,), jnp.int32)))
    compiled = lowered.compile()

    flops = own_rows * costs.sampling_flops(model_spec, options, source, room)
    passes = costs.sampling_passes(model_spec, options, room)
    traffic = passes * _matrix_bytes(model_spec, encoder=False)
    seconds = max(flops / card.flops, traffic / card.bandwidth)
    return _measure(compiled) | {"least_seconds": seconds}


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
    """A token's pass makes two operations of each weight that it reads."""
    spec = model_spec.network_spec
    source_tokens = int(encoder and spec.has_encoder)
    weights = spec.forward_flops(source_tokens, 1) / 2
    return weights * jnp.dtype(model_spec.runtime.dtype).itemsize


def _rows(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.by_rows(mesh))


def _tokens(mesh: Mesh, rows: int, width: int) -> Tokens:
    return Tokens(_rows(mesh, (rows, width), jnp.int32), _rows(mesh, (rows,), jnp.int32))
