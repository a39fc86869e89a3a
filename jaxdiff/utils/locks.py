"""A lock between processes, which a killed holder does not keep."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxdiff.errors import UserError

LEASE_SECONDS = 30.0


class Held(UserError):
    """Another process has the lock."""


@contextlib.contextmanager
def locked(path: Path, wait: bool, refusal: str = "") -> Iterator[None]:
    """Holds the system's lock on `path`, which ends with the process, however that does.

    Some file systems, such as Lustre mounted without `flock`, have no such lock. There the holder
    keeps renewing a marker, and one that has stood still for LEASE_SECONDS is taken over.
    `refusal` is what the user is told if another process holds it.
    """
    lock: contextlib.AbstractContextManager[object]
    try:
        try:
            system_lock = filelock.FileLock(path, fallback_to_soft=False)
            lock = system_lock.acquire(timeout=-1 if wait else 0)
        except filelock.Timeout:
            raise
        except (OSError, NotImplementedError):
            marker = path.with_name(path.name + ".lease")
            lease = filelock.SoftFileLease(marker, lease_duration=LEASE_SECONDS)
            lock = lease.acquire(timeout=-1 if wait else 1.5 * LEASE_SECONDS)
    except filelock.Timeout as error:
        raise Held(refusal) from error
    with lock:
        yield
