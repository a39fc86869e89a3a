"""Networks that are put together from the functions of others, so that none is ever patched."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Array, Bool, Float, Int

from jaxdiff import networks
from jaxdiff.networks import lora, packing
from jaxdiff.networks.base import NetworkSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.types import Cache, Hidden, Keys, Memory, Params, Tokens
from jaxdiff.utils import token_rows


@dataclass(frozen=True)
class Composed:
    """A `types.WindowNetwork` as its functions, any of which `dataclasses.replace` can swap."""

    call: Callable[..., Any]
    encode: Callable[..., Any]
    decode: Callable[..., Any]
    head: Callable[..., Any]
    scalar: Callable[..., Any]
    start_cache: Callable[..., Any]
    extend: Callable[..., Any]
    edits: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True)
    markov: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True)
    # Those of a `types.DraftingNetwork`, if it has a drafter.
    draft: Callable[..., Any] | None = dataclasses.field(default=None, kw_only=True)
    draft_masks: int = dataclasses.field(default=0, kw_only=True)

    @classmethod
    def of(cls, net: Any) -> "Composed":
        """Returns the functions of `net`."""
        if isinstance(net, Composed):
            return net
        functions = net.encode, net.decode, net.head, net.scalar, net.start_cache, net.extend
        return cls(net, *functions, edits=net.edits, markov=net.markov)

    def __call__(self, *arguments: Any, **options: Any) -> tuple[Hidden, Cache]:
        return self.call(*arguments, **options)


@dataclass(frozen=True)
class Skipping(Composed):
    """A `types.SkippingNetwork`."""

    pass_costs: Float[Array, "timed"]
    only: Callable[[Bool[Array, "batch length"]], Any]


def with_skipping(bind: Callable[[Params], Any], params: Params) -> Skipping:
    """Returns the network `bind(params)`, which spends nothing on padding."""

    def only(wanted: Bool[Array, "batch length"]) -> Any:
        return bind(packing.only(params, wanted))

    def encode(source: Tokens, dropout: Keys | None = None) -> Memory:
        return only(token_rows.in_use(source)).encode(source, dropout)

    def decode(memory: Memory, tokens: Tokens, *rest: Any, **options: Any) -> Hidden:
        return only(token_rows.in_use(tokens)).decode(memory, tokens, *rest, **options)

    functions: dict[str, Any] = vars(Composed.of(bind(params)))
    functions |= {"encode": encode, "decode": decode}
    return Skipping(**functions, pass_costs=params[packing.PASS_COSTS], only=only)


def with_gated_adapters(
    spec: NetworkSpec, runtime: Runtime, params: Params, token: int
) -> Composed:
    """Returns a network whose adapters act at `token` alone, which only its call can meet."""

    def call(memory: Memory, ids: Int[Array, "batch length"], *rest: Any, **options: Any) -> Any:
        net = networks.bind(spec, runtime, lora.gated(params, ids == token))
        return net(memory, ids, *rest, **options)

    plain = networks.bind(networks.without_adapters(spec), runtime, params)
    return dataclasses.replace(Composed.of(plain), call=call)
