"""GPT-2 (Radford et al., 2019). Names follow Hugging Face's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm, pretrained
from jaxdiff.networks.base import NetworkRequest, Tensors, register_network
from jaxdiff.networks.decoder_only import CausalLmSpec, DecoderOnly, Ids, Layer
from jaxdiff.networks.layers import Runtime, embedding, layer_norm, linear
from jaxdiff.networks.prefix_lm import Layout
from jaxdiff.ops.attention import KeysValues, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.tuned import unfused
from jaxdiff.settings import ModelSettings
from jaxdiff.types import Head, Hidden, Positions


@register_network("gpt2")
@dataclass(frozen=True)
class Gpt2Spec(CausalLmSpec):
    """One pre-norm stack, with learned positions."""

    layers: int
    positions: int
    scales_scores: bool = True  # of attention, by 1/√depth

    layer_stacks: ClassVar = ("h",)
    model_type: ClassVar = "gpt2"
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "n_embd",
        "heads": "n_head",
        "layers": "n_layer",
        "positions": "n_positions",
    }
    token_weights: ClassVar = ("wte.embedding", "lm_head.embedding")
    table_names: ClassVar = ("transformer.wte.weight", "lm_head.weight")
    stores_inputs_first: ClassVar = True

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        _, positions = prefix_lm.longest_sequence(request.data)
        return cls(**request.common_fields, layers=request.model.layers, positions=positions)

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Gpt2":
        return Gpt2(self, runtime, rngs)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads")

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(
            config,
            activation_function="gelu_new",
            layer_norm_epsilon=1e-5,
            scale_attn_by_inverse_layer_idx=False,
            is_causal=True,
        )
        sizes = config_values.sizes(config, cls.size_keys)
        is_fourfold = config.get("n_inner") in (None, 4 * sizes["width"])
        require(is_fourfold, "only an n_inner of 4 times n_embd is supported.")
        return cls(
            **sizes,
            tied=config_values.flag(config, "tie_word_embeddings", True),
            scales_scores=config_values.flag(config, "scale_attn_weights", True),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        """Its matrices are [inputs, outputs] already. Older files also hold the causal mask."""
        tensors = {
            name.removeprefix("transformer."): tensor
            for name, tensor in tensors.items()
            if not name.endswith((".attn.bias", ".attn.masked_bias"))
        }
        if self.tied:
            pretrained.drop_tied_copies(tensors, "wte.weight", ["lm_head.weight"])
        return tensors

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        if self.timed or self.scalar_head or not self.causal:
            return None
        return pretrained.config_of(self, "GPT2LMHeadModel") | {
            "tie_word_embeddings": self.tied,
            "scale_attn_weights": self.scales_scores,
        }

    def cache_shape(self) -> tuple[int, int, int]:
        return self.layers, self.heads, self.width // self.heads

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        return pretrained.renamed(tensors, {"^(?!lm_head)": "transformer."})


class Block(nnx.Module):
    """A pre-norm transformer layer."""

    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads = spec.heads
        self.scales_scores = spec.scales_scores
        self.runtime = runtime
        width = spec.width
        output_scale = (2 * spec.layers) ** -0.5
        self.ln_1 = layer_norm(width, runtime, rngs)
        self.ln_2 = layer_norm(width, runtime, rngs)
        self.attn = nnx.Dict(
            c_attn=linear(width, 3 * width, runtime, rngs),
            c_proj=linear(width, width, runtime, rngs, output_scale),
        )
        self.mlp = nnx.Dict(
            c_fc=linear(width, 4 * width, runtime, rngs),
            c_proj=linear(4 * width, width, runtime, rngs, output_scale),
        )

    def __call__(
        self, x: Hidden, layout: Layout, drop: Dropout, past: KeysValues | None = None
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and their keys and values, written into any KV cache `past`."""
        parts = jnp.split(unfused(self.attn["c_attn"](self.ln_1(x))), 3, axis=-1)
        queries, keys, values = (split_heads(part, self.heads) for part in parts)
        if not self.scales_scores:  # `attend` always does.
            queries *= queries.shape[-1] ** 0.5
        context = KeysValues(keys, values)
        if past is not None:
            context = past.write(context, layout.slot)
        drop_weights, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        mixed = attend(queries, context, layout.visible, drop_weights, self.runtime.attention)
        x += drop_states(self.attn["c_proj"](mixed))
        inner = jax.nn.gelu(self.mlp["c_fc"](self.ln_2(x)))
        return x + drop_states(self.mlp["c_proj"](inner)), context


class Gpt2(DecoderOnly):
    """Positions are embedded with the tokens."""

    spec: Gpt2Spec

    def __init__(self, spec: Gpt2Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.wte = embedding(spec.vocabulary, spec.width, rngs)
        self.wpe = embedding(spec.positions, spec.width, rngs)
        self.h = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.ln_f = layer_norm(spec.width, runtime, rngs)
        if not spec.tied:
            self.lm_head = embedding(spec.vocabulary, spec.width, rngs)
        self.add_conditioning(runtime, rngs)

    def embed(self, ids: Ids, positions: Positions) -> Hidden:
        return self.wte(ids) + self.wpe(positions)

    def stack(self) -> Sequence[Layer]:
        return self.h

    def finish(self, x: Hidden) -> Hidden:
        return self.ln_f(x)

    def head(self) -> Head:
        table = self.wte if self.spec.tied else self.lm_head
        return self.runtime.head(table.table, jnp.zeros(self.spec.vocabulary))
