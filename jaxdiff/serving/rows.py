"""What a server compiles beside `inference.programs`. Its batches lie on one device."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Rows
from jaxdiff.networks import paged
from jaxdiff.sampling.driver import Loop
from jaxdiff.types import Params, Tokens

Arrays = tuple[Rows, Loop]


@functools.partial(jax.jit, static_argnames=("spec", "mesh"), donate_argnames="cache")
def prefill(
    spec: ModelSpec,
    mesh: Mesh,
    params: Params,
    prompt: Tokens,
    cache: paged.PagedCache,
    start: Int[Array, ""],
) -> paged.PagedCache:
    """Returns the cache with the next chunk of a prompt, from `start` on. No sampler has a say."""
    spec = dataclasses.replace(spec, paged=False)

    def on_device(shared: tuple[Params, Array], own: Any) -> paged.PagedCache:
        params, start = shared
        prompt, cache = jax.tree.map(lambda x: x[0], own)
        return paged.prefill(spec.network(params), prompt, cache, start)

    with spec.matmul_precision():
        cache = sharding.on_each_device(mesh, on_device, (params, start), (prompt, cache))
    return _placed(mesh, cache)


@functools.partial(jax.jit, static_argnames=("mesh", "count"))
def repeated(mesh: Mesh, row: Arrays, count: int) -> Arrays:
    """Returns new arrays with `count` copies of a batch's one row."""
    return _placed(mesh, jax.tree.map(lambda x: jnp.concatenate([x] * count, axis=1), row))


@functools.partial(jax.jit, static_argnames="mesh")
def row_of(mesh: Mesh, batch: Arrays, place: Int[Array, ""]) -> Arrays:
    """Returns one row as a batch of its own."""

    def take(x: Array) -> Array:
        copies = x.shape[1] // batch[0].seeds.shape[1]  # Candidates and beams have several.
        return jax.lax.dynamic_slice_in_dim(x, place * copies, copies, axis=1)

    return _placed(mesh, jax.tree.map(take, batch))


def _placed(mesh: Mesh, arrays: Any) -> Any:
    """Returns the arrays split by rows. Another layout would compile every function again."""
    return jax.lax.with_sharding_constraint(arrays, sharding.by_rows(mesh))
