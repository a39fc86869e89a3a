"""T5 (Raffel et al., 2020), its version 1.1, Flan-T5 and mT5. Names follow Hugging Face's."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.networks import config_values, pretrained
from jaxdiff.networks.base import Decoder, NetworkRequest, NetworkSpec, Tensors, register_network
from jaxdiff.networks.layers import Runtime, apply_each, embedding, linear, rms_norm
from jaxdiff.ops.attention import (
    Bias,
    Encoded,
    KeysValues,
    Visible,
    attend,
    split_heads,
    write_rows,
)
from jaxdiff.ops.dropout import Dropout
from jaxdiff.settings import ModelSettings
from jaxdiff.types import Framing, Head, Hidden, Keys, Positions, Prefix, Tokens

_TIED_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@register_network("t5")
@dataclass(frozen=True)
class T5Spec(NetworkSpec):
    """A pre-norm encoder and decoder, whose attention is biased by the distance between tokens."""

    vocabulary: int
    width: int
    heads: int
    head_dim: int
    hidden_width: int
    encoder_layers: int
    decoder_layers: int
    buckets: int = 32
    max_distance: int = 128
    epsilon: float = 1e-6
    gated: bool = True
    tied: bool = False  # as in the first T5, which then divides the last states by √width
    causal: bool = True
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0
    edit_head: int = 0
    markov_head: bool = False

    layer_stacks: ClassVar = ("encoder.block", "decoder.block")
    framing: ClassVar = Framing((), ("eos",), decoder_start="pad", opening=("pad",))
    has_encoder: ClassVar = True
    model_type: ClassVar = "t5"
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "d_model",
        "heads": "num_heads",
        "head_dim": "d_kv",
        "hidden_width": "d_ff",
        "encoder_layers": "num_layers",
        "decoder_layers": "num_decoder_layers",
        "buckets": "relative_attention_num_buckets",
        "max_distance": "relative_attention_max_distance",
    }
    token_weights: ClassVar = ("shared.embedding", "lm_head.embedding")
    table_names: ClassVar = ("shared.weight", "lm_head.weight")
    has_torch_samplers: ClassVar = False
    architecture: ClassVar[str] = "T5ForConditionalGeneration"

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        model = request.model
        return cls(
            **request.common_fields,
            head_dim=model.width // model.heads,
            hidden_width=8 * model.width // 3,
            encoder_layers=model.layers,
            decoder_layers=model.layers,
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "T5":
        return T5(self, runtime, rngs)

    def attention_depth(self) -> int:
        return self.head_dim

    def forward_flops(self, source: float, target: float) -> float:
        inner = self.heads * self.head_dim
        feed_forward = (2 + self.gated) * self.width * self.hidden_width
        encoder_layer = source * (inner * (4 * self.width + 2 * source) + feed_forward)
        decoder_layer = target * (inner * (6 * self.width + 2 * (target + source)) + feed_forward)
        decoder_layer += source * 2 * self.width * inner  # cross-attention's keys and values
        layers = self.encoder_layers * encoder_layer + self.decoder_layers * decoder_layer
        return 2 * (layers + target * self.width * self.vocabulary)

    def model_keys(self) -> dict[str, Any]:
        return super().model_keys() | {"layers": self.decoder_layers}

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        distance, buckets = (keys.get(field, field) for field in ("max_distance", "buckets"))
        require(
            self.max_distance > self.buckets // 2,
            f"{distance} is {self.max_distance}, but must be more than half of {buckets}.",
        )

    def untied(self, changed: Collection[str], vocabulary: int) -> Self | None:
        """The encoder and the decoder always share a table, so only a head apart can change."""
        is_head_alone = set(changed) == {"lm_head"} and vocabulary == self.vocabulary
        return self if is_head_alone and not self.tied else None

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(config, is_causal=True)
        feed_forward = config.get("feed_forward_proj", "relu")
        require_choice("feed_forward_proj", feed_forward, ("relu", "gated-gelu"))
        config = config_values.with_defaults(
            config,
            num_decoder_layers=config["num_layers"],
            relative_attention_num_buckets=32,
            relative_attention_max_distance=128,
            tie_word_embeddings=True,
        )
        # `transformers` 5 calls every T5 tied, and tells the two kinds apart by the scale.
        was_tied = config_values.flag(config, "tie_word_embeddings")
        return cls(
            **config_values.sizes(config, cls.size_keys),
            epsilon=config_values.number(config, "layer_norm_epsilon", 1e-6),
            gated=feed_forward == "gated-gelu",
            tied=config_values.flag(config, "scale_decoder_outputs", was_tied),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        """The first T5's files have a table for cross-attention, which it never read."""
        tensors = pretrained.renamed(tensors, {}, unused="EncDecAttention.relative_attention_bias")
        pretrained.drop_tied_copies(tensors, "shared.weight", _TIED_COPIES)
        if self.tied:
            pretrained.drop_tied_copies(tensors, "shared.weight", ["lm_head.weight"])
        elif "shared.weight" in tensors:
            tensors.setdefault("lm_head.weight", tensors["shared.weight"])
        return pretrained.transposed(self, tensors)

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        if self.timed or self.scalar_head or not self.causal:
            return None
        return pretrained.config_of(self, self.architecture) | {
            "layer_norm_epsilon": self.epsilon,
            "feed_forward_proj": "gated-gelu" if self.gated else "relu",
            "tie_word_embeddings": self.tied,
            "dropout_rate": model.dropout,
        }

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        return pretrained.transposed(self, tensors)


