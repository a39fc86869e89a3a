"""BART (Lewis et al., 2020) with a causal or bidirectional decoder. Names follow Hugging Face's."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.networks.conditioning import ScalarHead, TimeShift
from jaxdiff.networks.layers import Runtime, embedding, layer_norm, linear
from jaxdiff.ops.attention import KeysValues, Prefix, Visible, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Head, Hidden, Keys, Tokens

POSITION_OFFSET = 2  # BART never uses the first two rows of its position tables


@dataclass(frozen=True)
class BartSpec:
    vocabulary: int
    width: int
    heads: int
    hidden_width: int
    encoder_layers: int
    decoder_layers: int
    positions: int
    causal: bool
    scale_embedding: bool = False
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0

    def forward_flops(self, source: float, target: float) -> float:
        """Of the matrix products, for one example of these lengths."""
        width, feed_forward = self.width, 2 * self.hidden_width
        encoder = self.encoder_layers * source * (4 * width + feed_forward + 2 * source)
        decoder = self.decoder_layers * (
            target * (6 * width + feed_forward + 2 * (target + source)) + source * 2 * width
        )
        return 2 * width * (encoder + decoder + target * self.vocabulary)


class BartMemory(NamedTuple):
    layers: list[KeysValues]  # for each decoder layer's cross-attention
    length: Int[Array, "batch"]


class Attention(nnx.Module):
    def __init__(self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, output_scale: float) -> None:
        self.heads, self.runtime = spec.heads, runtime
        self.q_proj, self.k_proj, self.v_proj = (linear(spec.width, spec.width, runtime, rngs) for _ in range(3))
        self.out_proj = linear(spec.width, spec.width, runtime, rngs, output_scale)

    def context(self, x: Hidden) -> KeysValues:
        return KeysValues(split_heads(self.k_proj(x), self.heads), split_heads(self.v_proj(x), self.heads))

    def __call__(self, x: Hidden, context: KeysValues, visible: Visible, drop: Dropout) -> Hidden:
        queries = split_heads(self.q_proj(x), self.heads)
        drop_weights = functools.partial(drop, rate=self.runtime.attention_dropout)
        mixed = attend(queries, context, visible, drop_weights, self.runtime.cudnn)
        return drop(self.out_proj(mixed), self.runtime.dropout)


class Layer(nnx.Module):
    def __init__(self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, cross_attention: bool) -> None:
        self.runtime = runtime
        # Small branches let a post-norm stack train from scratch at a high learning rate.
        output_scale = (spec.encoder_layers + spec.decoder_layers) ** -1.0
        self.self_attn = Attention(spec, runtime, rngs, output_scale)
        self.self_attn_layer_norm = layer_norm(spec.width, rngs)
        if cross_attention:
            self.encoder_attn = Attention(spec, runtime, rngs, output_scale)
            self.encoder_attn_layer_norm = layer_norm(spec.width, rngs)
        self.fc1 = linear(spec.width, spec.hidden_width, runtime, rngs)
        self.fc2 = linear(spec.hidden_width, spec.width, runtime, rngs, output_scale)
        self.final_layer_norm = layer_norm(spec.width, rngs)

    def __call__(
        self,
        x: Hidden,
        context: KeysValues | None,
        visible: Visible,
        drop: Dropout,
        source: tuple[KeysValues, Visible] | None = None,
    ) -> Hidden:
        """With no `context`, x attends to itself."""
        x = self.self_attn_layer_norm(x + self.self_attn(x, context or self.self_attn.context(x), visible, drop))
        if source is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, *source, drop))
        inner = drop(_gelu(self.fc1(x)), self.runtime.dropout)
        return self.final_layer_norm(x + drop(self.fc2(inner), self.runtime.dropout))


def _gelu(x: Hidden) -> Hidden:
    # jax.nn.gelu's exact form goes through erfc, which is several times slower on a CPU.
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


class Stack(nnx.Module):
    def __init__(self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, depth: int, cross_attention: bool) -> None:
        self.embed_positions = embedding(spec.positions + POSITION_OFFSET, spec.width, rngs)
        self.layernorm_embedding = layer_norm(spec.width, rngs)
        self.layers = nnx.List([Layer(spec, runtime, rngs, cross_attention) for _ in range(depth)])


class Bart(nnx.Module):
    def __init__(self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec, self.runtime = spec, runtime
        self.shared = embedding(spec.vocabulary, spec.width, rngs)
        self.encoder = Stack(spec, runtime, rngs, spec.encoder_layers, cross_attention=False)
        self.decoder = Stack(spec, runtime, rngs, spec.decoder_layers, cross_attention=True)
        self.final_logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))
        if spec.timed:
            self.time_shift = TimeShift(spec.width, runtime, rngs)
        if spec.scalar_head:
            self.scalar_head = ScalarHead(spec.width, runtime, rngs)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> BartMemory:
        drop, visible = Dropout(dropout), Prefix(source.length)
        x = self._embed(self.encoder, source.ids, drop)
        for layer in self.encoder.layers:
            x = self.runtime.run_layer(layer, x, None, visible, drop)
        return BartMemory([layer.encoder_attn.context(x) for layer in self.decoder.layers], source.length)

    def decode(
        self, memory: BartMemory, tokens: Tokens, time: Float[Array, "batch"] | None = None, dropout: Keys | None = None
    ) -> Hidden:
        drop, visible = Dropout(dropout), Prefix(tokens.length, self.spec.causal)
        x, shift = self._embed(self.decoder, tokens.ids, drop), 0 if time is None else self.time_shift(time)
        for layer, source in zip(self.decoder.layers, memory.layers, strict=True):
            x = self.runtime.run_layer(layer, x + shift, None, visible, drop, (source, Prefix(memory.length)))
        return x

    def head(self) -> Head:
        return self.runtime.head(self.shared.embedding[...], self.final_logits_bias[...])

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        return self.scalar_head(hidden)

    def start_cache(self, memory: BartMemory, length: int) -> list[KeysValues]:
        def empty(like: Array) -> Array:
            return jnp.zeros((*like.shape[:2], length, like.shape[3]), like.dtype)

        return jax.tree.map(empty, memory.layers)

    def extend(
        self, memory: BartMemory, cache: list[KeysValues], token: Int[Array, "batch"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "batch width"], list[KeysValues]]:
        drop, visible = Dropout(None), jnp.arange(cache[0].keys.shape[2])[None, None] <= position
        x = self._embed(self.decoder, token[:, None], drop, position)
        updated = []
        for layer, past, source in zip(self.decoder.layers, cache, memory.layers, strict=True):
            updated.append(past.write(layer.self_attn.context(x), position))
            x = layer(x, updated[-1], visible, drop, (source, Prefix(memory.length)))
        return x[:, 0], updated

    def _embed(self, stack: Stack, ids: Int[Array, "batch length"], drop: Dropout, start: Array | int = 0) -> Hidden:
        tokens = self.shared(ids) * (self.spec.width**0.5 if self.spec.scale_embedding else 1.0)
        positions = stack.embed_positions(start + POSITION_OFFSET + jnp.arange(ids.shape[1]))
        return drop(stack.layernorm_embedding(tokens + positions), self.runtime.dropout)
