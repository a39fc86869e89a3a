"""The web application: its routes, its page, and the middleware around them."""

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from importlib import resources
from pathlib import PurePath

import prometheus_client
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from jaxdiff.errors import UserError
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.serving.guard import Guard
from jaxdiff.serving.limits import MAX_BODY_BYTES
from jaxdiff.serving.metrics import Measured, Metrics
from jaxdiff.serving.openai import Json
from jaxdiff.serving.refusals import UnknownModel, refusal, refusal_for
from jaxdiff.serving.routes import Routes, answering, as_json
from jaxdiff.serving.service import Service

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE = {
    "/" + file.name.removesuffix("index.html"): file
    for file in resources.files("jaxdiff.serving").joinpath("page").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(
    service: Service,
    names: Sequence[str],
    key: str,
    hosts: Collection[str],
    origins: Sequence[str],
    is_ready: Callable[[], bool],
) -> ASGIApp:
    """Returns the application. `names` are the model's, and `guard.Guard` explains the rest."""
    metrics = Metrics(service.engine)
    routes = Routes(service, metrics, names)
    card = _card(service, names[0])

    async def page(request: Request) -> Response:
        file = _PAGE[request.scope["path"]]
        kind = _MEDIA_TYPES[PurePath(file.name).suffix]
        return Response(file.read_bytes(), media_type=kind, headers=_PAGE_HEADERS)

    async def health(request: Request) -> Response:
        return (
            as_json({"status": "ok"}) if is_ready() else refusal(503, "The server is warming up.")
        )

    async def models(request: Request) -> Response:
        return as_json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if request.path_params["name"] not in names:
            raise UnknownModel(f"This server has one model, which is {names[0]}.")
        return as_json(card)

    async def figures(request: Request) -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    gets = dict.fromkeys(_PAGE, page) | {
        "/health": health,
        "/metrics": figures,
        "/v1/models": models,
        "/v1/models/{name:path}": model,
    }
    posts = {
        "/v1/chat/completions": routes.chat,
        "/v1/completions": routes.completions,
        "/v1/generate": routes.generate,
        "/v1/infill": routes.infill,
        "/v1/edit": routes.edit,
    }
    # FastAPI's own pages of docs would fetch their scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_exception_handler(HTTPException, lambda _, error: refusal_for(error))
    for method, table in (("GET", gets), ("POST", posts)):
        for path, route in table.items():
            app.add_api_route(path, answering(route), methods=[method])
    places = service.limits.batch_size + service.limits.max_queue
    guarded: ASGIApp = Guard(app, key, hosts, origins, [*_PAGE, "/health"], places, is_ready)
    if origins:  # It answers a browser's preflight, which has no key.
        guarded = CORSMiddleware(guarded, origins, ["GET", "POST"], allow_headers=["*"])
    return Measured(guarded, metrics, [*gets, *posts])


def _card(service: Service, name: str) -> Json:
    """Returns OpenAI's entry for the model, with what it can do."""
    can = {
        "generate": not service.format.edits,
        "chat": service.chats,
        "infill": service.fills_gaps,
        "edit": service.format.edits,
    }
    needs_source = service.format.takes_source and not service.format.fills_plain_text
    needs = {"source": needs_source, "tokens": not service.chooses_gap_lengths}
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxdiff",
        "capabilities": [task for task in can if can[task]],
        "infill_needs": [field for field in needs if needs[field] and service.fills_gaps],
        "takes_source": service.format.takes_source,
        "samplers": _samplers(service.loaded),
        "max_body_bytes": MAX_BODY_BYTES,
        "max_prompt_tokens": service.max_prompt_tokens,
        "max_output_tokens": service.limits.max_output_tokens,
    }


def _samplers(loaded: LoadedModel) -> list[Json]:
    """Returns the samplers that the model can run, its own first, with their options' defaults."""
    names = getattr(loaded.settings.method, "samplers", ())
    by_class: dict[type, Json] = {}  # Two names may mean one sampler.
    for named in ({}, *({"sampler": name} for name in names)):
        with contextlib.suppress(UserError):
            sampler, options, *_ = loaded.configure(options=named)
            taken = {key: options[key] for key in sampler.defaults() if key in options}
            entry = {
                "name": options.get("sampler", sampler.algorithm),
                "left_to_right": sampler.left_to_right,
                "options": {key: x for key, x in taken.items() if isinstance(x, str | int | float)},
            }
            by_class.setdefault(type(sampler), entry)
    return list(by_class.values())
