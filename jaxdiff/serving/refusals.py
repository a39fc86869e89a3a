"""Every error of the server's, as a response in OpenAI's shape."""

import json
import logging
import traceback

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxdiff.data.encoding import TooLong
from jaxdiff.errors import UserError
from jaxdiff.serving import openai

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1_000  # It may quote a value.


class UnknownModel(UserError):
    """A request names a model other than the one that is served."""


def refusal(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> Response:
    """Returns the response. One that is worth another try says when."""
    body = openai.error(status, message[:_LONGEST_MESSAGE], code, param)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(json.dumps(body), status, headers, "application/json")


def refusal_for(error: Exception) -> Response:
    """Returns the response to an error. A fault of ours is logged, without any text of a user's."""
    if isinstance(error, HTTPException):
        hint = ". Send a text to /v1/generate, /v1/chat/completions or /v1/completions."
        return refusal(error.status_code, error.detail + hint * (error.status_code == 404))
    if isinstance(error, UnknownModel):
        return refusal(404, str(error), "model_not_found", "model")
    if isinstance(error, ValidationError):
        # Of a union's alternatives, the one that got furthest says the most.
        worst = max(error.errors(), key=lambda each: len(each["loc"]))
        where = ".".join(
            str(part) for part in worst["loc"] if "[" not in str(part) and part != "str"
        )
        return refusal(400, f"{where or 'The body'}: {worst['msg']}.", param=where or None)
    if isinstance(error, UserError):
        return refusal(
            400, str(error), "context_length_exceeded" if isinstance(error, TooLong) else None
        )
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s.", type(error).__name__)
    for line in frames.splitlines():
        log.error("%s", line)
    return refusal(500, f"The server failed with {type(error).__name__}. Its log says where.")
