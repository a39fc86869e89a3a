"""y = Wx + b for sampling, with W in the form that the device reads fastest, or in int8.

In int8 each output's weights are cut into groups of 32, and a group is w ≈ s·q with a scale of its
own. The tokens are not rounded to 8 bits: a few large channels would crush the rest (Dettmers et
al., 2022). No result depends on the other tokens of a batch.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.ops import rounded, tuned
from jaxdiff.ops.cpu import panels
from jaxdiff.types import GROUP, Frozen, Matrix, Packed, Panels, Standardized, Table
from jaxdiff.utils.integers import round_up

_LARGEST_INT8 = 127


@functools.partial(jax.jit, static_argnames=("dtype", "in_panels", "transpose"))
def pack(weights: Array, dtype: str, in_panels: bool, transpose: bool = False) -> Matrix | Panels:
    """Returns weights of shape [outputs, inputs], or their transpose, as `project` reads them."""
    weights = weights.T if transpose else weights
    matrix = quantize(weights) if dtype == "int8" else Matrix(weights.astype(dtype))
    return panels.pack(matrix) if in_panels else matrix


@functools.partial(jax.jit, static_argnames="in_panels")
def quantize_table(table: Float[Array, "vocabulary width"], in_panels: bool) -> Standardized:
    """Returns a vocabulary projection in int8, with each column standardized first.

    Where a column is nearly constant, a network's last states can be huge: GPT-2's reach 300 times
    the median. They would multiply that column's rounding errors.
    """
    mean = table.mean(axis=0, dtype=jnp.float32)
    spread = jnp.sqrt(jnp.square(table - mean).mean(axis=0))
    spread = jnp.where(spread > 0, spread, 1.0)
    return Standardized(pack((table - mean) / spread, "int8", in_panels), mean, spread)


def quantize(weights: Float[Array, "outputs inputs"]) -> Matrix:
    """Returns q = round(w/s), with s = max |w| / 127 over a group, rounded up to bfloat16."""
    outputs, inputs = weights.shape
    padded = jnp.pad(weights, ((0, 0), (0, round_up(inputs, GROUP) - inputs)))
    groups = padded.reshape(outputs, -1, GROUP).astype(jnp.float32)
    exact = jnp.maximum(abs(groups).max(axis=2) / _LARGEST_INT8, jnp.finfo(jnp.float32).tiny)
    scales = jax.lax.reduce_precision(exact * (1 + 2**-8), exponent_bits=8, mantissa_bits=7)
    values = jnp.round(groups / scales[..., None]).astype(jnp.int8)
    return Matrix(values.reshape(outputs, -1)[:, :inputs], scales.astype(jnp.bfloat16))


def dequantize(matrix: Matrix) -> Float[Array, "*outputs inputs"]:
    """Returns the weights that the matrix stands for, in float32."""
    values = matrix.values.astype(jnp.float32)
    if matrix.scales is None:
        return values
    return values * jnp.repeat(matrix.scales, GROUP, axis=-1)[..., : values.shape[-1]]


def rows(table: Table, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
    """Returns table[ids], in whatever form the table is."""
    if isinstance(table, Standardized):
        return table.mean + table.spread * rows(table.matrix, ids)
    if isinstance(table, Frozen):
        assert table.rows is not None
        return table.rows[ids]
    if isinstance(table, Panels):
        return dequantize(panels.rows(table, ids))
    picked = jax.tree.map(lambda x: x[ids], table)
    return dequantize(picked) if isinstance(picked, Matrix) else picked


def project(
    inputs: Float[Array, "*rows inputs"],
    matrices: Sequence[Matrix | Panels | Frozen],
    biases: Sequence[Array | None],
    dtype: str = "float32",
) -> list[Float[Array, "*rows outputs"]]:
    """Returns Wx + b for each matrix, in float32 whatever the `dtype` of the products."""
    if isinstance(matrices[0], Panels):
        return panels.project(inputs, matrices, biases)  # type: ignore[arg-type]
    products = (_product(inputs, matrix, dtype) for matrix in matrices)  # type: ignore[arg-type]
    return [y if b is None else y + b for y, b in zip(products, biases, strict=True)]


def project_table(
    hidden: Float[Array, "*rows width"], table: Packed, bias: Array, dtype: str
) -> Float[Array, "*rows vocabulary"]:
    """Returns hidden·tableᵀ + bias."""
    if not isinstance(table, Standardized):
        return project(hidden, [table], [bias], dtype)[0]
    shared = (hidden * table.mean).sum(axis=-1, keepdims=True)
    return shared + project_table(hidden * table.spread, table.matrix, bias, dtype)


def _product(inputs: Array, matrix: Matrix | Frozen, dtype: str) -> Array:
    if isinstance(matrix, Frozen):
        return rounded.frozen_matmul(inputs, matrix)
    weights = (matrix.values if matrix.scales is None else dequantize(matrix)).astype(dtype)
    tokens = inputs.reshape(-1, inputs.shape[-1]).astype(dtype)
    matmul = functools.partial(jnp.matmul, preferred_element_type=jnp.float32)
    if sharding.on_cpu():
        outputs = tuned.by_columns(functools.partial(matmul, weights), tokens)
    else:
        outputs = matmul(tokens, weights.T)
    return outputs.reshape(*inputs.shape[:-1], len(weights))
