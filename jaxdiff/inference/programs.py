"""The compiled samplers: one for a whole batch, and two that take it a pass at a time."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Int, Key

from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import for_sampling
from jaxdiff.sampling import driver
from jaxdiff.sampling.numbers import is_steerable, split, with_numbers
from jaxdiff.types import Keys, Memory, Params, Prompt, Sampler, Tokens, Words
from jaxdiff.utils.randomness import row_keys, varied
from jaxdiff.utils.token_rows import repeat_rows


@dataclass(frozen=True)
class Program:
    """With the shapes of its arguments, all that decides what is compiled."""

    model_spec: ModelSpec
    options: Any  # without their numbers
    mesh: Mesh
    sequences: int = 1  # for each row
    record: bool = False  # whether it also gives the drafts


class Shared(NamedTuple):
    """The arguments of which every device has all."""

    params: Params
    key: Key[Array, ""]
    numbers: Mapping[str, Array]  # of the options
    token_kinds: tuple[Array, ...] | None = None  # all of a Words but its `ends`


class Rows(NamedTuple):
    """A row's key comes from its entry in `numbers`, and so not from its place in the batch."""

    prompt: Prompt
    numbers: Int[Array, "batch"]
    word_ends: Array | None = None


def program_for(
    model_spec: ModelSpec, options: Any, mesh: Mesh, sequences: int = 1, record: bool = False
) -> tuple[Program, dict[str, Any]]:
    """Also the options' numbers. Under `record` there are none: the steps size the drafts."""
    numbers: dict[str, Any] = {}
    if is_steerable(model_spec.method) and not record:
        options, numbers = split(options)
    return Program(model_spec, options, mesh, sequences, record), numbers


@functools.partial(jax.jit, static_argnames="program")
def sample_batch(program: Program, shared: Shared, rows: Rows) -> driver.Sampled:
    """Each row's sequences lie together in the result."""

    def sample(shared: Shared, rows: Rows) -> driver.Sampled:
        sampler, keys, _ = _sampler(program, shared, rows)
        return driver.sample(sampler, keys, program.record)

    output, passes, drafts = _on_each_device(program, sample, shared, rows)
    output, passes = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (output, passes))
    # The drafts' steps come first.
    drafts = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), drafts)
    sampled = driver.Sampled(output, passes, drafts)
    return jax.lax.with_sharding_constraint(sampled, sharding.replicated(program.mesh))


@functools.partial(jax.jit, static_argnames="program")
def begin(program: Program, shared: Shared, rows: Rows) -> tuple[Memory, Any]:
    """The encoded sources and the first state, with a first axis over the devices."""

    def first_state(shared: Shared, rows: Rows) -> tuple[Memory, Any]:
        sampler, _, memory = _sampler(program, shared, rows)
        return memory, sampler.init()

    begun = _on_each_device(program, first_state, shared, rows)
    return jax.lax.with_sharding_constraint(begun, sharding.by_rows(program.mesh))


@functools.partial(jax.jit, static_argnames="program", donate_argnames="state")
def take_pass(
    program: Program, shared: Shared, rows: Rows, memory: Memory, state: Any, index: Int[Array, ""]
) -> tuple[Any, driver.Progress]:
    """The state after step `index`, and each device's progress."""

    def step(shared: Shared, own: tuple[Rows, Any]) -> tuple[Any, driver.Progress]:
        rows, carried = own
        memory, state = jax.tree.map(lambda x: x[0], carried)
        sampler, keys, _ = _sampler(program, shared, rows, memory)
        state = driver.advance(sampler, driver.candidate_keys(sampler, keys), state, index)
        return state, driver.progress(sampler, state, index + 1)

    stepped = _on_each_device(program, step, shared, (rows, (memory, state)))
    layouts = sharding.by_rows(program.mesh), sharding.replicated(program.mesh)
    return jax.lax.with_sharding_constraint(stepped, layouts)


def _on_each_device(
    program: Program, function: Callable[[Shared, Any], Any], shared: Shared, rows: Any
) -> Any:
    spec = program.model_spec
    # A GPU would otherwise round float32 matmuls to TF32, and so not give a CPU's text.
    is_exact = spec.runtime.dtype == "float32"
    with jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext():
        params = for_sampling(spec.network_spec, spec.runtime, shared.params)
        return sharding.on_each_device(program.mesh, function, shared._replace(params=params), rows)


def _sampler(
    program: Program, shared: Shared, rows: Rows, memory: Memory = None
) -> tuple[Sampler, Keys, Memory]:
    """With its keys and its encoded sources. A `memory` saves it from encoding them again."""
    spec = program.model_spec
    count = program.sequences
    net: Any = spec.network(shared.params)
    encode = net.encode

    def encode_once(source: Tokens) -> Memory:
        nonlocal memory
        if memory is None:
            memory = repeat_rows(encode(jax.tree.map(lambda x: x[::count], source)), count)
        return memory

    if is_steerable(spec.method):
        net.encode = encode_once
    prompt, word_ends = repeat_rows((rows.prompt, rows.word_ends), count)
    words = {}
    if shared.token_kinds and word_ends is not None:
        words["words"] = Words(word_ends, *shared.token_kinds)
    options = with_numbers(program.options, shared.numbers) if shared.numbers else program.options
    sampler = spec.method.sampler(spec.task, net, prompt, options, **words)
    return sampler, varied(row_keys(shared.key, rows.numbers), "sequence", count), memory
