"""Which GPU kernels a network runs with.

They are those that `model.kernels` allows, that apply, and that prove right here.
"""

import functools
import logging
from typing import NamedTuple

from jaxdiff.distributed import hosts
from jaxdiff.errors import UserError, first_line, require
from jaxdiff.ops import head_kernels, parity

log = logging.getLogger(__name__)

KERNELS = ("attention", "head")
_DEEPEST_HEAD = 128  # that cuDNN takes on every card


class Use(NamedTuple):
    """What decides whether a kernel applies."""

    dtype: str
    width: int
    heads: int
    attention_dropout: float
    depth: int  # of a head


@functools.cache
def choose(setting: str, use: Use, on_gpu: bool, check: bool) -> tuple[str, ...]:
    """Returns the names of the kernels to use.

    Under `auto` a kernel that cannot be used is left out; one that `setting` names raises instead.
    With `check`, each kernel first runs against its plain version on this process's device.
    """
    if setting == "none" or (setting == "auto" and not on_gpu):
        return ()
    require(on_gpu, f"model.kernels needs a GPU to be {setting}. Set it to auto.")
    chosen = []
    for name in KERNELS if setting in ("auto", "all") else (setting,):
        obstacle = _obstacle(name, use, by_name=setting != "auto")
        fault = _fault_on_any_host(name, use) if check and not obstacle else ""
        if not (obstacle or fault):
            chosen.append(name)
        elif setting != "auto":
            raise UserError(
                f"The fused {name} of model.kernels={setting} cannot be used: {obstacle or fault}"
            )
        else:
            level = logging.WARNING if fault else logging.INFO
            log.log(level, "The plain %s is used: %s", name, obstacle or fault)
    checked = ", checked against the plain version on this device" if chosen and check else ""
    log.info("Kernels: %s%s.", " and ".join(f"fused {name}" for name in chosen) or "none", checked)
    return tuple(chosen)


def _obstacle(name: str, use: Use, by_name: bool) -> str:
    """Returns why the kernel does not apply, if it does not."""
    if use.dtype != "bfloat16" and not (name == "head" and by_name):
        return "the kernel is for model.dtype=bfloat16."
    if name == "head":
        return "" if head_kernels.HAS_TRITON else head_kernels.NEEDS_TRITON
    if use.depth % 8 or use.depth > _DEEPEST_HEAD:
        return (
            f"cuDNN needs heads whose width is a multiple of 8, up to {_DEEPEST_HEAD}, "
            f"and these have {use.depth}."
        )
    if use.attention_dropout:
        return "cuDNN has no dropout, and model.attention_dropout is not 0."
    return ""


def _fault_on_any_host(name: str, use: Use) -> str:
    """Returns the fault that any host met, since all must compile the same step."""
    fault = _fault(name, use.dtype, use.width, use.heads, use.depth)
    if not hosts.anyone(bool(fault)):
        return ""
    return fault or "the kernel failed on another host."


@functools.cache
def _fault(name: str, dtype: str, width: int, heads: int, depth: int) -> str:
    # Odd lengths, and a vocabulary of several uneven chunks, reach the kernels' edges.
    if name == "head":
        cases = parity.head_cases(rows=4, length=67, width=width, vocabulary=5003, dtype=dtype)
    else:
        cases = parity.attention_cases(rows=4, heads=heads, depth=depth, target=67, source=131)
    for label, case in cases.items():
        try:
            error = case.error()
        except Exception as failure:  # The compilers and the driver raise many kinds.
            return f"the kernel for {label} failed on this device ({first_line(failure)[:200]})."
        if not error <= parity.TOLERANCE:
            return (
                f"the kernel for {label} differs from the plain version by {error:.2g} "
                "on this device."
            )
    return ""
