"""What a server compiles beside `inference.programs`. Its batches lie on one device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.distributed import sharding
from jaxdiff.inference.programs import Program, Rows, Shared
from jaxdiff.networks import paged
from jaxdiff.sampling.driver import Loop
from jaxdiff.types import Tokens

Arrays = tuple[Rows, Loop]


@functools.partial(jax.jit, static_argnames="program", donate_argnames="cache")
def prefill(
    program: Program, shared: Shared, prompt: Tokens, cache: paged.PagedCache, start: Int[Array, ""]
) -> paged.PagedCache:
    """Returns the cache with the next chunk of a prompt, from `start` on."""
    spec = dataclasses.replace(program.model_spec, paged=False)

    def on_device(whole: tuple[Shared, Array], own: Any) -> paged.PagedCache:
        prompt, cache = jax.tree.map(lambda x: x[0], own)
        return paged.prefill(spec.network(whole[0].params), prompt, cache, whole[1])

    with spec.matmul_precision():
        cache = sharding.on_each_device(program.mesh, on_device, (shared, start), (prompt, cache))
    return _placed(program, cache)


@functools.partial(jax.jit, static_argnames=("program", "count"))
def repeated(program: Program, row: Any, count: int) -> Any:
    """Returns new arrays with `count` copies of a batch's one row."""
    return _placed(program, jax.tree.map(lambda x: jnp.concatenate([x] * count, axis=1), row))


@functools.partial(jax.jit, static_argnames="program")
def row_of(program: Program, batch: Arrays, place: Int[Array, ""]) -> Arrays:
    """Returns one row as a batch of its own."""

    def take(x: Array) -> Array:
        copies = x.shape[1] // batch[0].seeds.shape[1]  # Candidates and beams have several.
        return jax.lax.dynamic_slice_in_dim(x, place * copies, copies, axis=1)

    return _placed(program, jax.tree.map(take, batch))


def _placed(program: Program, arrays: Any) -> Any:
    """Arrays with another layout would compile every function again."""
    return jax.lax.with_sharding_constraint(arrays, sharding.by_rows(program.mesh))
