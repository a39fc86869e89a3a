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
    operation: str
    size: int  # of its result, in bytes
    details: str
    in_loop: bool


def instructions(text: str) -> list[Instruction]:
    """Those that the entry reaches. One in a loop is listed once."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def visit(name: str, in_loop: bool) -> Iterator[Instruction]:
        for shape, operation, details in _INSTRUCTION.findall(bodies[name]):
            yield Instruction(operation, _size(shape), details, in_loop)
            if not operation.endswith(
                ("-update", "-done")
            ):  # They name the computation that their start calls.
                for called in re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(details))):
                    yield from visit(called, in_loop or operation == "while")

    return list(visit(next(name for entry, name, _ in found if entry), in_loop=False))


def kernels(program: list[Instruction]) -> list[str]:
    calls = [
        instruction.details for instruction in program if instruction.operation == "custom-call"
    ]
    return [name for name, target in _KERNEL_CALLS.items() if any(target in call for call in calls)]


def collectives(program: list[Instruction]) -> list[Instruction]:
    """Exchanges between devices. Of an asynchronous one, the end has the result's shape."""
    return [
        instruction
        for instruction in program
        if instruction.operation.removesuffix("-done") in _COLLECTIVES
    ]


def host_stops(program: list[Instruction]) -> int:
    """The branches and the loops of unknown length within loops, at each of which a GPU waits for the host."""
    return sum(
        instruction.operation == "conditional"
        or (instruction.operation == "while" and not _TRIPS.search(instruction.details))
        for instruction in program
        if instruction.in_loop
    )


def _size(shape: str) -> int:
    total = 0
    for bits, dimensions in _ARRAY.findall(shape):
        total += (
            int(bits or 8)
            * math.prod(int(length) for length in dimensions.split(",") if length)
            // 8
        )
    return total
