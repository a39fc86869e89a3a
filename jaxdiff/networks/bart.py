"""BART (Lewis et al., 2020) with a causal or bidirectional decoder. Names follow Hugging Face's."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require
from jaxdiff.networks import config_values, pretrained
from jaxdiff.networks.base import Decoder, NetworkRequest, NetworkSpec, Tensors, register_network
from jaxdiff.networks.layers import Runtime, apply_each, embedding, layer_norm, linear
from jaxdiff.ops.attention import Encoded, KeysValues, Visible, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.tuned import exact_gelu
from jaxdiff.settings import DataSettings, ModelSettings
from jaxdiff.types import Head, Hidden, Keys, Positions, Prefix, Tokens

POSITION_OFFSET = 2  # BART never uses the first two rows of its position tables
_TIED_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")


@register_network("bart")
@dataclass(frozen=True)
class BartSpec(NetworkSpec):
    """An encoder and a decoder of one width, with learned positions and tied embeddings."""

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
    edit_head: int = 0
    markov_head: bool = False

    layer_stacks: ClassVar = ("encoder.layers", "decoder.layers")
    head_weights: ClassVar = ("final_logits_bias",)
    token_weights: ClassVar = ("shared.embedding", "final_logits_bias")
    has_encoder: ClassVar = True
    model_type: ClassVar = "bart"
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "d_model",
        "heads": "encoder_attention_heads",
        "hidden_width": "encoder_ffn_dim",
        "encoder_layers": "encoder_layers",
        "decoder_layers": "decoder_layers",
        "positions": "max_position_embeddings",
    }

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        return cls(
            **request.common_fields,
            hidden_width=4 * request.model.width,
            encoder_layers=request.model.layers,
            decoder_layers=request.model.layers,
            positions=max(request.data.max_source_len, request.data.max_target_len),
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Bart":
        return Bart(self, runtime, rngs)

    def forward_flops(self, source: float, target: float) -> float:
        feed_forward = 2 * self.hidden_width
        encoder_layer = source * (4 * self.width + feed_forward + 2 * source)
        decoder_layer = target * (6 * self.width + feed_forward + 2 * (target + source))
        decoder_layer += source * 2 * self.width  # cross-attention's keys and values
        layers = self.encoder_layers * encoder_layer + self.decoder_layers * decoder_layer
        return 2 * self.width * (layers + target * self.vocabulary)

    def model_keys(self) -> dict[str, Any]:
        return super().model_keys() | {"layers": self.decoder_layers}

    def length_limits(self, data: DataSettings) -> dict[str, tuple[int, int]]:
        return {
            "data.max_source_len": (data.max_source_len, self.positions),
            "data.max_target_len": (data.max_target_len, self.positions),
        }

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads")

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(config, activation_function="gelu", tie_word_embeddings=True)
        sizes = config_values.sizes(config, cls.size_keys)
        for size in ("attention_heads", "ffn_dim"):
            require(
                config[f"encoder_{size}"] == config[f"decoder_{size}"],
                f"encoder_{size} and decoder_{size} differ, which is not supported.",
            )
        return cls(
            **sizes,
            causal=config_values.flag(config, "is_causal", True),
            scale_embedding=config_values.flag(config, "scale_embedding"),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        """bart-base's file lacks the `model.` prefix and the logits' bias."""
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
        pretrained.drop_tied_copies(tensors, "shared.weight", _TIED_COPIES)
        bias = tensors.get("final_logits_bias", np.zeros(self.vocabulary, np.float32))
        return pretrained.transposed(self, tensors) | {"final_logits_bias": bias.ravel()}

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        if self.timed or self.scalar_head:
            return None
        config = pretrained.config_of(self, "BartForConditionalGeneration") | {
            "decoder_attention_heads": self.heads,
            "decoder_ffn_dim": self.hidden_width,
            "scale_embedding": self.scale_embedding,
            "activation_function": "gelu",
            "dropout": model.dropout,
            "activation_dropout": model.dropout,
            "attention_dropout": model.attention_dropout,
            "forced_eos_token_id": None,
        }
        return config if self.causal else config | {"is_causal": False}

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        tensors = pretrained.transposed(self, tensors)
        bias = tensors.pop("final_logits_bias")
        prefixed = {f"model.{name}": tensor for name, tensor in tensors.items()}
        return prefixed | {"final_logits_bias": bias[None]}


class Attention(nnx.Module):
    """Its keys and values are projected apart, so that they can be kept."""

    def __init__(
        self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, output_scale: float
    ) -> None:
        self.heads = spec.heads
        self.runtime = runtime
        self.q_proj = linear(spec.width, spec.width, runtime, rngs)
        self.k_proj = linear(spec.width, spec.width, runtime, rngs)
        self.v_proj = linear(spec.width, spec.width, runtime, rngs)
        self.out_proj = linear(spec.width, spec.width, runtime, rngs, output_scale)

    def context(self, x: Hidden) -> KeysValues:
        """Returns the keys and values by which x is attended to."""
        keys, values = apply_each(x, self.k_proj, self.v_proj)
        return KeysValues(split_heads(keys, self.heads), split_heads(values, self.heads))

    def __call__(self, x: Hidden, context: KeysValues, visible: Visible, drop: Dropout) -> Hidden:
        queries = split_heads(self.q_proj(x), self.heads)
        drop_weights = functools.partial(drop, rate=self.runtime.attention_dropout)
        mixed = attend(queries, context, visible, drop_weights, self.runtime.attention)
        return drop(self.out_proj(mixed), self.runtime.dropout)


class Layer(nnx.Module):
    """A post-norm transformer layer."""

    def __init__(
        self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, cross_attention: bool
    ) -> None:
        self.runtime = runtime
        # Small branches let a post-norm stack train from scratch at a high learning rate.
        output_scale = (spec.encoder_layers + spec.decoder_layers) ** -1.0
        self.self_attn = Attention(spec, runtime, rngs, output_scale)
        self.self_attn_layer_norm = layer_norm(spec.width, runtime, rngs)
        if cross_attention:
            self.encoder_attn = Attention(spec, runtime, rngs, output_scale)
            self.encoder_attn_layer_norm = layer_norm(spec.width, runtime, rngs)
        self.fc1 = linear(spec.width, spec.hidden_width, runtime, rngs)
        self.fc2 = linear(spec.hidden_width, spec.width, runtime, rngs, output_scale)
        self.final_layer_norm = layer_norm(spec.width, runtime, rngs)

    def __call__(
        self,
        x: Hidden,
        visible: Visible,
        drop: Dropout,
        source: tuple[KeysValues, Visible] | None = None,
        past: KeysValues | None = None,
        slot: Int[Array, "#batch"] | int = 0,
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and the keys and values, written into any `past` at `slot`."""
        context = self.self_attn.context(x)
        if past is not None:
            context = past.write(context, slot)
        x = self.self_attn_layer_norm(x + self.self_attn(x, context, visible, drop))
        if source is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x, *source, drop))
        inner = drop(exact_gelu(self.fc1(x)), self.runtime.dropout)
        return self.final_layer_norm(x + drop(self.fc2(inner), self.runtime.dropout)), context


