"""`--mode=serve` and `--mode=chat`, from their flags to a Service."""

import contextlib
import dataclasses
import socket
from argparse import Namespace
from pathlib import Path

from jaxdiff.cli.chat import Chat
from jaxdiff.errors import UserError, require
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.serving.limits import Limits
from jaxdiff.serving.service import Service

_PORT = 8000


def listen(args: Namespace) -> socket.socket:
    """Returns the server's socket. It comes before the model, so that a mistake shows at once."""
    try:
        from jaxdiff.serving import server
    except ModuleNotFoundError as error:
        raise UserError(
            f"--mode=serve needs {error.name}. Install the extra: pip install '.[serve]'"
        ) from error
    return server.bind(args.host or "127.0.0.1", _PORT if args.port is None else args.port)


def serve(args: Namespace, loaded: LoadedModel, listener: socket.socket) -> None:
    """Runs the server. Clients see a folder's name, and not its path."""
    from jaxdiff.serving.server import Server

    folder = Path(args.model)
    name = folder.resolve().name if folder.exists() else args.model
    with contextlib.closing(Service(loaded, _limits(args))) as service:
        Server(service, [name, args.model], listener, args.allow_origin or ()).run()


def chat(args: Namespace, loaded: LoadedModel) -> None:
    """Runs the chat, until its input ends."""
    limits = dataclasses.replace(_limits(args), batch_size=1, cached_prompts=1)
    with contextlib.closing(Service(loaded, limits)) as service:
        require(
            service.chats or args.system is None, "--system needs a model with a chat template."
        )
        Chat(service, args.system, args.seed, args.tokens).run()


def _limits(args: Namespace) -> Limits:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Limits)}
    return Limits(**{name: value for name, value in given.items() if value is not None})
