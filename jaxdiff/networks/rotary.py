"""A transformer with rotary positions that reads the source and the target as one sequence.

Time enters through adaptive layer norm. A source that sees only itself, as it does in the causal form, is
encoded once for all the steps of a sampler.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.networks import prefix_lm
from jaxdiff.networks.layers import TIME_FEATURES, Runtime, embedding, layer_norm, linear, time_features
from jaxdiff.networks.prefix_lm import Positions
from jaxdiff.ops.attention import Heads, KeysValues, Prefix, Visible, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Head, Hidden, Keys, Tokens
from jaxdiff.utils import token_rows

Condition = Float[Array, "batch condition"] | None


@dataclass(frozen=True)
class RotarySpec:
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

    @property
    def condition_width(self) -> int:
        return min(self.width, 128)

    def forward_flops(self, source: float, target: float) -> float:
        return prefix_lm.forward_flops(self.width, self.layers, self.vocabulary, source, target)


class RotaryMemory(NamedTuple):
    """The source's embeddings if it sees the target, and its keys and values if not."""

    source: Tokens
    embedded: Hidden | None
    layers: list[KeysValues]


class RotaryCache(NamedTuple):
    layers: list[KeysValues]
    previous: Int[Array, "batch"]


def _rotate(x: Heads, positions: Positions) -> Heads:
    half = x.shape[-1] // 2
    angles = positions[:, None, :, None] * 10_000.0 ** (-jnp.arange(half) / half)
    cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class AdaptiveNorm(nnx.Module):
    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(spec.width, rngs)
        if spec.timed:
            self.modulation = linear(spec.condition_width, 2 * spec.width, runtime, rngs, scale=0.0)

    def __call__(self, x: Hidden, condition: Condition) -> Hidden:
        if condition is None:
            return self.norm(x)
        scale, shift = jnp.split(self.modulation(condition)[:, None].astype(jnp.float32), 2, axis=-1)
        return self.norm(x) * (1 + scale) + shift


class Block(nnx.Module):
    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads, self.runtime = spec.heads, runtime
        output_scale = (2 * spec.layers) ** -0.5
        self.attention_norm, self.feed_forward_norm = (AdaptiveNorm(spec, runtime, rngs) for _ in range(2))
        self.query, self.key, self.value = (linear(spec.width, spec.width, runtime, rngs) for _ in range(3))
        self.output = linear(spec.width, spec.width, runtime, rngs, output_scale)
        self.up = linear(spec.width, 4 * spec.width, runtime, rngs)
        self.down = linear(4 * spec.width, spec.width, runtime, rngs, output_scale)

    def __call__(
        self,
        x: Hidden,
        positions: Positions,
        visible: Visible,
        condition: Condition,
        drop: Dropout,
        skip: int = 0,
        cached: tuple[KeysValues, Array | int] | None = None,
    ) -> tuple[Hidden, KeysValues]:
        """`positions` end with those of x. Its first `skip` are only attended to.

        `cached` gives earlier keys and values, and the place among them for the new ones.
        """
        normed, asking = self.attention_norm(x, condition), positions[:, positions.shape[1] - x.shape[1] + skip :]
        keys, values = (split_heads(project(normed), self.heads) for project in (self.key, self.value))
        context = KeysValues(_rotate(keys, positions[:, -x.shape[1] :]), values)
        if cached is not None:
            context = cached[0].write(context, cached[1])
        queries = _rotate(split_heads(self.query(normed[:, skip:]), self.heads), asking)
        drop_weights = functools.partial(drop, rate=self.runtime.attention_dropout, places={2: asking, 3: positions})
        drop_states = functools.partial(drop, rate=self.runtime.dropout, places={1: asking})
        visible = visible if isinstance(visible, Prefix) else visible[:, -asking.shape[1] :]
        x = x[:, skip:] + drop_states(self.output(attend(queries, context, visible, drop_weights, self.runtime.cudnn)))
        return x + drop_states(self.down(jax.nn.gelu(self.up(self.feed_forward_norm(x, condition))))), context


class Neighbour(nnx.Module):
    """Embeds a neighbouring token and whether it repeats this one, which a sum of embeddings is slow to learn."""

    def __init__(self, spec: RotarySpec, rngs: nnx.Rngs) -> None:
        self.token = embedding(spec.vocabulary + 1, spec.width, rngs)  # The extra row stands for "no neighbour".
        self.repeats = embedding(2, spec.width, rngs)

    def __call__(self, neighbour: Int[Array, "batch length"], own: Int[Array, "batch length"]) -> Hidden:
        return self.token(neighbour) + self.repeats((neighbour == own).astype(int))


