"""What a compiled program holds, read from XLA's text of it."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_KERNEL_CALLS = {"attention": "__cudnn$fmha", "head": "__gpu$xla.gpu.triton"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.+?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Instruction(NamedTuple):
    """One line of XLA's text, and whether a loop runs it."""

    operation: str
    size: int  # of its result, in bytes
    details: str
    in_loop: bool


def instructions(text: str) -> list[Instruction]:
    """Returns the instructions that the entry reaches. One in a loop is listed once."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def visit(name: str, in_loop: bool) -> Iterator[Instruction]:
        for shape, operation, details in _INSTRUCTION.findall(bodies[name]):
            yield Instruction(operation, _size(shape), details, in_loop)
            # Updates and ends name the computation that their start calls.
            if not operation.endswith(("-update", "-done")):
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(details))):
                    yield from visit(called, in_loop or operation == "while")

    entry_name = next(name for entry, name, _ in found if entry)
    return list(visit(entry_name, in_loop=False))


def kernels(program: list[Instruction]) -> list[str]:
    """Returns the fused kernels that the program calls, by their names in `model.kernels`."""
    calls = [
        instruction.details for instruction in program if instruction.operation == "custom-call"
    ]
    return [name for name, target in _KERNEL_CALLS.items() if any(target in call for call in calls)]


def collectives(program: list[Instruction]) -> list[Instruction]:
    """Returns the exchanges between devices. An asynchronous one is counted at its end."""
    return [
        instruction
        for instruction in program
        if instruction.operation.removesuffix("-done") in _COLLECTIVES
    ]


def host_stops(program: list[Instruction]) -> int:
    """Returns how many branches and loops of unknown length lie within loops.

    At each of them a GPU waits for the host.
    """
    return sum(
        instruction.operation == "conditional"
        or (instruction.operation == "while" and not _TRIPS.search(instruction.details))
        for instruction in program
        if instruction.in_loop
    )


def _size(shape: str) -> int:
    total = 0
    for bits, dimensions in _ARRAY.findall(shape):
        elements = math.prod(int(length) for length in dimensions.split(",") if length)
        total += int(bits or 8) * elements // 8
    return total
