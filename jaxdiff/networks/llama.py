"""Llama (Touvron et al., 2023), SmolLM2, Mistral and Qwen. Names follow Hugging Face's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm, pretrained, rope
from jaxdiff.networks.base import NetworkRequest, Tensors, register_network
from jaxdiff.networks.decoder_only import CausalLmSpec, DecoderOnly, Ids, Layer
from jaxdiff.networks.layers import Runtime, apply_each, apply_rope, embedding, linear, rms_norm
from jaxdiff.networks.prefix_lm import Layout
from jaxdiff.ops.attention import Heads, KeysValues, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.settings import ModelSettings
from jaxdiff.types import Head, Hidden, Positions


@register_network("llama")
@dataclass(frozen=True)
class LlamaSpec(CausalLmSpec):
    """One pre-norm stack, with rotary positions, grouped attention and a gated feed-forward."""

    key_value_heads: int
    head_dim: int
    hidden_width: int
    layers: int
    positions: int
    rope: tuple[tuple[str, Any], ...] = (("rope_theta", 10_000.0), ("rope_type", "default"))
    epsilon: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False

    layer_stacks: ClassVar[tuple[str, ...]] = ("layers",)
    model_type: ClassVar = "llama"
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "hidden_width": "intermediate_size",
        "layers": "num_hidden_layers",
        "positions": "max_position_embeddings",
        "key_value_heads": "num_key_value_heads",
        "head_dim": "head_dim",
    }
    token_weights: ClassVar = ("embed_tokens.embedding", "lm_head.embedding")
    table_names: ClassVar = ("model.embed_tokens.weight", "lm_head.weight")
    architecture: ClassVar[str] = "LlamaForCausalLM"
    always_biases_inputs: ClassVar[bool] = False  # of attention: queries, keys and values
    normalizes_heads: ClassVar[bool] = False  # of queries and keys
    # The switches that `transformers` reads for this type, and its values for absent keys.
    bias_keys: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    absent_keys: ClassVar[Mapping[str, int]] = {}

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        model = request.model
        _, positions = prefix_lm.longest_sequence(request.data)
        return cls(
            **request.common_fields,
            key_value_heads=model.heads,
            head_dim=model.width // model.heads,
            hidden_width=8 * model.width // 3,
            layers=model.layers,
            positions=positions,
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Llama":
        return Llama(self, runtime, rngs)

    def cache_shape(self) -> tuple[int, int, int]:
        return self.layers, self.key_value_heads, self.head_dim

    def attention_depth(self) -> int:
        return self.head_dim

    def forward_flops(self, source: float, target: float) -> float:
        length = source + target
        projections = 2 * self.width * self.head_dim * (self.heads + self.key_value_heads)
        attention = 2 * length * self.heads * self.head_dim
        layer = projections + attention + 3 * self.width * self.hidden_width
        return 2 * (self.layers * length * layer + target * self.width * self.vocabulary)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "heads", "key_value_heads")
        require(self.head_dim % 2 == 0, f"head_dim is {self.head_dim}, but RoPE needs it even.")
        rope.check(self.rope)

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(
            config, hidden_act="silu", use_sliding_window=False, is_causal=True
        )
        kinds = config.get("layer_types") or []
        require("sliding_attention" not in str(kinds), "layer_types must all be full_attention.")
        config = {**cls.absent_keys, **config}
        width = config_values.size(config, "hidden_size", "width")
        heads = config_values.size(config, "num_attention_heads", "heads")
        require(
            config.get("head_dim") is not None or width % heads == 0,
            f"hidden_size is {width}, but must be a multiple of num_attention_heads, {heads}.",
        )
        config = config_values.with_defaults(
            config, num_key_value_heads=heads, head_dim=width // heads
        )
        fields = config_values.sizes(config, LlamaSpec.size_keys)
        fields |= {key: config_values.flag(config, key) for key in cls.bias_keys}
        return cls(
            **fields,
            rope=tuple(sorted(rope.parameters_of(config).items())),
            epsilon=config_values.number(config, "rms_norm_eps", 1e-6),
            tied=config_values.flag(config, "tie_word_embeddings"),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        """Older files also hold each layer's rotary frequencies."""
        tensors = pretrained.renamed(tensors, {r"^model\.": ""}, unused=r"\.inv_freq$")
        if self.tied:
            pretrained.drop_tied_copies(tensors, "embed_tokens.weight", ["lm_head.weight"])
        return pretrained.transposed(self, tensors)

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        if self.timed or self.scalar_head or not self.causal:
            return None
        parameters = dict(self.rope)
        return pretrained.config_of(self, self.architecture) | {
            # As `transformers` 4 has them: 5 reads these too, and so do other runtimes.
            "rope_theta": parameters.pop("rope_theta"),
            "rope_scaling": None if parameters["rope_type"] == "default" else parameters,
            "rms_norm_eps": self.epsilon,
            "tie_word_embeddings": self.tied,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.mlp_bias,
        }

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        return pretrained.renamed(pretrained.transposed(self, tensors), {"^(?!lm_head)": "model."})


