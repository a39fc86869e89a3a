"""Division that rounds up."""

from typing import TypeVar

from jaxtyping import Array

Whole = TypeVar("Whole", int, Array)


def ceil_divide(number: Whole, divisor: Whole | int) -> Whole:
    """Returns ⌈number / divisor⌉, with no detour through floats."""
    return (number + divisor - 1) // divisor


def round_up(number: int, multiple: int) -> int:
    """Returns the least multiple that is no smaller than `number`."""
    return ceil_divide(number, multiple) * multiple
