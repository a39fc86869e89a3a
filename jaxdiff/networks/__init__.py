"""Flax networks. Outside this package a network is a spec and a flat dictionary of weights."""

import dataclasses
import functools
import re
from typing import Any

import jaxdiff.networks.compat  # noqa: F401

# isort: split
import jax
from flax import nnx
from jaxtyping import Array

from jaxdiff.networks import lora
from jaxdiff.networks.bart import Bart, BartSpec
from jaxdiff.networks.gpt2 import Gpt2, Gpt2Spec
from jaxdiff.networks.layers import Linear, Runtime
from jaxdiff.networks.rotary import Rotary, RotarySpec

Params = dict[str, Array]
Spec = BartSpec | RotarySpec | Gpt2Spec

KINDS: dict[str, tuple[type, type]] = {
    "bart": (BartSpec, Bart),
    "rotary": (RotarySpec, Rotary),
    "gpt2": (Gpt2Spec, Gpt2),
}


def spec_to_json(spec: Spec) -> dict[str, Any]:
    return {"kind": kind(spec), **dataclasses.asdict(spec)}


def spec_from_json(fields: dict[str, Any]) -> Spec:
    return KINDS[fields["kind"]][0](**{name: value for name, value in fields.items() if name != "kind"})


def initial_params(spec: Spec, key: Array) -> Params:
    state = nnx.state(_build(spec, Runtime(), nnx.Rngs(key)))
    return {_name(path): variable[...] for path, variable in nnx.to_flat_state(state)}


def param_shapes(spec: Spec) -> dict[str, jax.ShapeDtypeStruct]:
    _, variables = _skeleton(spec, Runtime())
    return {
        _name(path): jax.ShapeDtypeStruct(variable.shape, variable.dtype)
        for path, variable in sorted(variables, key=lambda item: _name(item[0]))
    }


def bind(spec: Spec, runtime: Runtime, params: Params) -> Any:
    """The network with these weights."""
    graph, variables = _skeleton(spec, runtime)
    filled = {path: variable.replace(params[_name(path)]) for path, variable in variables}
    return nnx.merge(graph, nnx.from_flat_state(filled))


@functools.lru_cache(maxsize=32)
def _skeleton(spec: Spec, runtime: Runtime) -> tuple[Any, list[tuple[Any, Any]]]:
    """The network's graph and its variables without values. Building it traces every initialiser, which is slow."""
    graph, state = nnx.split(nnx.eval_shape(lambda: _build(spec, runtime, nnx.Rngs(0))))
    return graph, list(nnx.to_flat_state(state))


def merged(spec: Spec, params: Params) -> tuple[Spec, Params]:
    """The same network with any adapters folded into its matrices."""
    return without_adapters(spec), lora.merge(params)


def without_adapters(spec: Spec) -> Spec:
    return dataclasses.replace(spec, lora_rank=0)


def for_sampling(params: Params, runtime: Runtime) -> Params:
    """The layers' matrices in the products' type, or a sampling loop would convert them at every step."""
    return {name: x.astype(runtime.dtype) if is_layer_matrix(name) else x for name, x in params.items()}


def is_layer_matrix(name: str) -> bool:
    return bool(re.search(r"\b(layers|h)\.\d+\..*\.kernel$", name))


def is_embedding(name: str) -> bool:
    return name.endswith((".embedding", "logits_bias"))


def kind(spec: Spec) -> str:
    return next(name for name, (spec_class, _) in KINDS.items() if isinstance(spec, spec_class))


def _build(spec: Spec, runtime: Runtime, rngs: nnx.Rngs) -> nnx.Module:
    network = KINDS[kind(spec)][1](spec, runtime, rngs)
    for path, module in list(nnx.iter_modules(network)) if spec.lora_rank else ():
        if isinstance(module, Linear) and is_layer_matrix(_name((*path, "kernel"))):
            lora.attach(module, spec.lora_rank, rngs)
    return network


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