@register_network("mt5")
@dataclass(frozen=True)
class Mt5Spec(T5Spec):
    """mT5 (Xue et al., 2021): T5 1.1, which never scales its last states."""

    model_type: ClassVar = "mt5"
    architecture: ClassVar = "MT5ForConditionalGeneration"

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        return super().from_hugging_face(
            {"feed_forward_proj": "gated-gelu", **config, "scale_decoder_outputs": False}
        )


def distance_buckets(buckets: int, max_distance: int) -> Int[np.ndarray, "max_distance+1"]:
    """Returns each distance's bucket. Half hold one distance, and the rest grow geometrically."""
    exact = buckets // 2
    distance = np.arange(max_distance + 1)
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / exact)
    growth /= np.float32(np.log(max_distance / exact))
    far = np.minimum(exact + (growth * (buckets - exact)).astype(int), buckets - 1)
    return np.where(distance < exact, distance, far)


class Attention(nnx.Module):
    """Its keys and values are projected apart, so that they can be kept."""

    def __init__(self, spec: T5Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        inner = spec.heads * spec.head_dim
        self.q = linear(spec.width, inner, runtime, rngs, spec.head_dim**-0.5, bias=False)
        self.k = linear(spec.width, inner, runtime, rngs, bias=False)
        self.v = linear(spec.width, inner, runtime, rngs, bias=False)
        self.o = linear(inner, spec.width, runtime, rngs, bias=False)

    def context(self, x: Hidden) -> KeysValues:
        """Returns the keys and values by which x is attended to."""
        heads = self.spec.heads
        keys, values = apply_each(x, self.k, self.v)
        return KeysValues(split_heads(keys, heads), split_heads(values, heads))

    def __call__(
        self,
        x: Hidden,
        context: KeysValues,
        visible: Visible,
        drop: Dropout,
        bias: Bias | None = None,
    ) -> Hidden:
        # T5 does not divide its scores by √depth, as `attend` does.
        queries = split_heads(self.q(x), self.spec.heads) * self.spec.head_dim**0.5
        drop_weights = functools.partial(drop, rate=self.runtime.attention_dropout)
        mixed = attend(queries, context, visible, drop_weights, self.runtime.attention, bias)
        return drop(self.o(mixed), self.runtime.dropout)


class FeedForward(nnx.Module):
    """wo(relu(wi(x))), or if gated wo(gelu(wi_0(x))·wi_1(x))."""

    def __init__(self, spec: T5Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.gated = spec.gated
        self.runtime = runtime
        if spec.gated:
            self.wi_0 = linear(spec.width, spec.hidden_width, runtime, rngs, bias=False)
            self.wi_1 = linear(spec.width, spec.hidden_width, runtime, rngs, bias=False)
        else:
            self.wi = linear(spec.width, spec.hidden_width, runtime, rngs, bias=False)
        self.wo = linear(spec.hidden_width, spec.width, runtime, rngs, bias=False)

    def __call__(self, x: Hidden, drop: Dropout) -> Hidden:
        inner = jax.nn.gelu(self.wi_0(x)) * self.wi_1(x) if self.gated else jax.nn.relu(self.wi(x))
        return drop(self.wo(drop(inner, self.runtime.dropout)), self.runtime.dropout)


class Block(nnx.Module):
    """Self-attention, cross-attention in a decoder, and a feed-forward, each after its norm."""

    def __init__(self, spec: T5Spec, runtime: Runtime, rngs: nnx.Rngs, is_decoder: bool) -> None:
        parts: dict[str, nnx.Module] = {"SelfAttention": Attention(spec, runtime, rngs)}
        if is_decoder:
            parts["EncDecAttention"] = Attention(spec, runtime, rngs)
        parts["DenseReluDense"] = FeedForward(spec, runtime, rngs)
        self.layer: Any = nnx.List(
            nnx.Dict({name: part, "layer_norm": rms_norm(spec.width, runtime, rngs, spec.epsilon)})
            for name, part in parts.items()
        )

    def __call__(
        self,
        x: Hidden,
        visible: Visible,
        bias: Bias,
        drop: Dropout,
        source: tuple[KeysValues, Visible] | None = None,
        past: KeysValues | None = None,
        slot: Int[Array, "#batch"] | int = 0,
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and the keys and values, written into any `past` at `slot`."""
        own, *cross, last = self.layer
        normed = own["layer_norm"](x)
        context = own["SelfAttention"].context(normed)
        if past is not None:
            context = past.write(context, slot)
        x += own["SelfAttention"](normed, context, visible, drop, bias)
        if source is not None:
            x += cross[0]["EncDecAttention"](cross[0]["layer_norm"](x), *source, drop)
        return x + last["DenseReluDense"](last["layer_norm"](x), drop), context


class Stack(nnx.Module):
    """The encoder's or the decoder's own weights. Its first layer holds the bias of all."""

    def __init__(self, spec: T5Spec, runtime: Runtime, rngs: nnx.Rngs, is_decoder: bool) -> None:
        self.spec = spec
        self.is_decoder = is_decoder
        depth = spec.decoder_layers if is_decoder else spec.encoder_layers
        self.block = nnx.List([Block(spec, runtime, rngs, is_decoder) for _ in range(depth)])
        self.final_layer_norm = rms_norm(spec.width, runtime, rngs, spec.epsilon)
        first = self.block[0].layer[0]["SelfAttention"]
        first.relative_attention_bias = embedding(spec.buckets, spec.heads, rngs)

    def bias(self, queries: Positions, keys: Positions) -> Bias:
        """Returns a learned number for each head, by how far back the key stands.

        The encoder gives half of its buckets to the keys ahead. The decoder has none for them:
        where it is not causal, they share the buckets of the keys as far behind.
        """
        spec = self.spec
        back = queries[:, :, None] - keys[:, None]
        buckets = spec.buckets if self.is_decoder else spec.buckets // 2
        by_distance = jnp.asarray(distance_buckets(buckets, spec.max_distance))
        bucket = by_distance[jnp.minimum(abs(back), spec.max_distance)]
        if not self.is_decoder:
            bucket += buckets * (back < 0)
        table = self.block[0].layer[0]["SelfAttention"].relative_attention_bias
        return jnp.moveaxis(table(bucket), 3, 1)


class T5(Decoder):
    """Its KV cache holds the keys and values of each decoder layer's self-attention."""

    spec: T5Spec

    def __init__(self, spec: T5Spec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.shared = embedding(spec.vocabulary, spec.width, rngs)
        self.encoder = Stack(spec, runtime, rngs, is_decoder=False)
        self.decoder = Stack(spec, runtime, rngs, is_decoder=True)
        if not spec.tied:
            self.lm_head = embedding(spec.vocabulary, spec.width, rngs)
        self.add_conditioning(runtime, rngs)

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Encoded:
        drop = Dropout(dropout)
        positions = jnp.arange(source.ids.shape[1])[None]
        bias = self.encoder.bias(positions, positions)
        x = drop(self.shared(source.ids), self.runtime.dropout)
        for block in self.encoder.block:
            x, _ = self.runtime.run_layer(block, x, Prefix(source.length), bias, drop)
        x = drop(self.encoder.final_layer_norm(x), self.runtime.dropout)
        contexts = [block.layer[1]["EncDecAttention"].context(x) for block in self.decoder.block]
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
        key_positions = positions
        if cache is not None:  # A slot's number is its position, except for the call's own.
            slots = jnp.tile(jnp.arange(self.cache_slots(memory, cache)), (len(positions), 1))
            key_positions = write_rows(slots, positions, positions[:, 0], axis=1)
        bias = self.decoder.bias(positions, key_positions)
        x = drop(self.shared(ids), self.runtime.dropout)
        shift = 0 if time is None else self.time_shift(time)
        contexts = []
        for number, block in enumerate(self.decoder.block):
            source = memory.layers[number], Prefix(memory.length)
            past = None if cache is None else cache[number]
            x, context = self.runtime.run_layer(
                block, x + shift, mask, bias, drop, source, past, positions[:, 0]
            )
            contexts.append(context)
        x = drop(self.decoder.final_layer_norm(x), self.runtime.dropout)
        scale = self.spec.width**-0.5 if self.spec.tied else 1.0
        return scale * x, None if cache is None else contexts

    def head(self) -> Head:
        table = self.shared if self.spec.tied else self.lm_head
        return self.runtime.head(table.table, jnp.zeros(self.spec.vocabulary))

    def start_cache(self, memory: Encoded, length: int) -> list[KeysValues]:
        return memory.empty_cache(length)

    def cache_slots(self, memory: Encoded, cache: list[KeysValues]) -> int:
        return cache[0].length