class Stack(nnx.Module):
    """The encoder's or the decoder's own weights."""

    def __init__(
        self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs, depth: int, cross_attention: bool
    ) -> None:
        self.embed_positions = embedding(spec.positions + POSITION_OFFSET, spec.width, rngs)
        self.layernorm_embedding = layer_norm(spec.width, runtime, rngs)
        self.layers = nnx.List([Layer(spec, runtime, rngs, cross_attention) for _ in range(depth)])


class Bart(Decoder):
    """Its KV cache holds the keys and values of each decoder layer's self-attention."""

    spec: BartSpec

    def __init__(self, spec: BartSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.shared = embedding(spec.vocabulary, spec.width, rngs)
        self.encoder = Stack(spec, runtime, rngs, spec.encoder_layers, cross_attention=False)
        self.decoder = Stack(spec, runtime, rngs, spec.decoder_layers, cross_attention=True)
        self.final_logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))
        self.add_conditioning(runtime, rngs)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Encoded:
        drop = Dropout(dropout)
        x = self._embed(self.encoder, source.ids, jnp.arange(source.ids.shape[1])[None], drop)
        for layer in self.encoder.layers:
            x, _ = self.runtime.run_layer(layer, x, Prefix(source.length), drop)
        contexts = [layer.encoder_attn.context(x) for layer in self.decoder.layers]
        return Encoded(contexts, source.length)

    def __call__(
        self,
        memory: Encoded,
        ids: Int[Array, "batch length"],
        positions: Positions,
        mask: Visible,
        cache: list[KeysValues] | None = None,
        *,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, list[KeysValues] | None]:
        drop = Dropout(dropout)
        x = self._embed(self.decoder, ids, positions, drop)
        shift = 0 if time is None else self.time_shift(time)
        contexts = []
        for number, layer in enumerate(self.decoder.layers):
            source = memory.layers[number], Prefix(memory.length)
            past = None if cache is None else cache[number]
            x, context = self.runtime.run_layer(
                layer, x + shift, mask, drop, source, past, positions[:, 0]
            )
            contexts.append(context)
        return x, None if cache is None else contexts

    def head(self) -> Head:
        return self.runtime.head(self.shared.table, self.final_logits_bias[...])

    def start_cache(self, memory: Encoded, length: int) -> list[KeysValues]:
        return memory.empty_cache(length)

    def cache_slots(self, memory: Encoded, cache: list[KeysValues]) -> int:
        return cache[0].length

    def _embed(
        self, stack: Stack, ids: Int[Array, "batch length"], positions: Positions, drop: Dropout
    ) -> Hidden:
        tokens = self.shared(ids) * (self.spec.width**0.5 if self.spec.scale_embedding else 1.0)
        x = tokens + stack.embed_positions(positions + POSITION_OFFSET)
        return drop(stack.layernorm_embedding(x), self.runtime.dropout)
