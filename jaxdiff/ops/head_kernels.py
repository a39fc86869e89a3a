"""Pallas (Triton) kernels for the vocabulary head.

A tile of logits lives in registers and is never stored. Off a GPU the kernels run in Pallas's
interpreter, which is for tests.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.types import Head, Hidden
from jaxdiff.utils.integers import round_up

# Triton's blocks are powers of two.
ROWS = 128
TOKENS = 128
DEPTH = 64
# Two for each multiprocessor of an H100. With few rows, the vocabulary is split to reach it.
_PROGRAMS = 264
_LOWEST = float(jnp.finfo(jnp.float32).min)

HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.triton") is not None
NEEDS_TRITON = "The head's kernels need Pallas's Triton backend, which jax 0.12.2 removed."


def log_normalizer(hidden: Hidden, head: Head) -> Float[Array, "batch length"]:
    """Returns log Σ_v exp(logit_v), from each share of the vocabulary. It has no gradient."""
    tops, masses = _reduce(_add_mass, jnp.float32, hidden, head)
    return jax.nn.logsumexp(tops + jnp.log(masses), axis=-1)


def argmax(hidden: Hidden, head: Head) -> Int[Array, "batch length"]:
    """Returns the likeliest token at each position, and the first of them in a tie."""
    tops, tokens = _reduce(_keep_best, jnp.int32, hidden, head)
    return jnp.take_along_axis(tokens, tops.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


def scaled_softmax(
    hidden: Hidden,
    head: Head,
    normalizer: Float[Array, "batch length"],
    scale: Float[Array, "batch length"],
) -> Float[Array, "batch length vocabulary"]:
    """Returns exp(logits - normalizer)·scale, in the matmuls' type.

    This is the gradient at the logits, for a slice of the table.
    """
    states, table, bias = _operands(hidden, head, round_up(head.bias.size, TOKENS))
    columns = [_pad_to(x.ravel(), len(states)) for x in (normalizer, scale)]
    by_row = pl.BlockSpec((ROWS,), lambda row, _: (row,))
    weights = _call(
        _softmax_kernel,
        (states, table, bias, *columns),
        grid=(len(states) // ROWS, len(bias) // TOKENS),
        in_specs=[*_operand_specs(table), by_row, by_row],
        out_specs=pl.BlockSpec((ROWS, TOKENS), lambda row, block: (row, block)),
        out_shape=jax.ShapeDtypeStruct((len(states), len(bias)), head.dtype),
    )
    return weights[: scale.size, : head.bias.size].reshape(*scale.shape, -1)


def _tile(hidden: Any, table: Any, bias: Any, start: Array) -> Float[Array, "ROWS TOKENS"]:
    def add(index: Array, total: Array) -> Array:
        depth = pl.ds(index * DEPTH, DEPTH)
        left = hidden[:, depth]
        right = table[pl.ds(start, TOKENS), depth]
        return total + jax.lax.dot_general(
            left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32
        )

    zeros = jnp.zeros((ROWS, TOKENS), jnp.float32)
    unbiased = jax.lax.fori_loop(0, hidden.shape[1] // DEPTH, add, zeros)
    return unbiased + bias[pl.ds(start, TOKENS)][None, :]


def _softmax_kernel(
    hidden: Any, table: Any, bias: Any, normalizer: Any, scale: Any, weights: Any
) -> None:
    scores = _tile(hidden, table, bias, pl.program_id(1) * TOKENS)
    probabilities = jnp.exp(scores - normalizer[...][:, None])
    weights[...] = (probabilities * scale[...][:, None]).astype(weights.dtype)


def _add_mass(top: Array, mass: Array, scores: Array, _: Array) -> tuple[Array, Array]:
    new_top = jnp.maximum(top, scores.max(axis=1))
    old_mass = mass * jnp.exp(top - new_top)
    new_mass = jnp.exp(scores - new_top[:, None]).sum(axis=1)
    return new_top, old_mass + new_mass


def _keep_best(top: Array, token: Array, scores: Array, tokens: Array) -> tuple[Array, Array]:
    best = scores.max(axis=1)
    first = jnp.where(scores == best[:, None], tokens, jnp.iinfo(jnp.int32).max).min(axis=1)
    return jnp.maximum(top, best), jnp.where(best > top, first, token)


def _reduce_kernel(
    visit: Callable, blocks: int, hidden: Any, table: Any, bias: Any, top: Any, other: Any
) -> None:
    first_block = pl.program_id(1) * blocks

    def body(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # A block past the end is moved back to fit, which saves copying the table to pad it.
        due = (first_block + index) * TOKENS
        start = jnp.minimum(due, bias.shape[0] - TOKENS)
        tokens = start + jax.lax.broadcasted_iota(jnp.int32, (ROWS, TOKENS), 1)
        is_new = tokens >= due
        scores = jnp.where(is_new, _tile(hidden, table, bias, start), -jnp.inf)
        return visit(*carry, scores, tokens)

    nothing = jnp.full(ROWS, _LOWEST, jnp.float32), jnp.zeros(ROWS, other.dtype)
    top[...], other[...] = jax.lax.fori_loop(0, blocks, body, nothing)


def _reduce(visit: Callable, dtype: Any, hidden: Hidden, head: Head) -> list[Array]:
    """Returns the largest logit and what `visit` keeps, by position and vocabulary share."""
    states, table, bias = _operands(hidden, head, max(head.bias.size, TOKENS))
    row_blocks = len(states) // ROWS
    token_blocks = pl.cdiv(len(bias), TOKENS)
    blocks = pl.cdiv(token_blocks, pl.cdiv(_PROGRAMS, row_blocks))
    shares = pl.cdiv(token_blocks, blocks)
    results = _call(
        functools.partial(_reduce_kernel, visit, blocks),
        (states, table, bias),
        grid=(row_blocks, shares),
        in_specs=_operand_specs(table),
        out_specs=[pl.BlockSpec((None, ROWS), lambda row, share: (share, row))] * 2,
        out_shape=[
            jax.ShapeDtypeStruct((shares, len(states)), kind) for kind in (jnp.float32, dtype)
        ],
    )
    batch, length = hidden.shape[:2]
    return [x.T[: batch * length].reshape(batch, length, shares) for x in results]


def _operands(hidden: Hidden, head: Head, tokens: int) -> tuple[Array, Array, Array]:
    flat = jax.lax.collapse(hidden, 0, 2)
    width = round_up(hidden.shape[-1], DEPTH)
    return (
        _pad_to(flat.astype(head.dtype), round_up(len(flat), ROWS), width),
        _pad_to(head.table.astype(head.dtype), tokens, width),
        _pad_to(head.bias, tokens, value=-jnp.inf),
    )


def _operand_specs(table: Array) -> list[pl.BlockSpec]:
    return [
        pl.BlockSpec((ROWS, table.shape[1]), lambda row, _: (row, 0)),
        pl.BlockSpec(),
        pl.BlockSpec(),
    ]


def _pad_to(x: Array, *shape: int, value: float = 0.0) -> Array:
    padding = [(0, new - old) for new, old in zip(shape, x.shape, strict=True)]
    return jnp.pad(x, padding, constant_values=value)


def _call(kernel: Callable, operands: tuple[Array, ...], **layout: Any) -> Any:
    if not sharding.on_gpu():
        return pl.pallas_call(kernel, **layout, interpret=True)(*operands)
    require(HAS_TRITON, NEEDS_TRITON)
    triton = importlib.import_module("jax.experimental.pallas.triton")
    # Naming Triton's parameters selects it; the default backend differs between releases of JAX.
    settings = triton.CompilerParams(num_warps=8, num_stages=3)
    return pl.pallas_call(kernel, **layout, compiler_params=settings)(*operands)
