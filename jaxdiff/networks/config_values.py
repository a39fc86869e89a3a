"""Reads the values that describe a network, from a config.json or a stored spec, and checks them.

A network is built before its weights are read, so an absurd size must be refused here.
"""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxdiff.errors import require
from jaxdiff.utils.limits import NETWORK_SIZES

Config = Mapping[str, Any]

_LARGEST_NUMBER = 1e30  # within float32
_OF_EVERY_NETWORK = ("vocabulary", "width", "heads", "causal", "timed", "scalar_head", "lora_rank")


def with_defaults(config: Config, **defaults: Any) -> dict[str, Any]:
    """Returns `config` with these values where a key is absent or null. A 0 stays."""
    return {**config, **{key: x for key, x in defaults.items() if config.get(key) is None}}


def size(config: Config, key: str, field: str) -> int:
    """Returns the whole number at `key`, which must be within the limits of a spec's `field`."""
    least, most = NETWORK_SIZES[field]
    value = config[key]
    is_valid = type(value) is int and least <= value <= most
    _require(is_valid, key, value, f"a whole number from {least} to {most:,}")
    return value


def sizes(config: Config, keys: Mapping[str, str]) -> dict[str, Any]:
    """Returns the `size` for each field of a spec, given its key in `keys`."""
    return {field: size(config, key, field) for field, key in keys.items()}


def number(config: Config, key: str, default: float | None = None, above: int | None = None) -> Any:
    """Returns the finite number at `key`, which must be at least 0, and over `above` if given."""
    value = config[key] if default is None else config.get(key, default)
    is_valid = type(value) in (int, float) and 0 <= value <= _LARGEST_NUMBER
    least = "of at least 0" if above is None else f"above {above}"
    _require(is_valid and (above is None or value > above), key, value, f"a finite number {least}")
    return value


def flag(config: Config, key: str, default: bool = False) -> bool:
    """Returns the switch at `key`. As in `transformers`, null is off whatever the default."""
    value = config.get(key, default)
    _require(value in (True, False, None), key, value, "true or false")
    return bool(value)


def section(config: Config, key: str) -> dict[str, Any]:
    """Returns the object at `key`, which is empty if the key is absent or null."""
    value = config.get(key) or {}
    _require(isinstance(value, dict), key, value, "a JSON object")
    return value


def require_multiple(
    spec: Any, keys: Mapping[str, str], whole: str, part: str, twice: bool = False
) -> None:
    """Refuses a spec whose field `part` does not divide `whole`. `keys` gives their names."""
    total, count = getattr(spec, whole), getattr(spec, part)
    require(
        total % (count * (1 + twice)) == 0,
        f"{keys.get(whole, whole)} is {total}, but must be a multiple of {'twice ' * twice}"
        f"{keys.get(part, part)}, which is {count}.",
    )


def check_stored(spec_class: Any, stored: Config, is_built_in: bool) -> None:
    """Refuses a stored spec with a missing, unknown, mistyped or absurd field.

    The fields that a user's own network adds may mean anything.
    """
    fields = {field.name: field for field in dataclasses.fields(spec_class)}
    unknown = sorted(stored.keys() - fields.keys())
    require(not unknown, f"the network has unknown keys: {', '.join(unknown)}.")
    for name, field in fields.items():
        if name not in stored:
            is_required = field.default is field.default_factory is dataclasses.MISSING
            require(not is_required, f"the network lacks the key {name!r}.")
        elif is_built_in or name in _OF_EVERY_NETWORK:
            if name in NETWORK_SIZES:
                size(stored, name, name)
            elif field.type is bool:
                flag(stored, name)
            elif field.type is float:
                number(stored, name)


def _require(is_valid: bool, key: str, value: Any, wanted: str) -> None:
    require(is_valid, f"{key} is {reprlib.repr(value)}, but must be {wanted}.")
