"""Flax networks. Outside this package a network is a spec and a flat dictionary of weights."""

import dataclasses
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from jaxdiff.networks.bart import Bart, BartSpec
from jaxdiff.networks.gpt2 import Gpt2, Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import Rotary, RotarySpec

Params = dict[str, Array]
Spec = BartSpec | RotarySpec

_KINDS: dict[str, tuple[type, type]] = {
    "bart": (BartSpec, Bart),
    "rotary": (RotarySpec, Rotary),
    "gpt2": (Gpt2Spec, Gpt2),
}


def spec_to_json(spec: Spec) -> dict[str, Any]:
    return {"kind": _kind(spec), **dataclasses.asdict(spec)}


def spec_from_json(fields: dict[str, Any]) -> Spec:
    return _KINDS[fields["kind"]][0](**{name: value for name, value in fields.items() if name != "kind"})


def initial_params(spec: Spec | Gpt2Spec, key: Array) -> Params:
    state = nnx.state(_KINDS[_kind(spec)][1](spec, Runtime(), nnx.Rngs(key)))
    return {_name(path): variable[...] for path, variable in nnx.to_flat_state(state)}


def param_shapes(spec: Spec | Gpt2Spec) -> dict[str, jax.ShapeDtypeStruct]:
    return jax.eval_shape(lambda: initial_params(spec, jax.random.key(0)))


def bind(spec: Spec | Gpt2Spec, runtime: Runtime, params: Params) -> Any:
    """The network with these weights."""
    graph, state = nnx.split(nnx.eval_shape(lambda: _KINDS[_kind(spec)][1](spec, runtime, nnx.Rngs(0))))
    filled = {path: variable.replace(params[_name(path)]) for path, variable in nnx.to_flat_state(state)}
    return nnx.merge(graph, nnx.from_flat_state(filled))


def for_sampling(params: Params, runtime: Runtime) -> Params:
    """The layers' matrices in the products' type, or a sampling loop would convert them at every step."""
    return {name: x.astype(runtime.dtype) if is_layer_matrix(name) else x for name, x in params.items()}


def is_layer_matrix(name: str) -> bool:
    return "layers." in name and name.endswith(".kernel")


def is_embedding(name: str) -> bool:
    return name.endswith((".embedding", "logits_bias"))


def _kind(spec: Spec | Gpt2Spec) -> str:
    return next(kind for kind, (spec_class, _) in _KINDS.items() if isinstance(spec, spec_class))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
