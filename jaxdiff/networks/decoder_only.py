"""What the decoder-only networks share: one stack of layers with a KV cache.

A source comes before the target. It is prefilled from left to right, as in pretraining, and once
for all of a sampler's steps. The target may be causal or bidirectional.
"""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Self

from jaxtyping import Array, Float, Int

from jaxdiff.networks import prefix_lm
from jaxdiff.networks.base import Decoder
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.prefix_lm import EncodedSource, Layout
from jaxdiff.ops.attention import KeysValues, Visible
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Hidden, Keys, Positions, Prefix, Tokens

Ids = Int[Array, "batch length"]
# From states, a Layout, a Dropout and any cached keys and values: the new states and cache.
Layer = Callable[..., tuple[Hidden, KeysValues]]


@dataclass(frozen=True)
class CausalLmSpec(prefix_lm.PrefixLmSpec):
    """A decoder that `transformers` runs as a causal language model."""

    vocabulary: int
    width: int
    heads: int
    _: KW_ONLY
    tied: bool = True
    causal: bool = True
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0
    edit_head: int = 0
    markov_head: bool = False

    is_causal_lm: ClassVar = True
    has_torch_samplers: ClassVar = False

    def untied(self, changed: Collection[str], vocabulary: int) -> Self:
        return replace(self, tied=False, vocabulary=vocabulary)


class DecoderOnly(Decoder):
    """Its KV cache holds each layer's keys and values, with the source's first."""

    runtime: Runtime

    @abc.abstractmethod
    def embed(self, ids: Ids, positions: Positions) -> Hidden:
        """Returns the first layer's input."""

    @abc.abstractmethod
    def stack(self) -> Sequence[Layer]:
        """Returns the layers."""

    @abc.abstractmethod
    def finish(self, x: Hidden) -> Hidden:
        """Returns the states that the vocabulary projection reads, given the last layer's."""

    def encode(self, source: Tokens, dropout: Keys | None = None) -> EncodedSource:
        return self.prefill(source, dropout)[0]

    def prefill(self, source: Tokens, dropout: Keys | None) -> tuple[EncodedSource, list[Hidden]]:
        """Returns the source's keys and values, and each layer's output."""
        layout = prefix_lm.source_layout(source, Prefix(source.length, causal=True))
        outputs, contexts = self.run_layers(source.ids, layout, dropout=dropout)
        return EncodedSource(source, contexts), outputs

    def __call__(
        self,
        memory: EncodedSource,
        ids: Ids,
        positions: Positions,
        mask: Visible,
        cache: list[KeysValues] | None = None,
        *,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, list[KeysValues] | None]:
        slots = None if cache is None else self.cache_slots(memory, cache)
        layout = prefix_lm.target_layout(memory.source, positions, mask, slots)
        pasts = cache or prefix_lm.with_slots(memory.layers, ids.shape[1])
        outputs, contexts = self.run_layers(ids, layout, pasts, time, dropout)
        return self.finish(outputs[-1]), None if cache is None else contexts

    def run_layers(
        self,
        ids: Ids,
        layout: Layout,
        pasts: Sequence[KeysValues] = (),
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[list[Hidden], list[KeysValues]]:
        """Returns each layer's output, and the keys and values that it attended to."""
        drop = Dropout(dropout)
        x = self.embed(ids, layout.positions)
        shift = 0 if time is None else self.time_shift(time)
        outputs, contexts = [], []
        for number, layer in enumerate(self.stack()):
            past = pasts[number] if pasts else None
            x, context = self.runtime.run_layer(layer, x + shift, layout, drop, past)
            outputs.append(x)
            contexts.append(context)
        return outputs, contexts

    def start_cache(self, memory: EncodedSource, length: int) -> list[KeysValues]:
        return prefix_lm.with_slots(memory.layers, length)

    def cache_slots(self, memory: EncodedSource, cache: list[KeysValues]) -> int:
        return prefix_lm.target_slots(memory.source, cache)
