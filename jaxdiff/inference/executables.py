"""Calls the functions of `programs`, which a later process then need not trace.

JAX's compilation cache finds a program by tracing and lowering it, and that takes most of a second
start. So the lowered program is kept too, under its static arguments and shapes. That is done for
one CPU device and the package's own classes. Any other call goes to `jax.jit` as it is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh
from jax.stages import Compiled

from jaxdiff.distributed import sharding
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.programs import Program
from jaxdiff.ops import cpu
from jaxdiff.utils import memo

_STATIC = Program, ModelSpec, Mesh, int  # Such arguments come first.


class _Lowered(NamedTuple):
    """A function of flat arrays as `jax.export` saves it, with what that leaves out."""

    serialized: bytearray
    results: Any  # the tree of its results
    donated: list[int]  # the arguments whose memory it may take


def call(function: Any, *arguments: Any) -> Any:
    """Returns what the jitted function gives for these arguments."""
    static, traced = _split(arguments)
    executable = _executable(function, static, traced)
    return executable(*traced) if executable else function(*arguments)


def compile_ahead(function: Any, *arguments: Any) -> Any:
    """Compiles a call, whose arguments may be shapes, and returns the shapes of its results."""
    executable = _executable(function, *_split(arguments)) or function.lower(*arguments).compile()
    # With their layouts in memory they would not be the shapes of real arrays to `jax.jit`.
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=x.sharding, weak_type=x.weak_type
        ),
        executable.out_info,
    )


def _split(arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Sequence[Any]]:
    static = tuple(itertools.takewhile(lambda x: type(x) in _STATIC, arguments))
    return static, arguments[len(static) :]


def _executable(function: Any, static: tuple[Any, ...], traced: Sequence[Any]) -> Compiled | None:
    if jax.device_count() > 1 or not (memo.is_on() and sharding.on_cpu()):
        return None
    leaves, tree = jax.tree.flatten(traced)
    shapes = tuple((x.shape, x.dtype) for x in leaves)
    return _compiled(function, static, tree, shapes, flags=str(sorted(jax.config.values.items())))


@functools.cache
def _compiled(
    function: Any, static: tuple[Any, ...], tree: Any, shapes: tuple, flags: str
) -> Compiled | None:
    """Returns the executable for arguments of this structure, or None if it may not be kept."""
    description = memo.described((function.__name__, *map(_without_mesh, static)))
    if description is None:
        return None
    layout = sharding.replicated(sharding.make_mesh())
    traced = tree.unflatten(jax.ShapeDtypeStruct(*each, sharding=layout) for each in shapes)
    key = f"{description} {tree} {shapes} {flags}"
    lowered = memo.kept(key, functools.partial(_lower, function, static, traced))
    exported = jax.export.deserialize(lowered.serialized)

    def run(*arguments: Any) -> Any:
        return lowered.results.unflatten(exported.call(*jax.tree.leaves(arguments)))

    run.__name__ = function.__name__
    return jax.jit(run, donate_argnums=lowered.donated).lower(*traced).compile()


def _lower(function: Any, static: tuple[Any, ...], traced: Sequence[Any]) -> _Lowered:
    leaves, tree = jax.tree.flatten(traced)

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(*static, *jax.tree.unflatten(tree, leaves)))

    kernels = list(map(jax.export.DisabledSafetyCheck.custom_call, cpu.TARGETS))
    exported = jax.export.export(jax.jit(flat), disabled_checks=kernels)(*leaves)
    trace = function.trace(*static, *traced)
    each_argument = map(jax.tree.leaves, trace.args_info[0])
    donated = [number for number, own in enumerate(each_argument) if any(x.donated for x in own)]
    return _Lowered(exported.serialize(), jax.tree.structure(trace.out_info), donated)


def _without_mesh(argument: Any) -> Any:
    """Returns a static argument as it is described. There is only one mesh of one device."""
    if isinstance(argument, Program):
        return dataclasses.replace(argument, mesh=None)  # type: ignore[arg-type]
    return None if isinstance(argument, Mesh) else argument
