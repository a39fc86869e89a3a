"""What a request must pass before any route sees it."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxdiff.serving.limits import BODY_SECONDS, MAX_BODY_BYTES, UNREAD_SECONDS
from jaxdiff.serving.refusals import refusal

CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see
_OF_A_PROXY = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")


class Guard:
    """ASGI middleware. It reads a POST's body into `request.state.body`.

    Without a `key`, `Host` must be one of `hosts`, since a web page can point a name of its own at
    127.0.0.1, and nothing may have come through a proxy. With one, every path needs it but the
    `public` ones. Another site's page must be of one of the `origins`. At most `places` POSTs are
    under way, and none before the server `is_ready`.
    """

    def __init__(
        self,
        app: ASGIApp,
        key: str,
        hosts: Collection[str],
        origins: Collection[str],
        public: Collection[str],
        places: int,
        is_ready: Callable[[], bool],
    ) -> None:
        self._app = app
        self._key = key
        self._hosts = hosts
        self._origins = origins
        self._public = public
        self._places = places
        self._is_ready = is_ready
        self._under_way = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        refused = self._stranger(request)
        if refused or request.method != "POST":
            await (refused or self._app)(scope, receive, send)
            return
        self._under_way += 1
        try:
            refused = self._busy() or await _read_body(request)
            await _while_it_is_read(refused or self._app, scope, receive, send)
        finally:
            self._under_way -= 1

    def _stranger(self, request: Request) -> Response | None:
        host = request.headers.get("host", "").lower()
        if not self._key and _name_in(host) not in self._hosts:
            return refusal(403, "Without an API key, this server answers only to localhost.")
        if not self._key and any(name in request.headers for name in _OF_A_PROXY):
            return refusal(403, "A request through a proxy needs an API key, and none is set.")
        origin = request.headers.get("origin")
        allowed = f"http://{host}", f"https://{host}", *self._origins
        if origin is not None and origin.lower() not in allowed:
            return refusal(403, "Another site's pages need the server's flag --allow_origin.")
        if not self._key or request.scope["path"] in self._public:
            return None
        given = request.headers.get("authorization", "").encode("latin-1")
        if secrets.compare_digest(given, f"Bearer {self._key}".encode()):
            return None
        return refusal(401, "Send the API key, as Authorization: Bearer KEY.", "invalid_api_key")

    def _busy(self) -> Response | None:
        if not self._is_ready():
            return refusal(503, "The server is warming up. /health says when it is ready.")
        if self._under_way > self._places:
            return refusal(429, f"The queue is full: {self._places} requests are under way.")
        return None


async def _while_it_is_read(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the application, and gives up once its client has taken nothing for UNREAD_SECONDS."""

    async def send_in_time(message: Message) -> None:
        deadline.reschedule(asyncio.get_running_loop().time() + UNREAD_SECONDS)
        await send(message)
        deadline.reschedule(None)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None) as deadline:
            await app(scope, receive, send_in_time)


async def _read_body(request: Request) -> Response | None:
    too_large = refusal(413, f"A request's body may have {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    return too_large
    except TimeoutError:
        return refusal(408, f"A request's body must arrive within {BODY_SECONDS} seconds.")
    except ClientDisconnect:
        return Response(status_code=CLIENT_LEFT)
    request.state.body = bytes(body)
    return None


def _name_in(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
