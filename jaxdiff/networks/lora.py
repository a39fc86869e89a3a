"""Low-rank adaptation (Hu et al., 2022): a frozen matrix W acts as W + AB, and A and B train."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool

from jaxdiff.networks.layers import GatedFactor, Linear
from jaxdiff.types import Params

_A = ".adapter.lora_a"
_B = ".adapter.lora_b"
_UPDATE = ".adapter.update"


def attach(layer: Linear, rank: int, rngs: nnx.Rngs) -> None:
    """Gives the layer an adapter. B starts at zero, so the layer is unchanged."""
    init = jax.nn.initializers.normal(layer.in_features**-0.5)
    layer.adapter = nnx.LoRA(
        layer.in_features,
        rank,
        layer.out_features,
        dtype=layer.dtype,
        a_initializer=init,
        rngs=rngs,
    )


def is_factor(name: str) -> bool:
    """Returns whether the weight is an A or a B."""
    return name.endswith((_A, _B))


def gated(params: Params, where: Bool[Array, "batch length"]) -> dict[str, Any]:
    """Returns the weights with adapters that act only at these tokens of a call."""
    return params | {name: GatedFactor(x, where) for name, x in params.items() if name.endswith(_B)}


def multiply_out(params: Params) -> Params:
    """Returns the weights with each pair of factors replaced by its update, the product AB."""
    result = {name: array for name, array in params.items() if not is_factor(name)}
    for layer in (name.removesuffix(_A) for name in params if name.endswith(_A)):
        update = jnp.matmul(params[layer + _A], params[layer + _B], precision="highest")
        result[layer + _UPDATE] = update
    return result


def merge(params: Params) -> Params:
    """Returns the network's weights without adapters, from factors or from their products."""
    merged = multiply_out(params)
    for name in [name for name in merged if name.endswith(_UPDATE)]:
        kernel = name.removesuffix(_UPDATE) + ".kernel"
        merged[kernel] = merged[kernel] + merged.pop(name)
    return merged
