"""Options that are arguments of a compiled sampler, so that a new value compiles nothing.

A `steerable` sampler may get any of them as an array, where another gets a Python number.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxdiff.types import Count, Method

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS = {
    *("steps", "temperature", "threshold", "patience", "lookahead", "max_length", "max_new_tokens"),
    *("length_penalty", "min_count", "grid_power", "rate_multiplier"),
    *("repeat_penalty", "neighbour_penalty", "tolerance"),
}
# With the value that turns each off. Their work is then left out of the program.
_OPTIONAL = {"top_p": 1, "min_length": 0, "repetition_penalty": 1}


def steerable(sampler: F) -> F:
    """Marks a method's sampler. It takes arrays for numbers, keeps a Prompt's given tokens, and
    calls `encode` once, on the prompt's rows.
    """
    sampler.is_steerable = True  # type: ignore[attr-defined]
    return sampler


def is_steerable(method: Method) -> bool:
    """A subclass with a sampler of its own is not."""
    return getattr(method.sampler, "is_steerable", False)


def split(options: Any) -> tuple[Any, dict[str, Any]]:
    """What decides the program, with None for each number; and the numbers."""
    kinds = {field.name: field.type for field in dataclasses.fields(options)}
    numbers = {
        name: np.array(value, np.int32 if kinds[name] is int else np.float32)
        for name, value in vars(options).items()
        if name in _NUMBERS or value != _OPTIONAL.get(name, value)
    }
    return with_numbers(options, dict.fromkeys(numbers)), numbers


def with_numbers(options: T, numbers: Mapping[str, Any]) -> T:
    """A copy with these values. They have been checked, and arrays cannot be."""
    changed = copy.copy(options)
    vars(changed).update(numbers)
    return changed


def is_on(value: Any, off: float = 0) -> bool:
    """Whether an optional number's work belongs in the program."""
    return isinstance(value, jax.Array) or value != off


def limited(most: Count, limit: Count) -> Count:
    """`most`, or `limit` if that is less and not 0. Python numbers give one."""
    if isinstance(most, int) and isinstance(limit, int):
        return min(most, limit or most)
    return jnp.where(limit > 0, jnp.minimum(most, limit), most)
