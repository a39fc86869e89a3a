"""Reads a model's weights, on whatever devices are here."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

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


class InFiles(Mapping[str, Array]):
    """Weights that stay in their mapped files. Asking for one copies it to the devices."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._files = weight_files.stamps(tensors.values())
        # What is in memory already goes to the devices at once, so as not to be held twice.
        self._tensors: dict[str, Any] = {
            name: x if weight_files.is_mapped(x) else _placed(x) for name, x in tensors.items()
        }

    def __getitem__(self, name: str) -> Array:
        tensor = self._tensors[name]
        if not weight_files.is_mapped(tensor):
            return tensor
        weight_files.require_unchanged(self._files)
        return _placed(tensor)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _placed(tensor: np.ndarray) -> Array:
    copy = np.array(tensor, None if tensor.dtype in (jnp.bfloat16, np.float16) else np.float32)
    weight_files.release(tensor)
    return sharding.place(copy, sharding.replicated(sharding.make_mesh()))


def fingerprint(weights: Mapping[str, Array]) -> str:
    """A hash of a few thousand values from each array."""
    tensors = weights._tensors if isinstance(weights, InFiles) else weights
    digest = hashlib.sha256()
    for name in sorted(tensors):
        values = np.asarray(tensors[name])
        digest.update(values.flat[:: values.size // 4096 + 1].astype(np.float32).tobytes())
        weight_files.release(values)
    return digest.hexdigest()[:16]


def read_hugging_face(folder: Path, spec: NetworkSpec, is_stock: bool = False) -> InFiles:
    """Of a stock model or an export.

    A stock model never reads or writes the tokens that we add. Their rows are left to `as_params`,
    so that its tables stay in their files and their type.
    """
    # This refuses a wrong spec before it is built.
    tensors = pretrained.mapped_params(folder, spec, adds_tokens=not is_stock)
    missing = sorted(networks.param_shapes(spec).keys() - tensors.keys())
    require(not missing, f"{folder} lacks tensors ({len(missing)}): {', '.join(missing[:5])}.")
    return InFiles(tensors)


def as_params(spec: NetworkSpec, weights: Mapping[str, Array]) -> Params:
    """Returns whole weights on the devices: in float32, but for layers' matrices in bfloat16."""
    params: dict[str, Any] = dict(weights)
    if not isinstance(weights, InFiles):
        return params
    shapes = networks.param_shapes(spec)
    added = max(x.shape[0] - len(params[name]) for name, x in shapes.items() if x.shape)
    if added:
        grown = spec.with_new_tokens(params, added)
        params |= {name: _placed(x) for name, x in grown.items() if x is not params[name]}
    matrices = networks.weight_roles(spec).layer_matrices
    return {
        name: x if name in matrices and x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
        for name, x in params.items()
    }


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
