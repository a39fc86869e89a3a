"""Reads a model's weights, on whatever devices are here."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff import networks
from jaxdiff.distributed import sharding
from jaxdiff.errors import require, require_choice
from jaxdiff.networks import NetworkSpec, averaging, pretrained, weight_files
from jaxdiff.settings import TrainSettings
from jaxdiff.storage.checkpoint import best_step, restore, saved_steps
from jaxdiff.storage.migrate import averages_all_weights
from jaxdiff.storage.ownership import VALIDATION
from jaxdiff.types import Params
from jaxdiff.utils.files import read_log


def read_hugging_face(folder: Path, spec: NetworkSpec) -> Params:
    """Of a stock model or an export, a tensor at a time. Matrices in bfloat16 stay so."""
    tensors = pretrained.mapped_params(folder, spec)  # Refuses a wrong spec before it is built.
    missing = sorted(networks.param_shapes(spec).keys() - tensors.keys())
    require(not missing, f"{folder} lacks tensors ({len(missing)}): {', '.join(missing[:5])}.")
    matrices = networks.weight_roles(spec).layer_matrices
    layout = sharding.replicated(sharding.make_mesh())
    params = {}
    for name, tensor in tensors.items():
        stays = name in matrices and tensor.dtype == jnp.bfloat16
        params[name] = sharding.place(np.array(tensor, None if stays else np.float32), layout)
    return params


def read_trained(folder: Path, spec: NetworkSpec, step: int | None = None) -> tuple[int, Params]:
    """The weights as the optimiser left them, with any adapters, at `step` or the newest."""
    like = {"params": _replicated(networks.param_shapes(spec))}
    found = restore(folder, lambda _: like, step)
    return found.step, found.items["params"]


def read_final(
    folder: Path, spec: NetworkSpec, train: TrainSettings, checkpoint: str | int | None = None
) -> tuple[int, Params]:
    """The weights that are scored and exported: the moving average, if there is one."""
    step, params = _read_averaged(folder, spec, train, _chosen_step(folder, checkpoint))
    weight_files.require_finite(folder, params)
    return step, params


def _read_averaged(
    folder: Path, spec: NetworkSpec, train: TrainSettings, step: int | None
) -> tuple[int, Params]:
    if not train.ema_decay:
        return read_trained(folder, spec, step)
    params: Any = networks.param_shapes(spec)
    trained = averaging.trainable(spec, train.freeze_embeddings, params)

    def shapes(version: int) -> dict[str, Any]:
        if averages_all_weights(version) or len(trained) == len(params):
            return _replicated({"ema": params})
        return _replicated({"params": params, "ema": jax.eval_shape(averaging.start, trained)})

    step, items, _ = restore(folder, shapes, step)
    if "params" not in items:
        return step, items["ema"]
    return step, averaging.averaged_weights(items["params"], items["ema"])


def _replicated(shapes: Any) -> Any:
    layout = sharding.replicated(sharding.make_mesh())
    return jax.tree.map(lambda x: x.update(sharding=layout), shapes)


def _chosen_step(folder: Path, checkpoint: str | int | None) -> int | None:
    steps = saved_steps(folder)
    require(steps, f"{folder} has no checkpoint yet.")
    if checkpoint is None:
        return None
    require_choice("checkpoint", str(checkpoint), ["best", *map(str, steps)])
    if checkpoint != "best":
        return int(checkpoint)
    best = best_step(read_log(folder / VALIDATION), steps)
    require(
        best is not None,
        f"No checkpoint in {folder} has a validation loss. See train.validation_examples.",
    )
    return best
