"""The methods, by the word that selects them."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from jaxdiff.errors import require
from jaxdiff.types import Method
from jaxdiff.utils.registry import Registry

MethodClass = TypeVar("MethodClass", bound=type)

METHODS: Registry[type[Method]] = Registry("method")


def register_method(name: str) -> Callable[[MethodClass], MethodClass]:
    """Decorates a class that follows `types.Method`, so that the word `name` chooses it."""

    def register(method_class: MethodClass) -> MethodClass:
        for part in ("title", "options", "needs", "loss", "sampler"):
            require(hasattr(method_class, part), f"The method {name} lacks `{part}`.")
        keys = _config_keys(method_class, f"The method {name}")
        require("name" not in keys, f"The method {name} has a field `name`, which is reserved.")
        options = _config_keys(method_class().options, f"The options of {name}")
        require("steps" in options, f"The options of {name} need a field `steps`.")
        METHODS.add(name, method_class)
        return method_class

    return register


def _config_keys(section: Any, what: str) -> list[str]:
    """The fields of a class that becomes a section of the config, and is hashed."""
    is_frozen = dataclasses.is_dataclass(section) and vars(section).get("__hash__")
    require(is_frozen, f"{what} must be a @dataclass(frozen=True).")
    for field in dataclasses.fields(section):
        require(
            isinstance(field.default, bool | int | float | str),
            f"{what}: the field {field.name} needs a default that is a bool, a number or a string.",
        )
    return [field.name for field in dataclasses.fields(section)]
