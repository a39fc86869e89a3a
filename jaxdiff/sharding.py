"""The device mesh, and where arrays go on it. Rows are split over both axes, and weights over the second."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdiff.errors import require

DATA, FSDP = ROWS = "data", "fsdp"


def make_mesh(fsdp: int = 1) -> Mesh:
    """`fsdp` devices share one copy of the weights; 0 means all of them."""
    devices = jax.device_count()
    fsdp = fsdp or devices
    require(
        devices % fsdp == 0,
        f"mesh.fsdp is {fsdp}, which does not divide the {devices} devices here. Set it to 0 to use them all.",
    )
    # Unlike jax.make_mesh's, this order keeps a host's devices together and works across slices.
    return Mesh(np.reshape(jax.devices(), (-1, fsdp)), ROWS, axis_types=(AxisType.Auto,) * 2)


def describe() -> str:
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def busy_positions() -> int:
    """About how many positions at a time keep one device's matrix products busy."""
    return 128 if on_cpu() else 1024


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, ROWS))


def by_weights(mesh: Mesh, tree: Any) -> Any:
    """For each array, a layout that splits its longest axis that divides, if there is one."""

    def layout(x: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, size in enumerate(x.shape) if size % mesh.shape[FSDP] == 0]
        if mesh.shape[FSDP] == 1 or not axes:
            return replicated(mesh)
        return NamedSharding(mesh, PartitionSpec(*[None] * max(axes, key=x.shape.__getitem__), FSDP))

    return jax.tree.map(layout, tree)


def gathered(mesh: Mesh, weights: Any) -> Any:
    """Whole on every device, for use. Left to itself, the compiler may move the activations instead."""
    return jax.lax.with_sharding_constraint(weights, replicated(mesh))


def on_each_device(function: Callable[..., Any], rows: Any, shared: Any) -> Any:
    """`function(rows, shared)` on each device's own rows: the compiler cannot split a kernel by itself."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function(rows, shared)
    split = PartitionSpec(ROWS)
    return jax.shard_map(function, in_specs=(split, PartitionSpec()), out_specs=split, check_vma=False)(rows, shared)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def to_host(tree: Any) -> Any:
    return jax.tree.map(np.asarray, tree)


def place(tree: Any, sharding: Any) -> Any:
    """Puts arrays that every host holds on the devices, without a transfer between hosts."""

    def put(layout: NamedSharding, subtree: Any) -> Any:
        return jax.tree.map(lambda x: jax.make_array_from_callback(np.shape(x), layout, lambda i: x[i]), subtree)

    return jax.tree.map(put, sharding, tree)


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
