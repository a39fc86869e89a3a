"""GPT-2 (Radford et al., 2019), which scores generated text. Names follow Hugging Face's."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxdiff.networks.layers import Runtime, embedding, layer_norm, linear
from jaxdiff.ops.attention import KeysValues, attend, split_heads
from jaxdiff.types import Head, Hidden


@dataclass(frozen=True)
class Gpt2Spec:
    vocabulary: int
    width: int
    heads: int
    layers: int
    positions: int


class Block(nnx.Module):
    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads = spec.heads
        self.ln_1, self.ln_2 = (layer_norm(spec.width, rngs) for _ in range(2))
        width = spec.width
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width, runtime, rngs), c_proj=linear(width, width, runtime, rngs))
        self.mlp = nnx.Dict(
            c_fc=linear(width, 4 * width, runtime, rngs), c_proj=linear(4 * width, width, runtime, rngs)
        )

    def __call__(self, x: Hidden) -> Hidden:
        queries, *context = (
            split_heads(part, self.heads) for part in jnp.split(self.attn["c_attn"](self.ln_1(x)), 3, -1)
        )
        x += self.attn["c_proj"](attend(queries, KeysValues(*context), jnp.tri(x.shape[1], dtype=bool)[None]))
        return x + self.mlp["c_proj"](jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x))))


class Gpt2(nnx.Module):
    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.wte = embedding(spec.vocabulary, spec.width, rngs)
        self.wpe = embedding(spec.positions, spec.width, rngs)
        self.h = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.ln_f = layer_norm(spec.width, rngs)

    def __call__(self, ids: Int[Array, "batch length"]) -> Hidden:
        x = self.wte(ids) + self.wpe(jnp.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def head(self) -> Head:
        table = self.wte.embedding[...]
        return Head(table, jnp.zeros(len(table)))
