"""Weights in the order in which `project.inc` reads them, and the call of that kernel.

A panel holds 32 outputs, and is read in steps. A step has one input's weights, or in bfloat16 and
int8 two inputs', since one instruction takes both. Step i is stored in stream i mod 8.
"""

import dataclasses
import datetime
import functools
import platform
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.types import GROUP, TIMED_TOKENS, Matrix, Panels
from jaxdiff.utils import memo
from jaxdiff.utils.integers import round_up

PANEL = 32
STREAMS = 8
TYPES = ("float32", "bfloat16", "float16", "int8")  # in the order of `Type` in kernels.h
_TIMED_BYTES = 2**27  # more than a cache holds
_FEWEST_TIMED_BYTES = 2**24


def narrowest_type(weights: Float[Array, "outputs inputs"]) -> str:
    """Returns the smallest float type that holds every weight exactly."""
    if weights.dtype != jnp.float32:
        return weights.dtype.name
    fits = zip(("bfloat16", "float16"), _fits_16_bits(weights), strict=True)
    return next((name for name, is_exact in fits if is_exact), "float32")


@jax.jit
def _fits_16_bits(weights: Array) -> list[Array]:
    # The barrier keeps XLA from dropping a conversion there and back.
    narrow = jax.lax.optimization_barrier([weights.astype(x) for x in (jnp.bfloat16, jnp.float16)])
    return [(x.astype(jnp.float32) == weights).all() for x in narrow]


def pack(matrix: Matrix) -> Panels:
    """Returns the same weights in panels, with zeros up to a whole panel and a whole group."""
    outputs, inputs = matrix.values.shape
    dtype = matrix.values.dtype.name
    spare_outputs = 0, round_up(outputs, PANEL) - outputs
    values = jnp.pad(_bits(matrix.values), (spare_outputs, (0, round_up(inputs, GROUP) - inputs)))
    panels = len(values) // PANEL
    values = values.reshape(panels, PANEL, -1, STREAMS, _inputs_together(dtype))
    values = values.transpose(3, 0, 2, 1, 4)
    scales = jnp.zeros((outputs, 0), jnp.uint16) if matrix.scales is None else _bits(matrix.scales)
    scales = jnp.pad(scales, (spare_outputs, (0, 0)))
    scales = scales.reshape(panels, PANEL, scales.shape[1]).swapaxes(1, 2)
    return Panels(values, scales, dtype, outputs, inputs)


def rows(matrix: Panels, ids: Int[Array, "*ids"]) -> Matrix:
    """Returns the inverse of `pack`, for some outputs."""
    panel, output = jnp.divmod(ids, PANEL)
    in_order = matrix.values[:, panel, :, output].swapaxes(-3, -2)
    bits = jax.lax.collapse(in_order, -3)[..., : matrix.inputs]
    values = jax.lax.bitcast_convert_type(bits, matrix.dtype)
    if matrix.dtype != "int8":
        return Matrix(values)
    return Matrix(values, jax.lax.bitcast_convert_type(matrix.scales[panel, :, output], "bfloat16"))


def project(
    inputs: Float[Array, "*rows inputs"], matrices: Sequence[Panels], biases: Sequence[Array | None]
) -> list[Float[Array, "*rows outputs"]]:
    """Returns Wx + b for each matrix. It has no gradient."""
    if {matrix.inputs for matrix in matrices} != {inputs.shape[-1]}:
        raise TypeError(f"Inputs of shape {inputs.shape} do not fit the weights.")
    wanted = matrices[0].wanted
    if wanted is None or wanted.shape != inputs.shape[:-1]:
        wanted = jnp.ones(inputs.shape[:-1], bool)
    tokens = inputs.reshape(-1, inputs.shape[-1]).astype(jnp.float32)
    arguments = []
    for matrix, bias in zip(matrices, biases, strict=True):
        arguments += [matrix.values, matrix.scales, jnp.zeros(0) if bias is None else bias]
    results = [jax.ShapeDtypeStruct((len(tokens), x.outputs), jnp.float32) for x in matrices]
    call = jax.ffi.ffi_call("jaxdiff_project", results, vmap_method="sequential")
    types = np.array([TYPES.index(matrix.dtype) for matrix in matrices], np.int32)
    outputs = call(tokens, wanted.ravel().astype(jnp.uint8), *arguments, types=types)
    return [x.reshape(*inputs.shape[:-1], x.shape[1]) for x in outputs]


def pass_costs(matrices: Sequence[Panels]) -> Float[np.ndarray, "timed"]:
    """Times the products with each number of TIMED_TOKENS on this machine, relative to the first.

    A tiny network is not timed. Its products cost nothing beside the rest of a pass.
    """
    local = jax.tree.map(lambda x: x.addressable_data(0), list(matrices))
    ends = np.cumsum([matrix.values.nbytes for matrix in local])
    if ends[-1] < _FEWEST_TIMED_BYTES:
        return np.ones(len(TIMED_TOKENS), np.float32)
    timed = local[: np.searchsorted(ends, _TIMED_BYTES) + 1]
    if not memo.is_on():
        return _timed(timed)
    # It is kept for a day only, in case the machine was busy.
    machine = platform.node(), sharding.cpu_cores(), datetime.date.today()
    shapes = [(x.dtype, x.outputs, x.inputs) for x in timed]
    return memo.kept(f"pass costs {machine} {shapes}", functools.partial(_timed, timed))


def _timed(matrices: Sequence[Panels]) -> Float[np.ndarray, "timed"]:
    seconds = np.zeros((4, len(TIMED_TOKENS)), np.float32)
    for turn, which in np.ndindex(seconds.shape):
        began = time.perf_counter()
        jax.block_until_ready(_one_after_another(matrices, TIMED_TOKENS[which]))
        seconds[turn, which] = time.perf_counter() - began
    least = np.maximum.accumulate(seconds.min(axis=0))
    return least / least[0]


@jax.jit
def _one_after_another(matrices: Sequence[Panels], tokens: Int[Array, ""]) -> Array:
    wanted = jnp.arange(TIMED_TOKENS[-1]) < tokens
    last = jnp.ones((1, 1))
    for matrix in matrices:
        inputs = jnp.full((len(wanted), matrix.inputs), 1 + abs(last[0, 0]) % 1)
        [last] = project(inputs, [dataclasses.replace(matrix, wanted=wanted)], [None])
    return last[0, 0]


def _inputs_together(dtype: str) -> int:
    return 2 if dtype in ("bfloat16", "int8") else 1


def _bits(values: Array) -> Array:
    """Returns the bits as integers. XLA would widen all 16-bit floats in order to move a few."""
    return jax.lax.bitcast_convert_type(values, f"uint{8 * values.dtype.itemsize}")
