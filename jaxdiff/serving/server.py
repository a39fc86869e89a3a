"""Runs the application under Uvicorn, from its socket to its last request."""

import ipaddress
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.serving.app import make_app
from jaxdiff.serving.service import Service

log = logging.getLogger(__name__)

KEY_VARIABLE = "JAXDIFF_API_KEY"
_LAST_SECONDS = 600  # that running requests get after SIGTERM


def bind(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Any but a loopback address needs an API key."""
    require(0 <= port <= 65_535, "--port must be from 0 to 65,535.")
    is_loopback = host == "localhost" or _is_loopback(host)
    require(
        is_loopback or os.environ.get(KEY_VARIABLE),
        f"Others could reach {host}, so set {KEY_VARIABLE} to a key that they must send.",
    )
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {first_line(error)}") from error


class Server:
    """Serves a Service on a socket. `run` returns once it is asked to `stop`, or gets SIGTERM."""

    def __init__(
        self,
        service: Service,
        names: Sequence[str],
        listener: socket.socket,
        origins: Sequence[str] = (),
    ) -> None:
        self._service = service
        self._listener = listener
        self.ready = threading.Event()
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        hosts = {"localhost", "127.0.0.1", "::1", host}
        key = os.environ.get(KEY_VARIABLE, "")
        app = make_app(service, names, key, hosts, list(map(_origin, origins)), self.ready.is_set)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="warning",
            timeout_graceful_shutdown=_LAST_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Answers at once, but takes no work until it has warmed up."""
        if threading.current_thread() is threading.main_thread():
            # Uvicorn hands the signal on once the requests have finished, which would kill us.
            signal.signal(signal.SIGTERM, lambda *_: self.stop())
        log.info("Warming up at %s.", self.url)
        log.info("The first start compiles, which takes a minute or two.")
        with ThreadPoolExecutor(1) as pool:
            warming = pool.submit(self._warm_up)
            try:
                self._uvicorn.run([self._listener])
            finally:
                self.stop()
        warming.result()

    def stop(self) -> None:
        """Takes no new request, and lets those under way finish."""
        self._uvicorn.should_exit = True

    def _warm_up(self) -> None:
        try:
            self._service.warm_up(lambda: not self._uvicorn.should_exit)
        except Exception:
            self.stop()
            raise
        if not self._uvicorn.should_exit:
            self.ready.set()
            log.info("Ready at %s.", self.url)


def _origin(given: str) -> str:
    """Returns a site's address as a browser sends it."""
    origin = given.lower().removesuffix("/")
    require(
        re.fullmatch(r"[a-z][a-z+-]*://[^/*]+", origin),
        f"--allow_origin takes one site, such as http://localhost:3000, and not {given!r}.",
    )
    return origin


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
