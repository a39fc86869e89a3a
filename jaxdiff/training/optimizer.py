"""The optimiser and its learning-rate schedule."""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import ArrayLike

from jaxdiff import networks
from jaxdiff.networks import NetworkSpec, lora
from jaxdiff.settings import TrainSettings
from jaxdiff.types import Params

_RATES_AT_A_TIME = 1024


def learning_rate(train: TrainSettings) -> optax.Schedule:
    """A linear warm-up, whose first step is already above zero, then a cosine."""
    warmup_steps = int(train.warmup_fraction * train.steps)
    return optax.warmup_cosine_decay_schedule(
        init_value=train.learning_rate / (warmup_steps + 1),
        peak_value=train.learning_rate,
        warmup_steps=warmup_steps,
        decay_steps=max(train.steps, 1),
        end_value=train.learning_rate * train.final_rate_fraction,
    )


def rate_at(train: TrainSettings, index: int) -> np.float32:
    """The learning rate of a step, on the host. Steps count from 0."""
    block, place = divmod(index, _RATES_AT_A_TIME)
    return _rates(train, block)[place]


def make_optimizer(
    train: TrainSettings, spec: NetworkSpec, rate: ArrayLike
) -> optax.GradientTransformation:
    """Clipping, and then AdamW or Muon, for one step at this learning rate."""

    def schedule(_: ArrayLike) -> ArrayLike:
        """Checkpoints hold the step count that optax keeps for a schedule, and not for a number."""
        return rate

    if train.optimizer == "muon":
        rule = optax.contrib.muon(
            schedule,
            weight_decay=train.weight_decay,
            consistent_rms=0.2,  # Updates of the size of AdamW's, so that one rate serves both.
            muon_weight_dimension_numbers=functools.partial(_for_muon, spec),
        )
    else:
        rule = optax.adamw(schedule, weight_decay=train.weight_decay, mask=_decayed)
    clipping = optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity()
    return optax.chain(clipping, rule)


@functools.lru_cache(maxsize=2)
def _rates(train: TrainSettings, block: int) -> np.ndarray:
    """Many at a time, since the host must wait for the device to compute any."""
    indices = block * _RATES_AT_A_TIME + np.arange(_RATES_AT_A_TIME)
    return np.asarray(jax.jit(learning_rate(train))(indices), np.float32)


def _decayed(params: Params) -> dict[str, bool]:
    return {name: array.ndim > 1 for name, array in params.items()}


def _for_muon(spec: NetworkSpec, params: Params) -> dict[str, Any]:
    """Muon takes the layers' matrices or their adapters, and leaves the rest to Adam."""
    matrices = networks.weight_roles(spec).layer_matrices
    as_matrix = optax.contrib.MuonDimensionNumbers()
    return {
        name: as_matrix if name in matrices or lora.is_factor(name) else None for name in params
    }
