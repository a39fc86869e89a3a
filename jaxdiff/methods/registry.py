"""The methods, by the word that selects them."""

from collections.abc import Callable
from typing import TypeVar

from jaxdiff.errors import require
from jaxdiff.sampling.options import has_samplers
from jaxdiff.types import Method
from jaxdiff.utils.registry import Registry, config_keys

MethodClass = TypeVar("MethodClass", bound=type)

METHODS: Registry[type[Method]] = Registry("method")


def register_method(name: str) -> Callable[[MethodClass], MethodClass]:
    """Decorates a class that follows `types.Method`, so that the word `name` chooses it."""

    def register(method_class: MethodClass) -> MethodClass:
        for part in ("title", "options", "needs", "loss", "sampler"):
            require(hasattr(method_class, part), f"The method {name} lacks `{part}`.")
        keys = config_keys(method_class, f"The method {name}")
        require("name" not in keys, f"The method {name} has a field `name`, which is reserved.")
        if not has_samplers(method_class):
            own = method_class().options
            options = config_keys(
                own if isinstance(own, type) else type(own()), f"The options of {name}"
            )
            require("steps" in options, f"The options of {name} need a field `steps`.")
        METHODS.add(name, method_class)
        return method_class

    return register
