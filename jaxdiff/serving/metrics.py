"""The server's figures, for Prometheus."""

import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxdiff.inference.engine import Engine

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """Those of one server, in a `registry` of their own."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "jaxdiff_requests", "Requests", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "jaxdiff_request_seconds",
            "From a request to its end",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.tokens = Counter(
            "jaxdiff_tokens", "Tokens of finished texts", ["kind"], registry=registry
        )
        self.passes = Counter("jaxdiff_passes", "Passes that those took", registry=registry)
        running = Gauge("jaxdiff_running_texts", "Texts being written", registry=registry)
        running.set_function(lambda: engine.running)
        waiting = Gauge("jaxdiff_waiting_texts", "Texts in the queue", registry=registry)
        waiting.set_function(lambda: engine.waiting)


class Measured:
    """ASGI middleware that counts and times requests. Paths that are no `routes` count as one."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Collection[str]) -> None:
        self._app = app
        self._metrics = metrics
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in self._routes else "other"

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route, message["status"]).inc()
            await send(message)

        began = time.perf_counter()
        await self._app(scope, receive, send_and_count)
        self._metrics.seconds.labels(route).observe(time.perf_counter() - began)
