"""What the devices can do, and how much memory they have needed."""

import sys
import timeit

import jax
import jax.numpy as jnp

from jaxdiff import sharding

# The makers' figures for dense bfloat16 products, by device_kind.
_PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12, "NVIDIA A100": 312e12, "TPU v4": 275e12}


def peak_flops() -> tuple[float, str]:
    """Of all the devices together, and where the figure comes from."""
    kind = jax.devices()[0].device_kind
    for name, peak in _PEAK_FLOPS.items():
        if kind.startswith(name):
            return peak * jax.device_count(), "the maker's figure"
    size, dtype, devices = (2048, "float32", 1) if sharding.on_cpu() else (8192, "bfloat16", jax.device_count())
    matrix, square = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype)), jax.jit(lambda x: x @ x)
    seconds = min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1, repeat=4))
    return devices * 2 * size**3 / seconds, f"measured on a {size} x {size} {dtype} product"


def peak_memory() -> int:
    """In bytes, since the process began: on the fullest device, or on a CPU the resident set."""
    if not sharding.on_cpu():
        return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
    import resource  # Windows lacks it.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
