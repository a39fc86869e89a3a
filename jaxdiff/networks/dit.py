"""The diffusion transformer of MDLM (Sahoo et al., 2024) and BD3-LM (Arriola et al., 2025).

A condition c shifts, scales and gates each branch (Peebles and Xie, 2023). The published models are
not told the noise level, so c is that of level 0 throughout.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm, pretrained, rope
from jaxdiff.networks.base import Tensors, register_network
from jaxdiff.networks.decoder_only import DecoderOnly, Ids, Layer
from jaxdiff.networks.layers import Runtime, embedding, layer_norm, linear, rotate
from jaxdiff.networks.prefix_lm import EncodedSource, Layout
from jaxdiff.networks.published import PublishedSpec, as_stored
from jaxdiff.ops.attention import KeysValues, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Head, Hidden, Keys, Positions, Tokens

_LEVEL_FEATURES = 256
# Pieces of the files' names, with ours.
_NAMES = {
    "vocab_embed.embedding": "vocab_embed.weight",
    "output_layer.adaLN_modulation": "final_modulation",
    "output_layer.linear.bias": "logits_bias",
    "output_layer.linear.weight": "lm_head.weight",
    "output_layer.norm_final": "norm_final",
    ".mlp.0.": ".up.",
    ".mlp.2.": ".down.",
}


@register_network("mdlm")
@dataclass(frozen=True)
class MdlmSpec(PublishedSpec, prefix_lm.PrefixLmSpec):
    """One pre-norm stack with rotary positions, under full attention."""

    vocabulary: int
    width: int
    heads: int
    layers: int
    positions: int
    condition_width: int
    config: str = "{}"
    causal: bool = False
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0

    layer_stacks: ClassVar = ("blocks",)
    head_weights: ClassVar = ("logits_bias",)
    model_type: ClassVar = "mdlm"
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "hidden_dim",
        "heads": "n_heads",
        "layers": "n_blocks",
        "positions": "model_length",
        "condition_width": "cond_dim",
    }
    borrowed_tokenizer: ClassVar = "openai-community/gpt2"
    sample_defaults: ClassVar = {"steps": 128, "order": "random", "schedule": "linear"}

    @property
    def mask_id(self) -> int:
        return self.vocabulary - 1

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Dit":
        return Dit(self, runtime, rngs)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads", twice=True)

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(config, time_conditioning=False, causal=False, adaln=True)
        return cls(**config_values.sizes(config, cls.size_keys), config=as_stored(config))

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        # The modulations stand apart from the blocks: they read no token, and take no adapter.
        names = {r"^backbone\.": "", r"^blocks\.(\d+)\.adaLN_modulation": r"modulations.\1"}
        names |= {re.escape(theirs): ours for theirs, ours in _NAMES.items()}
        return self._transposed(pretrained.renamed(tensors, names, r"inv_freq$|^sampling_eps_"))

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        names = {re.escape(ours): theirs for theirs, ours in _NAMES.items()}
        names |= {r"^modulations\.(\d+)": r"blocks.\1.adaLN_modulation", "^": "backbone."}
        frequencies = {"rotary_emb.inv_freq": rope.plain(self.attention_depth(), 10_000.0)}
        return pretrained.renamed(self._transposed(tensors) | frequencies, names)

    def _transposed(self, tensors: Tensors) -> Tensors:
        """Returns the matrices transposed, to or from PyTorch's layout. The two tables stay."""
        tables = "vocab_embed.weight", "lm_head.weight"
        return {name: x if name in tables else x.T for name, x in tensors.items()}


@register_network("bd3lm")
@dataclass(frozen=True)
class Bd3lmSpec(MdlmSpec):
    """MDLM's network, under block-causal attention."""

    model_type: ClassVar = "bd3lm"
    sample_defaults: ClassVar = {"steps": 1024, "order": "random"}

    def trained_block_size(self, name: str) -> int:
        config = {"block_size": None} | json.loads(self.config)
        return config_values.size(config, "block_size", "block_size")

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        """Its files also hold the range of noise levels in its authors' training."""
        config = json.loads(self.config)
        levels = {"sampling_eps_min": 1e-3, "sampling_eps_max": 1.0}
        scalars = {key: np.array(config.get(key, x), np.float32) for key, x in levels.items()}
        return super().write_hugging_face(tensors) | scalars


