"""Flax networks, a file each. Outside this package a network is a spec and a flat dictionary."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jaxdiff.networks.compat  # noqa: F401

# isort: split
import jax
from flax import nnx
from jaxtyping import Array, Key

from jaxdiff.errors import require
from jaxdiff.networks import config_values, lora
from jaxdiff.networks.base import NETWORKS, Decoder, NetworkSpec
from jaxdiff.networks.conditioning import MarkovHead
from jaxdiff.networks.layers import Linear, Runtime
from jaxdiff.types import Params
from jaxdiff.utils.memo import memoized


class WeightRoles(NamedTuple):
    """The names of the weights that training treats apart."""

    layer_matrices: frozenset[str]
    embeddings: frozenset[str]  # of tokens and positions, with the vocabulary projection


def spec_to_json(spec: NetworkSpec) -> dict[str, Any]:
    """Returns the spec as workdirs and exports store it."""
    return {"kind": spec.kind, **dataclasses.asdict(spec)}


def spec_from_json(stored: Mapping[str, Any]) -> NetworkSpec:
    """Returns the spec that was stored. A spec is hashed, so JSON's lists become tuples again."""
    is_spec = isinstance(stored, Mapping) and isinstance(stored.get("kind"), str)
    require(is_spec, "the network must be a JSON object that names its kind.")
    fields = {name: _with_tuples(x) for name, x in stored.items()}
    kind = fields.pop("kind")
    spec_class = NETWORKS.saved(kind)
    config_values.check_stored(spec_class, fields, kind in NETWORKS.built_in)
    spec = spec_class(**fields)
    spec.check_sizes({})
    return spec


def initial_params(spec: NetworkSpec, key: Key[Array, ""]) -> Params:
    """Returns random weights."""
    state = nnx.state(_build(spec, Runtime(), nnx.Rngs(key)))
    return {_name(path): variable[...] for path, variable in nnx.to_flat_state(state)}


def param_shapes(spec: NetworkSpec) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the weights' shapes, in the order of their names."""
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in _weights(spec)}


def bind(spec: NetworkSpec, runtime: Runtime, params: Params) -> Decoder:
    """Returns the network with these weights."""
    graph, variables = _skeleton(spec, runtime)
    filled = {path: variable.replace(params[_name(path)]) for path, variable in variables}
    return nnx.merge(graph, nnx.from_flat_state(filled))


@memoized
def weight_roles(spec: NetworkSpec) -> WeightRoles:
    """Returns the roles by the kinds of the modules and by the spec, and never by a pattern."""
    network = bind(spec, Runtime(), param_shapes(spec))  # type: ignore[arg-type]
    tables = [path for path, module in nnx.iter_modules(network) if isinstance(module, nnx.Embed)]
    return WeightRoles(
        layer_matrices=frozenset(f"{name}.kernel" for name in _layer_linears(spec, network)),
        embeddings=frozenset(
            [*(f"{_name(path)}.embedding" for path in tables), *spec.head_weights]
        ),
    )


def without_adapters(spec: NetworkSpec) -> NetworkSpec:
    """Returns the spec of the weights that `lora.merge` gives."""
    return dataclasses.replace(spec, lora_rank=0)


def with_markov_head(spec: NetworkSpec, wanted: bool) -> NetworkSpec:
    """Returns the spec with or without one. A network that has no such field guesses without."""
    has_field = "markov_head" in spec.__dataclass_fields__
    return dataclasses.replace(spec, markov_head=wanted) if has_field else spec


def for_sampling(spec: NetworkSpec, runtime: Runtime, params: Params) -> Params:
    """Converts the layers' matrices to the matmuls' type once, and not at every step."""
    matrices = weight_roles(spec).layer_matrices
    return {name: x.astype(runtime.dtype) if name in matrices else x for name, x in params.items()}


class _SameKey(nnx.RngStream):
    """Enough for shapes. Deriving a key for each weight would take most of the time to load."""

    def __call__(self) -> Array:
        return self.key.get_value()


@functools.lru_cache(maxsize=32)
def _skeleton(spec: NetworkSpec, runtime: Runtime) -> tuple[Any, list[tuple[Any, Any]]]:
    """Returns the graph, and its variables without values. Tracing every initialiser is slow."""

    def build() -> Decoder:
        rngs: Any = nnx.Rngs()  # Its streams are attributes that its type does not list.
        rngs.default = _SameKey(0, tag="default")
        return _build(spec, runtime, rngs)

    graph, state = nnx.split(nnx.eval_shape(build))
    return graph, list(nnx.to_flat_state(state))


@memoized
def _weights(spec: NetworkSpec) -> list[tuple[str, tuple[int, ...], Any]]:
    """Returns each weight's name, shape and type."""
    _, variables = _skeleton(spec, Runtime())
    return sorted((_name(path), x.shape, x.dtype) for path, x in variables)


def _build(spec: NetworkSpec, runtime: Runtime, rngs: nnx.Rngs) -> Decoder:
    network = spec.build(runtime, rngs)
    if spec.markov_head:
        network.markov_head = MarkovHead(spec.width, runtime, rngs)
    if spec.lora_rank:
        for name, module in _layer_linears(spec, network).items():
            require(
                isinstance(module, Linear),
                f"{name} cannot take an adapter. Make it with jaxdiff.research.linear.",
            )
            lora.attach(module, spec.lora_rank, rngs)
    return network


def _layer_linears(spec: NetworkSpec, network: Decoder) -> dict[str, Any]:
    """Returns the linear layers within `spec.layer_stacks`, by name."""
    linears = {
        _name(path): module
        for path, module in nnx.iter_modules(network)
        if isinstance(module, nnx.Linear)
    }
    prefixes = tuple(f"{stack}." for stack in spec.layer_stacks)
    require(prefixes, f"The network {spec.kind} names no layer_stacks.")
    for prefix in prefixes:
        require(
            any(name.startswith(prefix) for name in linears),
            f"The network {spec.kind} has no linear layers in {prefix[:-1]}, of its layer_stacks.",
        )
    return {name: module for name, module in linears.items() if name.startswith(prefixes)}


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


NETWORKS.import_built_in(__name__)
