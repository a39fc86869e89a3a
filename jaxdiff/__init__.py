"""Text generation without going left to right. docs/interface.md lists what is public."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxdiff.errors import UserError

if TYPE_CHECKING:
    from jaxdiff.inference.results import Result
    from jaxdiff.model import Model, load
    from jaxdiff.training.runs import fit

__all__ = ["Model", "Result", "UserError", "fit", "load"]

_HOMES = {"Model": "model", "load": "model", "fit": "training.runs", "Result": "inference.results"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import jaxdiff` and `--help` do not wait for JAX.
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxdiff.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxdiff' has no attribute {name!r}")
