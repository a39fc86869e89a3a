"""Several processes as one run. All of them compute; the first one writes."""

import zlib

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.sharding import on_cpu

_SILENT_SECONDS = 30  # after which a process counts as dead, and the others end


def connect(coordinator: str, count: int | None, index: int | None) -> None:
    """`coordinator` is the first process's HOST:PORT, or `auto` to ask Slurm, Open MPI or a TPU pod."""
    settings: dict = {}
    if coordinator == "auto":
        require(count is index is None, "--coordinator=auto finds --num_processes and --process_id by itself.")
    else:
        require(coordinator.rpartition(":")[2].isdigit(), "--coordinator must be HOST:PORT, or auto.")
        require(
            count is not None and index is not None and 0 <= index < count,
            "--coordinator=HOST:PORT needs --num_processes=N and a --process_id from 0 to N - 1.",
        )
        settings = {"coordinator_address": coordinator, "coordinator_bind_address": coordinator}
        settings |= {"num_processes": count, "process_id": index, "cluster_detection_method": "deactivate"}
    # JAX's own handler would swallow a SIGTERM that arrives outside the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=_SILENT_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Could not join the run at --coordinator={coordinator}: {first_line(error)}") from error
    if on_cpu():
        # Only the first process finds its programs in the cache, and one that it loads may order its exchanges
        # unlike the one that the others compile. They would then wait for each other for ever.
        jax.config.update("jax_enable_compilation_cache", False)
    wait()  # The first exchange sets up the connections, and has little patience with a host that is busy.


def is_writer() -> bool:
    return jax.process_index() == 0


def several() -> bool:
    return jax.process_count() > 1


def agree(value: object) -> bool:
    """Whether every process gives a value that prints the same. It waits for them all."""
    return (
        not several() or len(set(multihost_utils.process_allgather(np.uint32(zlib.crc32(repr(value).encode()))))) == 1
    )


def anyone(flag: bool) -> bool:
    return not agree(flag) or flag


def wait() -> None:
    agree(None)
