"""Low-rank adaptation (Hu et al., 2022): a frozen matrix W acts as W + AB, and only A and B are trained."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxdiff.networks.layers import Linear

_A, _B = ".adapter.lora_a", ".adapter.lora_b"


def attach(layer: Linear, rank: int, rngs: nnx.Rngs) -> None:
    """B starts at zero, so the layer is unchanged."""
    init = jax.nn.initializers.normal(layer.in_features**-0.5)
    layer.adapter = nnx.LoRA(
        layer.in_features, rank, layer.out_features, dtype=layer.dtype, a_initializer=init, rngs=rngs
    )


def is_adapter(name: str) -> bool:
    return name.endswith((_A, _B))


def merge(params: dict[str, Array]) -> dict[str, Array]:
    """The weights of the same network without adapters."""
    merged = {name: array for name, array in params.items() if not is_adapter(name)}
    for layer in (name.removesuffix(_A) for name in params if name.endswith(_A)):
        change = jnp.matmul(params[layer + _A], params[layer + _B], precision="highest")
        merged[layer + ".kernel"] = params[layer + ".kernel"] + change
    return merged
