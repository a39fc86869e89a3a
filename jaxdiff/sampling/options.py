"""What all samplers' options have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxdiff.errors import require_choice


@dataclass(frozen=True, kw_only=True)
class SamplerOptions:
    """A base class. A subclass's `__post_init__` calls this one's."""

    quantize: str = "none"

    def __post_init__(self) -> None:
        require_choice("quantize", self.quantize, ("none", "int8"))

    @classmethod
    def giving_way(cls, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """New values for those of a model's `own` options that would defeat the `given` ones."""
        return {}
