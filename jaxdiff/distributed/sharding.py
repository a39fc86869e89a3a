"""The device mesh, and where arrays go on it.

Rows are split over both axes, and weights over the second.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxdiff.errors import require

DATA = "data"
FSDP = "fsdp"
ROWS = (DATA, FSDP)
WHOLE = PartitionSpec()


def make_mesh(fsdp: int = 1, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh on which `fsdp` devices share one copy of the weights; 0 means all of them.

    `devices` default to those that are here.
    """
    devices = devices or jax.devices()
    fsdp = fsdp or len(devices)
    require(
        len(devices) % fsdp == 0,
        f"mesh.fsdp is {fsdp}, which does not divide the {len(devices)} devices. "
        "Set it to 0 to use them all.",
    )
    # Unlike jax.make_mesh's, this order keeps a host's devices together and works across slices.
    return Mesh(np.array(devices).reshape(-1, fsdp), ROWS, axis_types=(AxisType.Auto,) * 2)


def describe() -> str:
    """Returns the devices in words, such as "16 x NVIDIA H200 in 2 processes"."""
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{hosts}"


def platform(mesh: Mesh | None = None) -> str:
    """Returns the platform of `mesh`, or of the one that is being traced for.

    A plan compiles for devices other than those here.
    """
    abstract_mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh
    device = abstract_mesh.abstract_device
    return jax.default_backend() if device is None else device.platform


def on_cpu(mesh: Mesh | None = None) -> bool:
    return platform(mesh) == "cpu"


def on_gpu(mesh: Mesh | None = None) -> bool:
    return platform(mesh) == "gpu"


def replicated(mesh: Mesh) -> NamedSharding:
    """Returns a layout with a whole copy on every device."""
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh, axis: int = 0) -> NamedSharding:
    """Returns a layout that splits `axis` over all the devices."""
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, ROWS))


def by_weights(mesh: Mesh, tree: Any) -> Any:
    """Returns a layout for each array, which splits its longest axis that divides, if any."""

    def layout(x: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, size in enumerate(x.shape) if size % mesh.shape[FSDP] == 0]
        if mesh.shape[FSDP] == 1 or not axes:
            return replicated(mesh)
        longest = max(axes, key=x.shape.__getitem__)
        return NamedSharding(mesh, PartitionSpec(*[None] * longest, FSDP))

    return jax.tree.map(layout, tree)


def on_each_device(
    mesh: Mesh,
    function: Callable[[Any, Any], Any],
    shared: Any,
    rows: Any,
    axis: int = 0,
    splits: tuple[Any, Any] = (WHOLE, WHOLE),
) -> Any:
    """Runs `function(shared, rows)` on each device, and stacks the results on a new first axis.

    A device gets all of `shared`, and its own part of `rows` along `axis`. Networks run only in
    here, so no kernel has to be split by the compiler. `splits` may name the arrays of `shared`,
    and of the results, of which a device has only its FSDP shard. Those results are put together.
    """

    def run(shared: Any, rows: Any) -> Any:
        return jax.tree.map(lambda x: x[None], function(shared, rows))

    def stacked(split: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(DATA, *split) if FSDP in split else PartitionSpec(ROWS)

    in_specs = splits[0], by_rows(mesh, axis).spec
    out_specs = jax.tree.map(stacked, splits[1])
    mapped = jax.shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return mapped(shared, rows)


def gathered(shard: jax.Array, split: PartitionSpec) -> jax.Array:
    """Returns the whole array, in `on_each_device`. Its gradient is summed and split at once."""
    if FSDP not in split:
        return shard
    return jax.lax.all_gather(shard, FSDP, axis=tuple(split).index(FSDP), tiled=True)


def to_host(tree: Any) -> Any:
    """Returns the same tree, of NumPy arrays."""
    return jax.tree.map(np.asarray, tree)


def place(tree: Any, sharding: Any) -> Any:
    """Puts arrays that every host holds on the devices, without a transfer between hosts."""

    def put(layout: NamedSharding, subtree: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(np.shape(x), layout, lambda i: x[i]), subtree
        )

    return jax.tree.map(put, sharding, tree)


def cpu_cores() -> int:
    """Returns how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
