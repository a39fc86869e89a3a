"""What `max_memory` leaves room for: slots of the paged KV cache, or else rows of a batch.

It counts each device's keys and values and the samplers' states, and no weights. 0 is no limit.
"""

import sys

import jax
import jax.numpy as jnp

from jaxdiff.errors import require
from jaxdiff.inference import programs
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request
from jaxdiff.utils.integers import ceil_divide


def bytes_a_token(spec: ModelSpec) -> int:
    """Returns the size of one token's keys and values in all layers."""
    layers, heads, depth = spec.network_spec.cache_shape()
    return 2 * layers * heads * depth * jnp.dtype(spec.runtime.dtype).itemsize


def most_slots(max_memory: int, program: Program) -> int:
    """Returns how many slots of the paged KV cache fit, beside the unused one."""
    if not max_memory:
        return sys.maxsize
    size = bytes_a_token(program.model_spec)
    _require_one_request(max_memory, (program.row_slots + 1) * size)
    return max_memory // size - 1


def most_requests(max_memory: int, program: Program, shared: Shared, example: Request) -> int:
    """Returns how many requests can run at once, where each row holds its own keys and values."""
    if not max_memory:
        return sys.maxsize
    devices = program.mesh.size
    rows = programs.as_rows(program, [example] * devices)
    arrays = jax.tree.leaves(programs.start.eval_shape(program, shared, rows))
    size = sum(x.size * x.dtype.itemsize for x in arrays) // devices
    # As many again may wait, encoded, for a row of the running batch, unless it has only one.
    _require_one_request(max_memory, size if devices * program.sequences == 1 else 2 * size)
    return max(1, devices * (max_memory // (2 * size)))


def _require_one_request(max_memory: int, size: int) -> None:
    require(
        size <= max_memory,
        f"max_memory must be {ceil_divide(size, 10**6):,}MB or more, for the longest request. "
        "Shorter limits on the prompt and the answer need less.",
    )