class Rotary(nnx.Module):
    def __init__(self, spec: RotarySpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec, self.runtime = spec, runtime
        self.tokens = embedding(spec.vocabulary, spec.width, rngs)
        if spec.neighbours:
            self.left, self.right = (Neighbour(spec, rngs) for _ in range(2))
        if spec.source_positions:
            self.source_positions = embedding(spec.source_positions, spec.width, rngs)
        if spec.timed:
            self.time_in = linear(TIME_FEATURES, spec.condition_width, runtime, rngs)
            self.time_out = linear(spec.condition_width, spec.condition_width, runtime, rngs)
        self.layers = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.final_norm = AdaptiveNorm(spec, runtime, rngs)
        self.output_tokens = embedding(spec.vocabulary, spec.width, rngs)
        self.logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))
        if spec.scalar_head:
            self.scalar_in = linear(spec.width, spec.width, runtime, rngs)
            self.scalar_out = linear(spec.width, 1, Runtime(), rngs, scale=0.0)
        if spec.neighbours:
            self._prime_lookups()

    def _prime_lookups(self) -> None:
        """Starts each head attending a little to wherever the left neighbour is the token that asks.

        From independent weights such a look-up has no first-order gradient, and takes thousands of steps to appear.
        """
        for neighbour, shift in ((self.left, 1), (self.right, -1)):
            rolled = jnp.roll(self.tokens.embedding[...], shift, axis=1)
            neighbour.token.embedding[...] = neighbour.token.embedding[...].at[:-1].set(rolled)
            neighbour.repeats.embedding[...] = neighbour.repeats.embedding[...].at[0].set(0.0)
        for block in self.layers:
            block.key.kernel[...] = jnp.roll(block.query.kernel[...], 1, axis=0)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> RotaryMemory:
        x = self._embed(source, look_right=True)
        if self.spec.source_positions:
            x += self.source_positions(jnp.arange(source.ids.shape[1])) * self.spec.width**0.5
        if self.spec.source_sees_target:
            return RotaryMemory(source, x, [])
        drop, visible, contexts = Dropout(dropout), Prefix(source.length), []
        for block in self.layers:
            x, context = self.runtime.run_layer(block, x, prefix_lm.source_positions(source), visible, None, drop)
            contexts.append(context)
        return RotaryMemory(source, None, contexts)

    def decode(
        self,
        memory: RotaryMemory,
        tokens: Tokens,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> Hidden:
        source, drop, condition = memory.source, Dropout(dropout), self._condition(time)
        start, width = source.ids.shape[1], tokens.ids.shape[1]
        x = self._embed(tokens, look_right=not self.spec.causal)
        positions, visible = prefix_lm.layout(source, tokens, self.spec.causal)
        if memory.embedded is None:
            for block, past in zip(self.layers, prefix_lm.with_room(memory.layers, width), strict=True):
                x, _ = self.runtime.run_layer(block, x, positions, visible, condition, drop, cached=(past, start))
        else:
            x = jnp.concatenate([memory.embedded, x], axis=1)
            for number, block in enumerate(self.layers, 1):
                skip = start if number == self.spec.layers else 0
                x, _ = self.runtime.run_layer(block, x, positions, visible, condition, drop, skip)
        return self.final_norm(x, condition)

    def head(self) -> Head:
        return self.runtime.head(self.output_tokens.embedding[...], self.logits_bias[...])

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        return self.scalar_out(jax.nn.gelu(self.scalar_in(hidden)))[..., 0]

    def start_cache(self, memory: RotaryMemory, length: int) -> RotaryCache:
        nobody = jnp.full(len(memory.source.ids), self.spec.vocabulary, jnp.int32)
        return RotaryCache(prefix_lm.with_room(memory.layers, length), nobody)

    def extend(
        self, memory: RotaryMemory, cache: RotaryCache, token: Int[Array, "batch"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "batch width"], RotaryCache]:
        source, start = memory.source, memory.source.ids.shape[1]
        x = self._embed(token_rows.whole(jnp.stack([cache.previous, token], axis=1)), look_right=False)[:, 1:]
        visible = prefix_lm.visible_in_cache(source, cache.layers, position)
        positions, layers = source.length[:, None] + position, []
        for block, past in zip(self.layers, cache.layers, strict=True):
            x, context = block(x, positions, visible, None, Dropout(None), cached=(past, start + position))
            layers.append(context)
        return self.final_norm(x, None)[:, 0], RotaryCache(layers, token)

    def _embed(self, tokens: Tokens, look_right: bool) -> Hidden:
        x = self.tokens(tokens.ids)
        if self.spec.neighbours:
            nobody = self.spec.vocabulary
            ids = jnp.pad(
                jnp.where(token_rows.in_use(tokens), tokens.ids, nobody), ((0, 0), (1, 1)), constant_values=nobody
            )
            x += self.left(ids[:, :-2], tokens.ids) + (self.right(ids[:, 2:], tokens.ids) if look_right else 0)
        return x * self.spec.width**0.5

    def _condition(self, time: Float[Array, "batch"] | None) -> Condition:
        if time is None:
            return None
        return jax.nn.silu(self.time_out(jax.nn.silu(self.time_in(time_features(time)))))
