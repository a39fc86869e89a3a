"""A transformer with rotary positions that reads the source and the target as one sequence.

Time enters through adaptive layer norm. A source that sees only itself, as it does in the causal
form, is encoded once for all the steps of a sampler.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm
from jaxdiff.networks.base import Decoder, NetworkRequest, NetworkSpec, register_network
from jaxdiff.networks.conditioning import EditHead
from jaxdiff.networks.layers import (
    TIME_FEATURES,
    Runtime,
    embedding,
    layer_norm,
    linear,
    rotate,
    time_features,
)
from jaxdiff.networks.prefix_lm import Layout
from jaxdiff.ops.attention import (
    KeysValues,
    Visible,
    as_mask,
    attend,
    split_heads,
    write_rows,
)
from jaxdiff.ops.dropout import Dropout
from jaxdiff.settings import DataSettings
from jaxdiff.types import Head, Hidden, Keys, Positions, Prefix, Tokens

Ids = Int[Array, "batch length"]
Condition = Float[Array, "batch condition"] | None


@register_network("rotary")
@dataclass(frozen=True)
class RotarySpec(NetworkSpec):
    """The network of Patel et al. (2026), which is trained from scratch."""

    vocabulary: int
    width: int
    heads: int
    layers: int
    causal: bool
    timed: bool
    scalar_head: bool
    source_sees_target: bool
    neighbours: bool
    source_positions: int  # rows of a learned position table for the source; 0 for none
    lora_rank: int = 0
    shallow_source: bool = False  # whether the source goes through no layer, and is only read
    edit_head: int = 0
    markov_head: bool = False

    layer_stacks: ClassVar = ("layers",)
    head_weights: ClassVar = ("logits_bias",)

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        model = request.model
        is_source_apart = model.encode_source_once or model.causal_decoder or model.shallow_source
        return cls(
            **request.common_fields,
            layers=model.layers,
            source_sees_target=not is_source_apart,
            neighbours=model.neighbour_embeddings,
            source_positions=request.data.max_source_len if model.source_positions else 0,
            shallow_source=model.shallow_source,
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Rotary":
        return Rotary(self, runtime, rngs)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads", twice=True)

    def can_cache(self, has_source: bool) -> bool:
        return not (self.neighbours or (has_source and self.source_sees_target))

    def model_keys(self) -> dict[str, Any]:
        return super().model_keys() | {
            "layers": self.layers,
            "encode_source_once": not self.source_sees_target,
            "neighbour_embeddings": self.neighbours,
            "source_positions": bool(self.source_positions),
            "shallow_source": self.shallow_source,
        }

    def length_limits(self, data: DataSettings) -> dict[str, tuple[int, int]]:
        if not self.source_positions:
            return {}
        return {"data.max_source_len": (data.max_source_len, self.source_positions)}

    @property
    def condition_width(self) -> int:
        """Of the time's embedding."""
        return min(self.width, 128)

    def forward_flops(self, source: float, target: float) -> float:
        sizes = self.width, self.layers, self.vocabulary
        if not self.shallow_source:
            return prefix_lm.forward_flops(*sizes, source, target)
        keys_and_attention = 4 * self.width * self.layers * source * (self.width + target)
        return prefix_lm.forward_flops(*sizes, 0, target) + keys_and_attention


class RotaryMemory(NamedTuple):
    """The source's embeddings if it sees the target, and its keys and values if not."""

    source: Tokens
    embedded: Hidden | None
    layers: list[KeysValues]


class RotaryCache(NamedTuple):
    """Each layer's keys and values, with the source's first, and the target's tokens."""

    layers: list[KeysValues]
    ids: Int[Array, "batch slots"]


class AdaptiveNorm(nnx.Module):
    """A layer norm that the time scales and shifts."""

    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(spec.width, runtime, rngs)
        if spec.timed:
            self.modulation = linear(spec.condition_width, 2 * spec.width, runtime, rngs, scale=0.0)

    def __call__(self, x: Hidden, condition: Condition) -> Hidden:
        if condition is None:
            return self.norm(x)
        scale, shift = jnp.split(
            self.modulation(condition)[:, None].astype(jnp.float32), 2, axis=-1
        )
        return self.norm(x) * (1 + scale) + shift


