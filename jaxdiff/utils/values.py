"""Reads the value of a flag or a keyword as the type that it must have."""

import math
import numbers
import re
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, require


def convert(name: str, value: Any, kind: type) -> Any:
    """Returns `value` as a bool, an int, a float or a str, or raises an error that uses `name`."""
    if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if (
        kind in (int, float)
        and isinstance(value, str | numbers.Real)
        and not isinstance(value, bool)
    ):
        try:
            number = float(value)
        except (ValueError, OverflowError):
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}.")


def memory_size(name: str, value: Any) -> int:
    """Returns the bytes of a size such as `500MB`, `2GiB` or a plain number."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", str(value).upper())
    if not found:
        raise UserError(f"{name} must be a size such as 500MB or 8GB, not {value!r}.")
    number, prefix, is_binary = found.groups()
    size = int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index(prefix or " "))
    require(size > 0, f"{name} must be above 0.")
    return size
