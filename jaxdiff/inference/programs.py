"""The compiled functions of generation: start a batch, prefill and advance it, and move its rows.

Between calls a batch stays on the devices, and each of its arrays has a first axis over them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, UInt32

from jaxdiff.data.encoding import pad_rows
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.requests import Request
from jaxdiff.networks import paged
from jaxdiff.ops.attention import KeysValues
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling import driver
from jaxdiff.sampling.base import Conditioned, SamplerSpec
from jaxdiff.sampling.driver import Loop, Progress
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.verified import Verified
from jaxdiff.types import Keys, Memory, Params, Prompt, Sampler, Tokens, Words
from jaxdiff.utils.randomness import fold, root_key, varied
from jaxdiff.utils.token_rows import repeat_rows


@dataclass(frozen=True)
class Program:
    """With the number of rows, all that decides what is compiled."""

    model_spec: ModelSpec
    sampler: SamplerSpec  # with None for each traced option
    mesh: Mesh
    source_width: int
    sequences: int = 1  # rows for each request
    has_words: bool = False  # whether the sampler gets a Words
    cache_slots: int = 0  # of the paged KV cache on each device, or 0 if each row holds its own

    @property
    def row_slots(self) -> int:
        """The most slots of the paged KV cache that one text can fill."""
        return self.source_width + self.model_spec.task.room + 1

    def paged(self, cache_slots: int) -> "Program":
        """Returns the program that keeps its keys and values in a paged KV cache of this size."""
        spec = dataclasses.replace(self.model_spec, paged=True)
        return dataclasses.replace(self, model_spec=spec, cache_slots=cache_slots)

    @property
    def can_page(self) -> bool:
        """Whether a row's prompt and text are one causal sequence, which only ever grows."""
        spec = self.model_spec
        is_one_sequence = spec.network_spec.is_causal_lm and spec.task.opening == ()
        has_drafter = spec.drafter or spec.gates_adapters  # which keeps keys of its own
        # A subclass may read its cache in another way.
        only_appends = spec.method.needs.causal and type(self.sampler) in (LeftToRight, Verified)
        return bool(is_one_sequence and only_appends and not has_drafter)


class Shared(NamedTuple):
    """The arguments of which every device has all."""

    params: Params
    token_kinds: tuple[Array, ...] | None = None  # all of a Words but its `ends`

    @classmethod
    def of(cls, program: Program, params: Params, token_kinds: Callable[[], Any]) -> "Shared":
        """Returns those of a program. It asks for the `token_kinds` only if it has words."""
        kinds = token_kinds() if program.has_words else None
        return cls(params, sharding.place(kinds, sharding.replicated(program.mesh)))


class Rows(NamedTuple):
    """What stays the same while a row is written. `start` adds the last two."""

    prompt: Prompt
    options: dict[str, Array]  # the sampler's traced ones, a column each
    seeds: Int[Array, "batch"]
    numbers: Int[Array, "batch"]
    word_ends: Array | None = None
    memory: Memory = None
    keys: Keys | None = None


Arrays = tuple[Rows, Loop]  # all that the devices hold of a batch


def as_rows(program: Program, requests: Sequence[Request]) -> Rows:
    """Returns the requests as padded arrays."""
    task = program.model_spec.task
    fields: Any = Request._make(zip(*requests, strict=True))  # each with every request's value
    samplers: Any = fields.sampler
    numbers = [name for name, x in vars(samplers[0]).items() if x is not None]

    def array(values: Sequence[Any], dtype: type) -> Any:
        return np.array(values, dtype)

    def flags(gaps: Sequence[Sequence[int]]) -> Any:
        return np.stack([np.isin(np.arange(task.room + 1), row) for row in gaps])

    def column(name: str) -> Array:
        is_whole = isinstance(getattr(type(program.sampler), name), int)  # by its default
        values = [[getattr(sampler, name)] for sampler in samplers]
        return array(values, np.int32 if is_whole else np.float32)

    traced = [name for name, x in vars(program.sampler).items() if x is None and name in numbers]
    source = pad_rows(fields.source, program.source_width, task.vocabulary.pad)
    kept = pad_rows(fields.given, task.room, task.vocabulary.pad)
    return Rows(
        prompt=Prompt(source, kept, flags(fields.open_gaps), array(fields.expected, np.float32)),
        options={name: column(name) for name in traced},
        seeds=array(fields.seed, np.uint32),
        numbers=array(fields.number, np.uint32),
        word_ends=flags(fields.word_ends) if program.has_words else None,
    )


@functools.partial(jax.jit, static_argnames="program")
def start(program: Program, shared: Shared, rows: Rows) -> Arrays:
    """Encodes each source once, and returns its `sequences` rows with their first state."""

    def on_device(shared: Shared, rows: Rows) -> Arrays:
        spec = program.model_spec
        net = spec.network(shared.params)
        memory = program.sampler.encode(spec.method, spec.task, net, rows.prompt.source)
        keys = fold(jax.vmap(lambda seed: root_key(seed, "sample"))(rows.seeds), rows.numbers)
        keys = varied(keys, "sequence", program.sequences)
        rows = repeat_rows(rows._replace(memory=memory), program.sequences)._replace(keys=keys)
        loop = driver.start(_bind(program, shared, rows), len(keys))
        has_rows = all(x.ndim and len(x) % len(keys) == 0 for x in jax.tree.leaves(loop))
        require(has_rows or not program.sampler.by_row, "A sampler's state needs its rows first.")
        return rows, loop

    return _split_by_rows(program.mesh, _on_each_device(program, on_device, shared, rows))