class Block(nnx.Module):
    """Each branch adds gate · f(norm(x)(1 + scale) + shift)."""

    def __init__(self, spec: MdlmSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads = spec.heads
        self.runtime = runtime
        width = spec.width
        self.norm1 = layer_norm(width, runtime, rngs, bias=False)
        self.norm2 = layer_norm(width, runtime, rngs, bias=False)
        self.attn_qkv = linear(width, 3 * width, runtime, rngs, bias=False)
        self.attn_out = linear(width, width, runtime, rngs, bias=False)
        self.up = linear(width, 4 * width, runtime, rngs)
        self.down = linear(4 * width, width, runtime, rngs)

    def __call__(
        self,
        x: Hidden,
        layout: Layout,
        drop: Dropout,
        past: KeysValues | None,
        modulation: Float[Array, "6*width"],
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and their keys and values, written into any KV cache `past`."""
        drop_weights, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = jnp.split(modulation, 6)
        projected = jnp.split(self.attn_qkv(self.norm1(x) * (1 + scale) + shift), 3, axis=2)
        queries, keys, values = (split_heads(part, self.heads) for part in projected)
        queries = rotate(queries, layout.positions, self.runtime)
        context = KeysValues(rotate(keys, layout.positions, self.runtime), values)
        if past is not None:
            context = past.write(context, layout.slot)
        mixed = attend(queries, context, layout.visible, drop_weights, self.runtime.attention)
        x += gate * drop_states(self.attn_out(mixed))
        inner = jax.nn.gelu(self.up(self.norm2(x) * (1 + mlp_scale) + mlp_shift))
        return x + mlp_gate * drop_states(self.down(inner)), context


class Dit(DecoderOnly):
    """It has no source of its own: a prompt is part of its one sequence."""

    spec: MdlmSpec

    def __init__(self, spec: MdlmSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        condition = spec.condition_width
        self.vocab_embed = embedding(spec.vocabulary, spec.width, rngs)
        self.sigma_map = nnx.Dict(
            up=nnx.Linear(_LEVEL_FEATURES, condition, rngs=rngs),
            down=nnx.Linear(condition, condition, rngs=rngs),
        )
        self.blocks = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.modulations = nnx.List(
            [nnx.Linear(condition, 6 * spec.width, rngs=rngs) for _ in range(spec.layers)]
        )
        self.norm_final = layer_norm(spec.width, runtime, rngs, bias=False)
        self.final_modulation = nnx.Linear(condition, 2 * spec.width, rngs=rngs)
        self.lm_head = embedding(spec.vocabulary, spec.width, rngs)
        self.logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))

    def encode(self, source: Tokens, dropout: Keys | None = None) -> EncodedSource:
        require(not source.ids.shape[1], f"The network {self.spec.kind} encodes no source.")
        shape = len(source.ids), self.spec.heads, 0, self.spec.attention_depth()
        empty = jnp.zeros(shape, self.runtime.dtype)
        return EncodedSource(source, [KeysValues(empty, empty) for _ in self.blocks])

    def embed(self, ids: Ids, positions: Positions) -> Hidden:
        return self.vocab_embed(ids)

    def stack(self) -> Sequence[Layer]:
        condition = self._condition()
        pairs = zip(self.blocks, self.modulations, strict=True)
        return [functools.partial(block, modulation=layer(condition)) for block, layer in pairs]

    def finish(self, x: Hidden) -> Hidden:
        shift, scale = jnp.split(self.final_modulation(self._condition()), 2)
        return self.norm_final(x) * (1 + scale) + shift

    def head(self) -> Head:
        return self.runtime.head(self.lm_head.table, self.logits_bias[...])

    def _condition(self) -> Float[Array, "condition"]:
        level = jnp.repeat(jnp.array([1.0, 0.0]), _LEVEL_FEATURES // 2)  # cos 0, and then sin 0
        return jax.nn.silu(self.sigma_map["down"](jax.nn.silu(self.sigma_map["up"](level))))
