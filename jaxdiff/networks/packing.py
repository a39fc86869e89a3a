"""A network's weights in the form that a sampler, or a training step, reads fastest."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool

from jaxdiff import networks
from jaxdiff.networks.base import NETWORKS, NetworkSpec
from jaxdiff.networks.layers import Embedding, Linear, Runtime
from jaxdiff.ops import projection, rounded
from jaxdiff.ops.cpu import panels
from jaxdiff.types import Frozen, Panels, Params
from jaxdiff.utils.memo import memoized

PASS_COSTS = "pass costs"  # no module's weight has a space in its name


class _Packable(NamedTuple):
    """The names of the weights whose modules can read a packed form."""

    kernels: frozenset[str]  # of shape [inputs, outputs]
    head: frozenset[str]  # the vocabulary projection, which may also embed the tokens


def pack(spec: NetworkSpec, runtime: Runtime, weights: Mapping[str, Array], int8: bool) -> Params:
    """Converts one weight at a time, so that weights in files are never in memory twice.

    The CPU kernels get each matrix in the narrowest type that holds it exactly.
    """
    kernels, head = _packable(spec)
    in_panels = runtime.cpu_kernels
    if not (in_panels or int8):  # A plain table is already laid out as a Matrix.
        head = frozenset()
    shapes = networks.param_shapes(spec)
    packed: dict[str, Any] = {}
    for name in sorted(weights, key=lambda name: name not in head):  # the largest first
        x = weights[name]
        if x.shape != shapes[name].shape:  # A pretrained model never uses its added tokens.
            x = _repeat_last(x, shapes[name].shape[0])
        if name not in kernels | head:
            packed[name] = x.astype(jnp.float32)
        elif int8 and name in head:
            packed[name] = projection.quantize_table(x, in_panels)
        else:
            dtype = "int8" if int8 else panels.narrowest_type(x) if in_panels else runtime.dtype
            packed[name] = projection.pack(x, dtype, in_panels, transpose=name in kernels)
        jax.block_until_ready(packed[name])
    # Another's network may mix its tokens in ways that leaving some out would change.
    if in_panels and spec.kind in NETWORKS.built_in:
        packed[PASS_COSTS] = panels.pass_costs([packed[name] for name in sorted(kernels)])
    return packed


def freeze(
    spec: NetworkSpec, runtime: Runtime, params: Params, trained: Collection[str]
) -> dict[str, Frozen]:
    """Returns the matrices that are not `trained` in int16, if the `runtime` multiplies in that."""
    if runtime.rounded != "int16":
        return {}
    kernels, head = _packable(spec)
    frozen = sorted((kernels | head) - set(trained))
    return {name: rounded.freeze(params[name], transposed=name in head) for name in frozen}


def with_frozen(spec: NetworkSpec, params: Params, frozen: dict[str, Frozen]) -> dict[str, Any]:
    """Returns the weights with those of `freeze`. Tokens are still embedded in float32."""
    tables = _packable(spec).head & frozen.keys()
    return params | frozen | {name: frozen[name]._replace(rows=params[name]) for name in tables}


def only(params: Params, wanted: Bool[Array, "batch length"]) -> dict[str, Any]:
    """Returns weights that the CPU kernels multiply with just these tokens of a call."""

    def mark(x: Any) -> Any:
        return dataclasses.replace(x, wanted=wanted) if isinstance(x, Panels) else x

    return jax.tree.map(mark, params, is_leaf=lambda x: isinstance(x, Panels))


@functools.partial(jax.jit, static_argnames="rows")
def _repeat_last(table: Array, rows: int) -> Array:
    # As integers, or XLA would widen all of a table in 16 bits.
    bits = table.view(f"uint{8 * table.dtype.itemsize}")
    return jnp.take(bits, jnp.arange(rows), axis=0, mode="clip").view(table.dtype)


@memoized
def _packable(spec: NetworkSpec) -> _Packable:
    matrices = networks.weight_roles(spec).layer_matrices
    kernels, head = set(), set()

    def find(params: Params) -> None:
        network = networks.bind(spec, Runtime(), params)
        for path, module in nnx.iter_modules(network):
            name = ".".join(map(str, path))
            if isinstance(module, Linear) and f"{name}.kernel" in matrices:
                kernels.add(f"{name}.kernel")
            if isinstance(module, Embedding) and module.table is network.head().table:
                head.add(f"{name}.embedding")

    jax.eval_shape(find, networks.param_shapes(spec))
    return _Packable(frozenset(kernels), frozenset(head))
