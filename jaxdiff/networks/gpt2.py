"""GPT-2 (Radford et al., 2019), causal or bidirectional over the target. Names follow Hugging Face's.

A source comes before the target. It is read left to right, as in pretraining, and once for all of a sampler's steps.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.networks import prefix_lm
from jaxdiff.networks.conditioning import ScalarHead, TimeShift
from jaxdiff.networks.layers import Runtime, embedding, layer_norm, linear
from jaxdiff.networks.prefix_lm import Positions
from jaxdiff.ops.attention import KeysValues, Prefix, Visible, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Head, Hidden, Keys, Tokens


@dataclass(frozen=True)
class Gpt2Spec:
    vocabulary: int
    width: int
    heads: int
    layers: int
    positions: int
    causal: bool = True
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0

    def forward_flops(self, source: float, target: float) -> float:
        return prefix_lm.forward_flops(self.width, self.layers, self.vocabulary, source, target)


class Gpt2Memory(NamedTuple):
    source: Tokens
    layers: list[KeysValues]


class Block(nnx.Module):
    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads, self.runtime = spec.heads, runtime
        width, output_scale = spec.width, (2 * spec.layers) ** -0.5
        self.ln_1, self.ln_2 = (layer_norm(width, rngs) for _ in range(2))
        self.attn = nnx.Dict(
            c_attn=linear(width, 3 * width, runtime, rngs), c_proj=linear(width, width, runtime, rngs, output_scale)
        )
        self.mlp = nnx.Dict(
            c_fc=linear(width, 4 * width, runtime, rngs), c_proj=linear(4 * width, width, runtime, rngs, output_scale)
        )

    def __call__(
        self,
        x: Hidden,
        positions: Positions,
        visible: Visible,
        drop: Dropout,
        cached: tuple[KeysValues, Array | int] | None = None,
    ) -> tuple[Hidden, KeysValues]:
        """`positions` end with those of x. `cached` gives earlier keys and values, and the place for the new ones."""
        # Without the barrier XLA fuses the split's gradient into the product's, and cannot tile that for a GPU.
        projected = jax.lax.optimization_barrier(self.attn["c_attn"](self.ln_1(x)))
        parts = jnp.split(projected, 3, axis=-1)
        queries, keys, values = (split_heads(part, self.heads) for part in parts)
        context = KeysValues(keys, values) if cached is None else cached[0].write(KeysValues(keys, values), cached[1])
        asking = positions[:, positions.shape[1] - x.shape[1] :]
        drop_weights = functools.partial(drop, rate=self.runtime.attention_dropout, places={2: asking, 3: positions})
        drop_states = functools.partial(drop, rate=self.runtime.dropout, places={1: asking})
        visible = visible if isinstance(visible, Prefix) else visible[:, -x.shape[1] :]
        x += drop_states(self.attn["c_proj"](attend(queries, context, visible, drop_weights, self.runtime.cudnn)))
        return x + drop_states(self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x))))), context


class Gpt2(nnx.Module):
    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec, self.runtime = spec, runtime
        self.wte = embedding(spec.vocabulary, spec.width, rngs)
        self.wpe = embedding(spec.positions, spec.width, rngs)
        self.h = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.ln_f = layer_norm(spec.width, rngs)
        if spec.timed:
            self.time_shift = TimeShift(spec.width, runtime, rngs)
        if spec.scalar_head:
            self.scalar_head = ScalarHead(spec.width, runtime, rngs)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Gpt2Memory:
        drop, positions, contexts = Dropout(dropout), prefix_lm.source_positions(source), []
        x = self.wte(source.ids) + self.wpe(positions)
        for block in self.h:
            x, context = self.runtime.run_layer(block, x, positions, Prefix(source.length, causal=True), drop)
            contexts.append(context)
        return Gpt2Memory(source, contexts)

    def decode(
        self, memory: Gpt2Memory, tokens: Tokens, time: Float[Array, "batch"] | None = None, dropout: Keys | None = None
    ) -> Hidden:
        drop, start = Dropout(dropout), memory.source.ids.shape[1]
        positions, visible = prefix_lm.layout(memory.source, tokens, self.spec.causal)
        x, shift = self.wte(tokens.ids) + self.wpe(positions[:, start:]), 0 if time is None else self.time_shift(time)
        for block, past in zip(self.h, prefix_lm.with_room(memory.layers, tokens.ids.shape[1]), strict=True):
            x, _ = self.runtime.run_layer(block, x + shift, positions, visible, drop, (past, start))
        return self.ln_f(x)

    def head(self) -> Head:
        return self.runtime.head(self.wte.embedding[...], jnp.zeros(self.spec.vocabulary))

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        return self.scalar_head(hidden)

    def start_cache(self, memory: Gpt2Memory, length: int) -> list[KeysValues]:
        return prefix_lm.with_room(memory.layers, length)

    def extend(
        self, memory: Gpt2Memory, cache: list[KeysValues], token: Int[Array, "batch"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "batch width"], list[KeysValues]]:
        source = memory.source
        positions, visible = source.length[:, None] + position, prefix_lm.visible_in_cache(source, cache, position)
        x, updated = self.wte(token[:, None]) + self.wpe(positions), []
        for block, past in zip(self.h, cache, strict=True):
            x, context = block(x, positions, visible, Dropout(None), (past, source.ids.shape[1] + position))
            updated.append(context)
        return self.ln_f(x)[:, 0], updated
