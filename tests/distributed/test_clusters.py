"""What differs on a real cluster, with stand-ins for its resolver, its file system and its GPUs."""

import errno
import fcntl
import logging
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxdiff
from jaxdiff.distributed import hardware, hosts
from jaxdiff.utils import locks

HOLD_WITHOUT_FLOCK = """
import errno, fcntl, pathlib, sys
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
import socket
socket.gethostname = lambda: "another-host"
from jaxdiff.utils import locks
locks.LEASE_SECONDS = 1.0
with locks.locked(pathlib.Path(sys.argv[1]), wait=False):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("coordinator", "resolved", "bound"),
    [
        ("node1:29500", "127.0.1.1", "[::]:29500"),
        ("node1:29500", "10.0.0.1", "node1:29500"),
        ("127.0.0.1:29500", "127.0.0.1", "127.0.0.1:29500"),
        ("localhost:29500", "127.0.0.1", "localhost:29500"),
    ],
)
def test_the_coordinator_listens_where_others_reach_it_and_no_host_has_a_cache(
    coordinator, resolved, bound, monkeypatch
):
    settings = {}
    monkeypatch.setattr(socket, "gethostbyname", lambda _: resolved)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: settings.update(given))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    hosts.connect(coordinator, 2, 0)
    assert (settings["coordinator_bind_address"], settings["jax_enable_compilation_cache"]) == (
        bound,
        False,
    )


def test_a_bucket_is_refused_in_python_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for workdir in ("gs://bucket/run", Path("s3://bucket/run")):
        with pytest.raises(jaxdiff.UserError, match="must be on a file system"):
            jaxdiff.fit("configs/quickstart.py", workdir)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("wait", [False, True])
def test_without_flock_a_live_holder_keeps_the_lock_and_a_killed_one_does_not(
    tmp_path, monkeypatch, wait
):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    words = [sys.executable, "-c", HOLD_WITHOUT_FLOCK, tmp_path / "lock"]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(locks.Held), locks.locked(tmp_path / "lock", wait=False):
            pass
        holder.kill()
    assert (tmp_path / "lock.lease").exists()
    with locks.locked(tmp_path / "lock", wait):
        pass
    assert not (tmp_path / "lock.lease").exists()


@pytest.mark.parametrize(
    ("gpu", "plugin", "platforms", "message"),
    [
        (True, True, None, "Error: This machine has a GPU, but JAX could not start it"),
        (True, False, None, "pip install '.[cuda]'"),
        (False, True, None, "is installed, but found none"),
        (False, False, None, ""),
        (True, True, "cpu", ""),
    ],
)
def test_a_run_never_falls_back_on_the_cpu_in_silence(
    gpu, plugin, platforms, message, tmp_path, monkeypatch, warnings
):
    jax.devices()  # They are chosen once, and stay when the setting changes.
    (tmp_path / ("nvidia0" if gpu else "null")).touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(hardware, "has_cuda_plugin", lambda: plugin)
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    try:
        hardware.check_not_on_cpu_by_mistake.__wrapped__()
    except jaxdiff.UserError as error:
        logging.getLogger("jaxdiff").error("Error: %s", error)
    assert len(warnings) == bool(message)
    assert message in "".join(warnings)
