"""Each GPU kernel beside its plain version, on the same random inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.attention import KeysValues, attend
from jaxdiff.types import Head, Prefix

TOLERANCE = 0.03  # of `Case.error`; bfloat16 rounds each matmul's inputs by up to 0.004


class Case(NamedTuple):
    """A computation that can run with a kernel or without, and its inputs."""

    function: Callable[..., Any]  # of whether to use the kernel, and then of the arrays
    arrays: list[Array]

    def run(self, kernel: bool) -> list[Array]:
        """Returns its values and gradients, once the device has finished them."""
        return jax.block_until_ready(jax.tree.leaves(_call(self.function, kernel, *self.arrays)))

    def error(self) -> float:
        """Returns the largest max|fused − plain| / max|plain| among the values and gradients."""
        errors = []
        for fused, plain in zip(self.run(kernel=True), self.run(kernel=False), strict=True):
            fused_values = np.asarray(fused, np.float32)
            plain_values = np.asarray(plain, np.float32)
            errors.append(np.abs(fused_values - plain_values).max() / np.abs(plain_values).max())
        return float(np.max(errors))  # Unlike Python's max, this keeps a NaN.


def head_cases(
    rows: int, length: int, width: int, vocabulary: int, dtype: str = "bfloat16"
) -> dict[str, Case]:
    """Returns a case for the head's argmax, and one for its log-sum-exp with the gradient."""
    hidden, table, bias = _normal((rows, length, width), (vocabulary, width), (vocabulary,))
    arrays = [hidden, table * width**-0.5, bias]
    return {
        "argmax": Case(functools.partial(_best_logit, dtype), arrays),
        "log-sum-exp": Case(functools.partial(_normalizer, dtype), arrays),
    }


def attention_cases(rows: int, heads: int, depth: int, target: int, source: int) -> dict[str, Case]:
    """Returns a case for each kind of mask. `target` and `source` are lengths."""

    def case(masking: str, keys: int) -> Case:
        arrays = _normal(*((rows, heads, length, depth) for length in (target, keys, keys)))
        return Case(
            functools.partial(_attention, masking), [x.astype(jnp.bfloat16) for x in arrays]
        )

    return {
        "cross-attention": case("lengths", source),
        "causal attention": case("causal", target),
        "masked attention": case("mask", source),
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call(function: Callable[..., Any], kernel: bool, *arrays: Array) -> Any:
    return function(kernel, *arrays)


def _normal(*shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def _best_logit(dtype: str, kernel: bool, hidden: Array, table: Array, bias: Array) -> Array:
    # Tokens may differ where rounding breaks a tie; their logits may not.
    head = Head(table, bias, dtype, kernel)
    return vocabulary_head.logits_at(hidden, head, vocabulary_head.argmax(hidden, head))


def _normalizer(dtype: str, kernel: bool, hidden: Array, table: Array, bias: Array) -> Any:
    return _with_gradient(vocabulary_head.log_normalizer, hidden, Head(table, bias, dtype, kernel))


def _attention(masking: str, kernel: bool, queries: Array, keys: Array, values: Array) -> Any:
    rows, _, width, _ = keys.shape
    lengths = jnp.linspace(2, width, rows).astype(jnp.int32)
    padded_in_front = (jnp.arange(width) >= width - lengths[:, None])[:, None]
    visible = padded_in_front if masking == "mask" else Prefix(lengths, causal=masking == "causal")
    context = KeysValues(keys, values)
    in_training = functools.partial(
        attend, visible=visible, kernel="cudnn_training" if kernel else "plain"
    )
    in_generation = attend(queries, context, visible, kernel="cudnn" if kernel else "plain")
    return _with_gradient(in_training, queries, context), in_generation


def _with_gradient(function: Callable[..., Array], *arrays: Any) -> Any:
    value, backward = jax.vjp(function, *arrays)
    cotangent = jnp.cos(jnp.arange(value.size)).reshape(value.shape)
    return value, backward(cotangent.astype(value.dtype))
