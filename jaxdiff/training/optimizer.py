"""The optimiser and its learning-rate schedule."""

from typing import Any

import optax
from ml_collections import ConfigDict

from jaxdiff.networks import Params, is_layer_matrix
from jaxdiff.networks.lora import is_adapter


def learning_rate(train: ConfigDict) -> optax.Schedule:
    """A linear warm-up, whose first step is already above zero, then a cosine."""
    warmup, peak = int(train.warmup_fraction * train.steps), train.learning_rate
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, max(train.steps, 1), peak * train.final_rate_fraction
    )


def make_optimizer(train: ConfigDict) -> optax.GradientTransformation:
    rate, decay = learning_rate(train), train.weight_decay
    if train.optimizer == "muon":
        # consistent_rms gives Muon's updates the size of AdamW's, so that one learning rate serves both.
        rule = optax.contrib.muon(rate, weight_decay=decay, consistent_rms=0.2, muon_weight_dimension_numbers=_matrices)
    else:
        rule = optax.adamw(rate, weight_decay=decay, mask=_decayed)
    return optax.chain(optax.clip_by_global_norm(train.clip_norm) if train.clip_norm else optax.identity(), rule)


def _decayed(params: Params) -> dict[str, bool]:
    return {name: array.ndim > 1 for name, array in params.items()}


def _matrices(params: Params) -> dict[str, Any]:
    """Muon takes the layers' matrices or their adapters, and leaves the rest to Adam."""
    return {
        name: optax.contrib.MuonDimensionNumbers() if is_layer_matrix(name) or is_adapter(name) else None
        for name in params
    }