@register_network("mistral")
@dataclass(frozen=True)
class MistralSpec(LlamaSpec):
    """Llama, whose positions end at any sliding window, so that the window hides no token."""

    window: int = 0  # 0 for none

    model_type: ClassVar = "mistral"
    architecture: ClassVar = "MistralForCausalLM"
    bias_keys: ClassVar = ()
    absent_keys: ClassVar = {"num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        spec = super().from_hugging_face(config)
        config = {**cls.absent_keys, **config}
        if config["sliding_window"] is None:
            return spec
        window = config_values.size(config, "sliding_window", "positions")
        return replace(spec, window=window, positions=min(spec.positions, window))

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        config = super().hugging_face_config(model)
        return config and config | {"sliding_window": self.window or None}


@register_network("qwen2")
@dataclass(frozen=True)
class Qwen2Spec(LlamaSpec):
    """Llama, with biases on queries, keys and values."""

    model_type: ClassVar = "qwen2"
    architecture: ClassVar = "Qwen2ForCausalLM"
    always_biases_inputs: ClassVar = True
    bias_keys: ClassVar = ()
    absent_keys: ClassVar = {"num_key_value_heads": 32}


@register_network("qwen3")
@dataclass(frozen=True)
class Qwen3Spec(LlamaSpec):
    """Llama, with a norm on each head's query and key."""

    model_type: ClassVar = "qwen3"
    architecture: ClassVar = "Qwen3ForCausalLM"
    normalizes_heads: ClassVar = True
    bias_keys: ClassVar = ("attention_bias",)
    absent_keys: ClassVar = {"num_key_value_heads": 32, "head_dim": 128}


class Attention(nnx.Module):
    """Keys get their RoPE before they are cached, so a slot need not know its position."""

    def __init__(self, spec: LlamaSpec, runtime: Runtime, rngs: nnx.Rngs, scale: float) -> None:
        self.spec = spec
        self.runtime = runtime
        bias = spec.attention_bias or spec.always_biases_inputs
        inner = spec.heads * spec.head_dim
        shared = spec.key_value_heads * spec.head_dim
        self.q_proj = linear(spec.width, inner, runtime, rngs, bias=bias)
        self.k_proj = linear(spec.width, shared, runtime, rngs, bias=bias)
        self.v_proj = linear(spec.width, shared, runtime, rngs, bias=bias)
        self.o_proj = linear(inner, spec.width, runtime, rngs, scale, spec.attention_bias)
        if spec.normalizes_heads:
            self.q_norm = rms_norm(spec.head_dim, runtime, rngs, spec.epsilon)
            self.k_norm = rms_norm(spec.head_dim, runtime, rngs, spec.epsilon)

    def __call__(
        self, x: Hidden, layout: Layout, drop: Dropout, past: KeysValues | None
    ) -> tuple[Hidden, KeysValues]:
        queries, keys, values = apply_each(x, self.q_proj, self.k_proj, self.v_proj)
        queries = split_heads(queries, self.spec.heads)
        if self.spec.normalizes_heads:
            queries = self.q_norm(queries)
        queries = self._with_rope(queries, layout.positions)
        context = self._in_heads(keys, values, layout.positions)
        if past is not None:
            context = past.write(context, layout.slot)
        drop_weights, _ = prefix_lm.dropouts(drop, self.runtime, layout)
        mixed = attend(queries, context, layout.visible, drop_weights, self.runtime.attention)
        return self.o_proj(mixed), context

    def context(self, x: Hidden, positions: Positions) -> KeysValues:
        """Returns the keys and values of states that ask no query."""
        keys, values = apply_each(x, self.k_proj, self.v_proj)
        return self._in_heads(keys, values, positions)

    def _in_heads(self, keys: Hidden, values: Hidden, positions: Positions) -> KeysValues:
        keys = split_heads(keys, self.spec.key_value_heads)
        values = split_heads(values, self.spec.key_value_heads)
        if self.spec.normalizes_heads:
            keys = self.k_norm(keys)
        return KeysValues(self._with_rope(keys, positions), values)

    def _with_rope(self, x: Heads, positions: Positions) -> Heads:
        parameters = dict(self.spec.rope)
        rotated = apply_rope(
            x, positions, self.runtime, rope.frequencies(self.spec.head_dim, parameters)
        )
        return (rope.amplitude(parameters) * rotated).astype(self.runtime.dtype)


class Block(nnx.Module):
    """A pre-norm transformer layer, whose feed-forward is down(silu(gate(x))·up(x))."""

    def __init__(self, spec: LlamaSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.runtime = runtime
        width = spec.width
        output_scale = (2 * spec.layers) ** -0.5
        self.input_layernorm = rms_norm(width, runtime, rngs, spec.epsilon)
        self.post_attention_layernorm = rms_norm(width, runtime, rngs, spec.epsilon)
        self.self_attn = Attention(spec, runtime, rngs, output_scale)
        self.mlp = nnx.Dict(
            gate_proj=linear(width, spec.hidden_width, runtime, rngs, bias=spec.mlp_bias),
            up_proj=linear(width, spec.hidden_width, runtime, rngs, bias=spec.mlp_bias),
            down_proj=linear(spec.hidden_width, width, runtime, rngs, output_scale, spec.mlp_bias),
        )

    def __call__(
        self, x: Hidden, layout: Layout, drop: Dropout, past: KeysValues | None = None
    ) -> tuple[Hidden, KeysValues]:
        """Returns the new states, and their keys and values, written into any KV cache `past`."""
        _, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        attended, context = self.self_attn(self.input_layernorm(x), layout, drop, past)
        x += drop_states(attended)
        normed = self.post_attention_layernorm(x)
        gate, up = apply_each(normed, self.mlp["gate_proj"], self.mlp["up_proj"])
        inner = jax.nn.silu(gate) * up
        return x + drop_states(self.mlp["down_proj"](inner)), context


class Llama(DecoderOnly):
    """Positions enter through attention alone."""

    spec: LlamaSpec

    def __init__(self, spec: LlamaSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.embed_tokens = embedding(spec.vocabulary, spec.width, rngs)
        self.layers = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.norm = rms_norm(spec.width, runtime, rngs, spec.epsilon)
        if not spec.tied:
            self.lm_head = embedding(spec.vocabulary, spec.width, rngs)
        self.add_conditioning(runtime, rngs)

    def embed(self, ids: Ids, positions: Positions) -> Hidden:
        return self.embed_tokens(ids)

    def stack(self) -> Sequence[Layer]:
        return self.layers

    def finish(self, x: Hidden) -> Hidden:
        return self.norm(x)

    def head(self) -> Head:
        table = self.embed_tokens if self.spec.tied else self.lm_head
        return self.runtime.head(table.table, jnp.zeros(self.spec.vocabulary))