class Block(nnx.Module):
    """A pre-norm transformer layer."""

    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads = spec.heads
        self.runtime = runtime
        output_scale = (2 * spec.layers) ** -0.5
        self.attention_norm = AdaptiveNorm(spec, runtime, rngs)
        self.feed_forward_norm = AdaptiveNorm(spec, runtime, rngs)
        self.query = linear(spec.width, spec.width, runtime, rngs)
        self.key = linear(spec.width, spec.width, runtime, rngs)
        self.value = linear(spec.width, spec.width, runtime, rngs)
        self.output = linear(spec.width, spec.width, runtime, rngs, output_scale)
        self.up = linear(spec.width, 4 * spec.width, runtime, rngs)
        self.down = linear(4 * spec.width, spec.width, runtime, rngs, output_scale)

    def context(self, normed: Hidden, positions: Positions) -> KeysValues:
        """Returns the keys and values by which these states are attended to."""
        keys = split_heads(self.key(normed), self.heads)
        values = split_heads(self.value(normed), self.heads)
        return KeysValues(rotate(keys, positions, self.runtime), values)

    def __call__(
        self,
        x: Hidden,
        layout: Layout,
        condition: Condition,
        drop: Dropout,
        past: KeysValues | None = None,
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and their keys and values, written into any KV cache `past`.

        Without `past`, x may begin with states that `layout` does not ask for. Those are only
        attended to.
        """
        normed = self.attention_norm(x, condition)
        if past is None:
            context = self.context(normed, layout.key_positions)
        else:
            context = past.write(self.context(normed, layout.positions), layout.slot)

        skipped = x.shape[1] - layout.positions.shape[1]
        queries = rotate(
            split_heads(self.query(normed[:, skipped:]), self.heads), layout.positions, self.runtime
        )
        drop_weights, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        mixed = attend(queries, context, layout.visible, drop_weights, self.runtime.attention)
        x = x[:, skipped:] + drop_states(self.output(mixed))
        inner = jax.nn.gelu(self.up(self.feed_forward_norm(x, condition)))
        return x + drop_states(self.down(inner)), context


class Neighbour(nnx.Module):
    """Embeds a neighbouring token, and whether it repeats this one, which is slow to be learned."""

    def __init__(self, spec: RotarySpec, rngs: nnx.Rngs) -> None:
        self.token = embedding(spec.vocabulary + 1, spec.width, rngs)  # The last row is "none".
        self.repeats = embedding(2, spec.width, rngs)

    def __call__(self, neighbour: Ids, own: Ids) -> Hidden:
        return self.token(neighbour) + self.repeats((neighbour == own).astype(int))


class Rotary(Decoder):
    """A token's neighbours are those in the slots beside it, as far as the mask shows them."""

    spec: RotarySpec

    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.tokens = embedding(spec.vocabulary, spec.width, rngs)
        if spec.neighbours:
            self.left = Neighbour(spec, rngs)
            self.right = Neighbour(spec, rngs)
        if spec.source_positions:
            self.source_positions = embedding(spec.source_positions, spec.width, rngs)
        if spec.timed:
            self.time_in = linear(TIME_FEATURES, spec.condition_width, runtime, rngs)
            self.time_out = linear(spec.condition_width, spec.condition_width, runtime, rngs)
        self.layers = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.final_norm = AdaptiveNorm(spec, runtime, rngs)
        self.output_tokens = embedding(spec.vocabulary, spec.width, rngs)
        self.logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))
        if spec.edit_head:
            self.edit_head = EditHead(spec.width, spec.edit_head, runtime, rngs)
        if spec.scalar_head:
            self.scalar_in = linear(spec.width, spec.width, runtime, rngs)
            self.scalar_out = linear(spec.width, 1, Runtime(), rngs, scale=0.0)
        if spec.neighbours:
            self._prime_lookups()

    def _prime_lookups(self) -> None:
        """Starts each head attending a little to where the left neighbour is the asking token.

        From independent weights such a look-up has no first-order gradient, and takes thousands
        of steps to appear.
        """
        for neighbour, shift in ((self.left, 1), (self.right, -1)):
            rolled = jnp.roll(self.tokens.embedding[...], shift, axis=1)
            neighbour.token.embedding[...] = neighbour.token.embedding[...].at[:-1].set(rolled)
            neighbour.repeats.embedding[...] = neighbour.repeats.embedding[...].at[0].set(0.0)
        for block in self.layers:
            block.key.kernel[...] = jnp.roll(block.query.kernel[...], 1, axis=0)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> RotaryMemory:
        visible = Prefix(source.length)
        x = self._embed(source.ids, source.ids, 0, visible, look_right=True)
        if self.spec.source_positions:
            x += self.source_positions(jnp.arange(source.ids.shape[1])) * self.spec.width**0.5
        if self.spec.source_sees_target:
            return RotaryMemory(source, x, [])
        drop = Dropout(dropout)
        layout = prefix_lm.source_layout(source, visible)
        contexts = []
        for block in self.layers:
            if self.spec.shallow_source:
                context = block.context(block.attention_norm(x, None), layout.positions)
            else:
                x, context = self.runtime.run_layer(block, x, layout, None, drop)
            contexts.append(context)
        return RotaryMemory(source, None, contexts)

    def __call__(
        self,
        memory: RotaryMemory,
        ids: Ids,
        positions: Positions,
        mask: Visible,
        cache: RotaryCache | None = None,
        *,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, RotaryCache | None]:
        drop = Dropout(dropout)
        condition = self._condition(time)
        look_right = not self.spec.causal
        if cache is None:
            layout = prefix_lm.target_layout(memory.source, positions, mask, None)
            x = self._embed(ids, ids, 0, mask, look_right)
            if memory.embedded is not None:
                return self._with_source(memory.embedded, x, layout, condition, drop), None
            pasts = prefix_lm.with_slots(memory.layers, ids.shape[1])
        else:
            layout = prefix_lm.target_layout(memory.source, positions, mask, cache.ids.shape[1])
            cache = cache._replace(ids=write_rows(cache.ids, ids, positions[:, 0], axis=1))
            x = self._embed(ids, cache.ids, positions[:, :1], mask, look_right)
            pasts = cache.layers
        contexts = []
        for block, past in zip(self.layers, pasts, strict=True):
            x, context = self.runtime.run_layer(block, x, layout, condition, drop, past)
            contexts.append(context)
        hidden = self.final_norm(x, condition)
        return hidden, None if cache is None else cache._replace(layers=contexts)

    def head(self) -> Head:
        return self.runtime.head(self.output_tokens.table, self.logits_bias[...])

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        return self.scalar_out(jax.nn.gelu(self.scalar_in(hidden)))[..., 0]

    def start_cache(self, memory: RotaryMemory, length: int) -> RotaryCache:
        require(memory.embedded is None, "A cache needs model.encode_source_once=true.")
        ids = jnp.zeros((len(memory.source.ids), length), jnp.int32)
        return RotaryCache(prefix_lm.with_slots(memory.layers, length), ids)

    def cache_slots(self, memory: RotaryMemory, cache: RotaryCache) -> int:
        return cache.ids.shape[1]

    def _with_source(
        self, source: Hidden, target: Hidden, layout: Layout, condition: Condition, drop: Dropout
    ) -> Hidden:
        """Returns the target's last states, when the source sees the target too."""
        whole = prefix_lm.whole_layout(layout, source.shape[1])
        x = jnp.concatenate([source, target], axis=1)
        *inner, last = self.layers
        for block in inner:
            x, _ = self.runtime.run_layer(block, x, whole, condition, drop)
        x, _ = self.runtime.run_layer(last, x, layout, condition, drop)
        return self.final_norm(x, condition)

    def _embed(
        self,
        ids: Ids,
        row: Int[Array, "batch slots"],
        start: Int[Array, "#batch 1"] | int,
        mask: Visible,
        look_right: bool,
    ) -> Hidden:
        """Returns the embeddings of `ids`, which lie in `row` from the slot `start` on."""
        x = self.tokens(ids)
        if self.spec.neighbours and ids.shape[1]:
            slots = start + jnp.arange(ids.shape[1])[None]
            beside = self.left(self._seen_at(slots - 1, row, mask), ids)
            if look_right:
                beside += self.right(self._seen_at(slots + 1, row, mask), ids)
            x += beside
        return x * self.spec.width**0.5

    def _seen_at(self, slots: Positions, row: Int[Array, "batch slots"], mask: Visible) -> Ids:
        """Returns the token in each entry of `slots`, or the id for none where that is not seen."""
        is_that_slot = jnp.arange(row.shape[1]) == slots[..., None]
        is_seen = (as_mask(mask, row.shape[1]) & is_that_slot).any(axis=2)
        there = jnp.take_along_axis(row, slots, axis=1, mode="clip")
        return jnp.where(is_seen, there, self.spec.vocabulary)

    def _condition(self, time: Float[Array, "batch"] | None) -> Condition:
        if time is None:
            return None
        return jax.nn.silu(self.time_out(jax.nn.silu(self.time_in(time_features(time)))))
