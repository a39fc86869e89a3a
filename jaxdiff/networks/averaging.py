"""Which weights are trained, and the moving average of those.

Under LoRA it is the update AB that is averaged. The product of an averaged A and an averaged B is
another matrix, which no step had. Frozen weights are their own average, and are left out.
"""

import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike

from jaxdiff.networks import lora, weight_roles
from jaxdiff.networks.base import NetworkSpec
from jaxdiff.types import Params


def trainable(spec: NetworkSpec, freeze_embeddings: bool, params: Params) -> Params:
    """Returns the weights that train. Adapters freeze the layers' matrices and the embeddings."""
    roles = weight_roles(spec)
    frozen = roles.embeddings if freeze_embeddings else frozenset()
    if spec.lora_rank:
        frozen = roles.embeddings | roles.layer_matrices
    return {name: array for name, array in params.items() if name not in frozen}


def start(trained: Params) -> Params:
    """Returns the average of the `trainable` weights at one step alone."""
    return lora.multiply_out(trained)


def update(average: Params, trained: Params, decay: float, step: ArrayLike) -> Params:
    """Returns d·average + (1 − d)·weights, where d = min(decay, k/(k + 9)) after k steps.

    Without the shorter memory at first, the initial weights would linger. `step` counts from 0.
    """
    share = 1 - jnp.minimum(decay, (step + 1) / (step + 10))
    return optax.incremental_update(start(trained), average, share)  # type: ignore[return-value]


def averaged_weights(params: Params, average: Params) -> Params:
    """Returns the frozen weights of `params` with the average of the others, and no adapters."""
    without_factors = {name: x for name, x in params.items() if not lora.is_factor(name)}
    return lora.merge(without_factors | average)
