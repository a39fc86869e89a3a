"""A network whose adapters act at one token alone, so that for any other it is what it was."""

from typing import Any

from flax import nnx
from jaxtyping import Array, Int

from jaxdiff import networks
from jaxdiff.networks.base import Decoder, NetworkSpec
from jaxdiff.networks.layers import Linear, Runtime
from jaxdiff.types import Cache, Hidden, Memory, Params


class Gated:
    """A `types.WindowNetwork`. Only its call can meet the token, so the rest has no adapters."""

    def __init__(self, spec: NetworkSpec, runtime: Runtime, params: Params, token: int) -> None:
        self._adapted = spec, runtime, params
        self._token = token
        plain = networks.bind(networks.without_adapters(spec), runtime, params)
        self.encode = plain.encode
        self.decode = plain.decode
        self.head = plain.head
        self.scalar = plain.scalar
        self.start_cache = plain.start_cache
        self.extend = plain.extend

    def __call__(
        self, memory: Memory, ids: Int[Array, "batch length"], *rest: Any, **options: Any
    ) -> tuple[Hidden, Cache]:
        network: Decoder = networks.bind(*self._adapted)
        for _, module in nnx.iter_modules(network):
            if isinstance(module, Linear):
                module.gate = nnx.data(ids == self._token)
        return network(memory, ids, *rest, **options)
