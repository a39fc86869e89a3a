"""Text generation without going left to right. docs/interface.md lists what is public."""

from typing import TYPE_CHECKING, Any

from jaxdiff.errors import UserError

if TYPE_CHECKING:
    from jaxdiff.model import load

__all__ = ["UserError", "load"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import jaxdiff` and `--help` do not wait for JAX.
    if name == "load":
        from jaxdiff.model import load

        return load
    raise AttributeError(f"module 'jaxdiff' has no attribute {name!r}")
