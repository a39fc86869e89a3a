"""What a compiled program holds, read from XLA's text of it."""

import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_KERNEL_CALLS = {"attention": "__cudnn$fmha", "head": "__gpu$xla.gpu.triton"}
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%\S+ = (.+?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_CALLED = re.compile(r"(?:calls|body|condition|to_apply|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_UPDATE = re.compile(r" (scatter|dynamic-update-slice)\(")
_IN_PLACE = {
    *("parameter", "tuple", "get-tuple-element", "bitcast", "call", "while", "conditional"),
    *("opt-barrier", "scatter", "dynamic-update-slice"),
}
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Instruction(NamedTuple):
    """One line of XLA's text, and whether a loop runs it."""

    operation: str
    size: int  # of its result, in bytes
    details: str
    in_loop: bool
    allocates: bool  # whether it writes its result to memory of its own


def instructions(text: str) -> list[Instruction]:
    """Returns the instructions that the entry reaches. One in a loop is listed once."""
    found = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in found}

    def visit(name: str, in_loop: bool, is_fused: bool = False) -> Iterator[Instruction]:
        for shape, operation, details in _INSTRUCTION.findall(bodies[name]):
            called = re.findall(r"%([\w.-]+)", " ".join(_CALLED.findall(details)))
            is_fusion = operation == "fusion"
            is_update = is_fusion and _UPDATE.search(bodies[called[0]])
            allocates = not (is_fused or is_update or operation in _IN_PLACE)
            yield Instruction(operation, _size(shape), details, in_loop, allocates)
            # Updates and ends name the computation that their start calls.
            for each in () if operation.endswith(("-update", "-done")) else called:
                yield from visit(each, in_loop or operation == "while", is_fused or is_fusion)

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


def copies(program: list[Instruction], sizes: Collection[int]) -> int:
    """Returns how many arrays a loop writes anew with one of these sizes, or up to 5% over it."""
    written = (each.size for each in program if each.in_loop and each.allocates)
    return sum(any(size <= found <= 1.05 * size for size in sizes) for found in written)


def _size(shape: str) -> int:
    total = 0
    for bits, dimensions in _ARRAY.findall(shape):
        elements = math.prod(int(length) for length in dimensions.split(",") if length)
        total += int(bits or 8) * elements // 8
    return total
