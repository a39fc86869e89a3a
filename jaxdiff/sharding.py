"""The device mesh, and where arrays go on it."""

import os
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

DATA = "data"


def make_mesh() -> Mesh:
    return jax.make_mesh((jax.device_count(),), (DATA,), (AxisType.Auto,))


def describe(mesh: Mesh) -> str:
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}"


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*[None] * axis, DATA))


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
