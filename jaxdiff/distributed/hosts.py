"""Several processes as one run. All of them compute; the first one writes."""

import contextlib
import ipaddress
import os
import secrets
import socket
import time
import zlib
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdiff.errors import UserError, first_line, require

_SILENT_SECONDS = 30  # after which a process counts as dead, and the others end
_SHARING_SECONDS = 10  # that a network file system may take to show one host the file of another


def connect(coordinator: str, count: int | None, index: int | None) -> None:
    """Joins this process to the others, as number `index` of `count`.

    `coordinator` is the first process's HOST:PORT, or `auto` to ask Slurm, Open MPI or a TPU pod.
    """
    settings: dict = {}
    if coordinator == "auto":
        require(
            count is index is None,
            "--coordinator=auto finds --num_processes and --process_id by itself.",
        )
    else:
        require(
            coordinator.rpartition(":")[2].isdigit(), "--coordinator must be HOST:PORT, or auto."
        )
        require(
            count is not None and index is not None and 0 <= index < count,
            "--coordinator=HOST:PORT needs --num_processes=N and a --process_id from 0 to N - 1.",
        )
        settings = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": _bind_address(coordinator),
            "num_processes": count,
            "process_id": index,
            "cluster_detection_method": "deactivate",
        }
    # JAX's own handler would swallow a SIGTERM that arrives outside the training loop.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=_SILENT_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join the run at --coordinator={coordinator}: {first_line(error)}"
        ) from error
    # Only the first process writes to the cache. With a program from there it would skip the
    # autotuning that other GPUs wait for, or on CPUs order its exchanges unlike the others, and all
    # would wait for ever.
    jax.config.update("jax_enable_compilation_cache", False)
    # The first exchange sets up the connections, and has little patience with a host that is busy.
    wait()


def _bind_address(coordinator: str) -> str:
    """Returns where the coordinator listens.

    Debian resolves a host's own name to 127.0.1.1, where no other host could reach it, so that
    means everywhere.
    """
    if chosen := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return chosen
    host, _, port = coordinator.rpartition(":")
    with contextlib.suppress(OSError):  # JAX reports a name that does not resolve.
        address = socket.gethostbyname(host)
        if host not in (address, "localhost") and ipaddress.ip_address(address).is_loopback:
            return f"[::]:{port}"
    return coordinator


def share(folder: Path) -> bool:
    """Returns whether every process sees a file that the first one puts in `folder`.

    Equal paths do not prove it.
    """
    if not several():
        return True
    number = multihost_utils.broadcast_one_to_all(np.uint32(secrets.randbits(32)))
    probe = folder / f".shared-{number}"
    if is_writer():
        folder.mkdir(parents=True, exist_ok=True)
        probe.touch()
    wait()
    deadline = time.monotonic() + _SHARING_SECONDS
    # A listing renews NFS's caches.
    while probe not in folder.glob(".shared-*") and time.monotonic() < deadline:
        time.sleep(0.2)
    is_shared = not anyone(not probe.exists())
    if is_writer():
        probe.unlink()
    return is_shared


def is_writer() -> bool:
    """Returns whether this is the first process, which alone writes files."""
    return jax.process_index() == 0


def several() -> bool:
    """Returns whether the run has more than one process."""
    return jax.process_count() > 1


def agree(value: object) -> bool:
    """Returns whether every process gives a value that prints the same. It waits for them all."""
    if not several():
        return True
    checksum = np.uint32(zlib.crc32(repr(value).encode()))
    return len(set(multihost_utils.process_allgather(checksum))) == 1


def first_hosts(number: int) -> int:
    """Returns the first process's `number`, which must be below 2^32."""
    return int(first_hosts_array(np.array(number, np.uint32)))


def first_hosts_array(array: np.ndarray) -> np.ndarray:
    """Returns the first process's `array`. Every process must give one of the same shape."""
    is_exchanged = several() and array.size
    return np.asarray(multihost_utils.broadcast_one_to_all(array)) if is_exchanged else array


def anyone(flag: bool) -> bool:
    """Returns whether `flag` is true in any process. It waits for them all."""
    return not agree(flag) or flag


def wait() -> None:
    """Returns once every process has got here."""
    agree(None)