@functools.partial(jax.jit, static_argnames=("spec", "mesh", "slots"))
def empty_pool(spec: ModelSpec, mesh: Mesh, slots: int) -> list[KeysValues]:
    """Returns a paged KV cache's pool of zeros, with so many slots after the unused first."""
    layers, heads, depth = spec.network_spec.cache_shape()
    zeros = jnp.zeros((mesh.size, 1, heads, slots + 1, depth), spec.runtime.dtype)
    return _split_by_rows(mesh, [KeysValues(zeros, zeros)] * layers)


@functools.partial(jax.jit, static_argnames=("spec", "mesh"), donate_argnames="cache")
def prefill(
    spec: ModelSpec,
    mesh: Mesh,
    params: Params,
    chunks: Tokens,
    start: Int[Array, "devices chunks"],
    cache: paged.PagedCache,
) -> paged.PagedCache:
    """Returns the cache with each device's chunks of prompts. No sampler has a say."""
    spec = dataclasses.replace(spec, paged=False)

    def on_device(params: Params, own: Any) -> paged.PagedCache:
        return paged.prefill(spec.network(params), *jax.tree.map(lambda x: x[0], own))

    with spec.matmul_precision():
        cache = sharding.on_each_device(mesh, on_device, params, (chunks, start, cache))
    return _split_by_rows(mesh, cache)


@functools.partial(jax.jit, static_argnames="program", donate_argnames="loop")
def advance(
    program: Program,
    shared: Shared,
    rows: Rows,
    loop: Loop,
    wanted: Bool[Array, "devices rows"],
    until_any: Bool[Array, ""],
    most_steps: Int[Array, ""],
    seen_interrupts: UInt32[Array, ""] | None = None,
) -> tuple[Loop, Progress]:
    """Runs `driver.advance` on each device, and returns the new state and every row's progress.

    With `seen_interrupts` it also returns after the step in which `cpu.interrupts` has more.
    """

    def on_device(whole: Any, own: Any) -> tuple[Loop, Progress]:
        shared, until_any, most_steps, seen = whole
        rows, loop, wanted = jax.tree.map(lambda x: x[0], own)

        def may_step(taken: Array) -> Array | bool:
            return seen is None or (taken == 0) | (interrupts.count_after(taken) == seen)

        sampler = _bind(program, shared, rows)
        loop = driver.advance(
            sampler,
            rows.keys,
            loop,
            wanted=wanted,
            until_any=until_any,
            most_steps=most_steps,
            by_row=program.sampler.by_row,
            may_step=may_step,
        )
        return loop, driver.progress(sampler, loop)

    whole = shared, until_any, most_steps, seen_interrupts
    results = _on_each_device(program, on_device, whole, (rows, loop, wanted))
    layouts = sharding.by_rows(program.mesh), sharding.replicated(program.mesh)
    return jax.lax.with_sharding_constraint(results, layouts)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="running")
def replace_row(mesh: Mesh, running: Arrays, waiting: Arrays, moves: Array) -> Arrays:
    """On each device d, puts row `moves[d, 1]` of `waiting` in the place of row `moves[d, 0]`.

    A place past the last row leaves that device's rows as they are.
    """

    def on_device(_: None, own: Any) -> Arrays:
        running, waiting, (place, row) = jax.tree.map(lambda x: x[0], own)

        def replace(old: Array, new: Array) -> Array:
            copies = len(old) // len(running[0].seeds)  # Candidates and beams have several.
            each = jnp.arange(copies)
            return old.at[place * copies + each].set(new[row * copies + each], mode="drop")

        return jax.tree.map(replace, running, waiting)

    batch = sharding.on_each_device(mesh, on_device, None, (running, waiting, moves))
    return _split_by_rows(mesh, batch)


@functools.partial(jax.jit, static_argnames=("mesh", "count"))
def repeated(mesh: Mesh, count: int, row: Arrays) -> Arrays:
    """Returns new arrays with `count` copies of each device's one row."""
    return _split_by_rows(mesh, jax.tree.map(lambda x: jnp.concatenate([x] * count, axis=1), row))


@functools.partial(jax.jit, static_argnames="mesh")
def row_of(mesh: Mesh, batch: Arrays, row: Int[Array, ""]) -> Arrays:
    """Returns this row of each device as a batch of its own."""

    def take(x: Array) -> Array:
        copies = x.shape[1] // batch[0].seeds.shape[1]  # Candidates and beams have several.
        return jax.lax.dynamic_slice_in_dim(x, row * copies, copies, axis=1)

    return _split_by_rows(mesh, jax.tree.map(take, batch))


def _split_by_rows(mesh: Mesh, arrays: Any) -> Any:
    """Returns the arrays in the one layout of batches. Another would compile everything again."""
    return jax.lax.with_sharding_constraint(arrays, sharding.by_rows(mesh))


def _bind(program: Program, shared: Shared, rows: Rows) -> Sampler:
    spec = program.model_spec
    words = None if rows.word_ends is None else Words(rows.word_ends, *shared.token_kinds or ())
    net = spec.network(shared.params)
    model = Conditioned(spec.method, spec.task, net, rows.prompt, rows.memory, words)
    return dataclasses.replace(program.sampler, **rows.options).bind(model)  # type: ignore[arg-type]


def _on_each_device(program: Program, function: Callable[..., Any], whole: Any, own: Any) -> Any:
    with program.model_spec.matmul_precision():
        return sharding.on_each_device(program.mesh, function, whole, own)
