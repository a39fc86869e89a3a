"""Each GPU kernel against its plain version, in bfloat16: the largest relative error, and the time of both."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workload import Workload
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.attention import KeysValues, Prefix, attend
from jaxdiff.types import Head


def compare(work: Workload, names: list[str]) -> dict[str, Any]:
    rng, (size, width, heads, _) = np.random.default_rng(0), work.bart.values()

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    def best_logit(kernel: bool, hidden: jax.Array, table: jax.Array, bias: jax.Array) -> jax.Array:
        head = Head(table, bias, "bfloat16", kernel)  # Tokens may differ where rounding breaks a tie; logits may not.
        return vocabulary_head.logits_at(hidden, head, vocabulary_head.argmax(hidden, head))

    def normalizer(kernel: bool, hidden: jax.Array, table: jax.Array, bias: jax.Array) -> Any:
        return _with_gradient(vocabulary_head.log_normalizer, hidden, Head(table, bias, "bfloat16", kernel))

    def attention(causal: bool, kernel: bool, *arrays: jax.Array) -> Any:
        visible = Prefix(jnp.linspace(1, arrays[1].shape[2], 16).astype(jnp.int32), causal)
        return _with_gradient(lambda q, *kv: attend(q, KeysValues(*kv), visible, cudnn=kernel), *arrays)

    def heads_of(*lengths: int) -> list[jax.Array]:
        return [normal(16, heads, length, width // heads).astype(jnp.bfloat16) for length in lengths]

    projection = [normal(16, 128, width), normal(size, width) * width**-0.5, normal(size)]
    cases: dict[str, tuple[Callable, list[jax.Array]]] = {
        "argmax": (best_logit, projection),
        "log-sum-exp": (normalizer, projection),
        "cross-attention": (functools.partial(attention, False), heads_of(128, 512, 512)),
        "causal attention": (functools.partial(attention, True), heads_of(127, 127, 127)),
    }
    return {name: _compare(work, *cases[name]) for name in names}


def _with_gradient(function: Callable, *arrays: Any) -> Any:
    value, backward = jax.vjp(function, *arrays)
    return value, backward(jnp.cos(jnp.arange(value.size)).reshape(value.shape).astype(value.dtype))


def _compare(work: Workload, function: Callable, arrays: list[jax.Array]) -> dict[str, float]:
    compiled = jax.jit(function, static_argnums=0)

    def run(kernel: bool) -> list[jax.Array]:
        return jax.block_until_ready(jax.tree.leaves(compiled(kernel, *arrays)))

    pairs = [[np.asarray(x, np.float32) for x in pair] for pair in zip(run(True), run(False), strict=True)]
    return {
        "error": float(np.max([np.abs(ours - plain).max() / np.abs(plain).max() for ours, plain in pairs])),
        "kernel_seconds": work.seconds(lambda: run(True)),
        "plain_seconds": work.seconds(lambda: run(False)),
    }
