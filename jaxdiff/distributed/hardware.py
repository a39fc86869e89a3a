"""What the devices can do, and how much memory they have needed."""

import contextlib
import ctypes
import functools
import importlib.metadata
import logging
import os
import platform
import sys
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp

from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.utils.files import private_cache

log = logging.getLogger(__name__)

_DEVICE_FILES = Path("/dev")
# The makers' figures for dense bfloat16 matmuls, by device_kind.
_PEAK_FLOPS = {
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200": 989e12,
    "NVIDIA A100": 312e12,
    "TPU v4": 275e12,
}


def makers_flops(kind: str) -> float | None:
    """Returns the peak FLOPs a second of one device of this `device_kind`, if they are known."""
    return next((peak for name, peak in _PEAK_FLOPS.items() if kind.startswith(name)), None)


def has_cuda_plugin() -> bool:
    """Returns whether JAX's plugin for NVIDIA GPUs is installed, working or not."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any("cuda" in plugin.name for plugin in plugins)


def has_nvidia_gpu() -> bool:
    """Returns whether this process was given one, whatever JAX makes of it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return visible not in ("", "-1", "NoDevFiles")
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))


@functools.cache  # so that it warns once
def check_not_on_cpu_by_mistake() -> None:
    """Raises or warns if JAX fell back on the CPU, as it does when its CUDA plugin fails.

    JAX_PLATFORMS=cpu says that the CPU is meant.
    """
    if not sharding.on_cpu() or jax.config.jax_platforms == "cpu":  # type: ignore[attr-defined]
        return
    advice = "To use the CPU on purpose, set JAX_PLATFORMS=cpu."
    has_gpu = has_nvidia_gpu()
    has_plugin = has_cuda_plugin()
    require(
        not (has_gpu and has_plugin),
        "This machine has a GPU, but JAX could not start it. The cuda extra needs driver 580 "
        f"(see nvidia-smi); for an older one, install the cuda12 extra in its place. {advice}",
    )
    if has_gpu:
        log.warning(
            "Running on the CPU, since JAX for this machine's GPU is missing: "
            "pip install '.[cuda]'. %s",
            advice,
        )
    elif has_plugin:
        log.warning("Running on the CPU: JAX for GPUs is installed, but found none. %s", advice)


def has_amx() -> bool:
    """Returns whether the processor has Intel's bfloat16 matrix unit. Only Linux is asked."""
    description = Path("/proc/cpuinfo")
    return description.exists() and "amx_bf16" in description.read_text()


def peak_flops() -> tuple[float, str]:
    """Returns the peak FLOPs a second of all the devices, and where the figure comes from."""
    if peak := makers_flops(jax.devices()[0].device_kind):
        return peak * jax.device_count(), "the maker's figure"
    on_cpu = sharding.on_cpu()
    size = 2048 if on_cpu else 8192
    dtype = "float32" if on_cpu else "bfloat16"
    devices = 1 if on_cpu else jax.device_count()
    matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
    square = jax.jit(lambda x: x @ x)
    seconds = min(timeit.repeat(lambda: square(matrix).block_until_ready(), number=1, repeat=4))
    return devices * 2 * size**3 / seconds, f"measured on a {size} x {size} {dtype} product"


def peak_memory() -> int:
    """Returns the most bytes so far on the fullest device, or on a CPU in the resident set."""
    if not sharding.on_cpu():
        return max(device.memory_stats()["peak_bytes_in_use"] for device in jax.local_devices())
    import resource  # Windows lacks it.

    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_a_unit


def release_freed_memory() -> None:
    """Hands what glibc keeps for reuse back to the system, such as a compiler's gigabyte."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_compilation_cache() -> None:
    """Gives JAX a folder in which compiled programs outlast the process, unless it has one.

    Several processes get none: only the first would find its programs there.
    """
    if jax.distributed.is_initialized():
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        # Programs hold a run's phrases. Without a cache to write to, they are compiled each time.
        with contextlib.suppress(OSError):
            jax.config.update("jax_compilation_cache_dir", str(private_cache("compiled")))
            # Packing a model's weights takes many small programs, which JAX would not keep.
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.01)
