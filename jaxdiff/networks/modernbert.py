"""ModernBERT (Warner et al., 2024), with its pretrained head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm, pretrained
from jaxdiff.networks.base import NetworkRequest, Tensors, register_network
from jaxdiff.networks.layers import Runtime, layer_norm, linear, rotate
from jaxdiff.networks.masked_lm import Ids, MaskedLm, MaskedLmSpec, Transform
from jaxdiff.networks.prefix_lm import Layout
from jaxdiff.ops.attention import KeysValues, Visible, as_mask, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.tuned import exact_gelu, unfused
from jaxdiff.types import Hidden, Positions

_NAMES = {
    r"^model\.": "",
    r"^embeddings\.tok_embeddings": "tokens",
    r"^embeddings\.norm": "embedding_norm",
    r"attn\.Wqkv": "query_key_value",
    r"attn\.Wo": "mix",
    r"attn_norm": "attention_norm",
    r"mlp\.Wi": "up",
    r"mlp\.Wo": "down",
    r"mlp_norm": "feed_forward_norm",
    r"^head\.": "transform.",
    r"^decoder\.bias": "logits_bias",
}


@register_network("modernbert")
@dataclass(frozen=True)
class ModernBertSpec(MaskedLmSpec):
    """One pre-norm stack without biases, with rotary positions and mostly local attention."""

    is_global: tuple[bool, ...]  # for each layer
    reach: int = 64  # how far a local layer sees to each side
    global_base: float = 160_000.0  # of the rotary angles
    local_base: float = 10_000.0

    model_type: ClassVar = "modernbert"

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        _, positions = prefix_lm.longest_sequence(request.data)
        layers = request.model.layers
        return cls(
            **request.common_fields,
            hidden_width=3 * request.model.width // 2,
            layers=layers,
            positions=positions,
            is_global=_every(3, layers),
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "ModernBert":
        return ModernBert(self, runtime, rngs)

    def forward_flops(self, source: float, target: float) -> float:
        length = source + target
        layer = length * (4 * self.width + 3 * self.hidden_width + 2 * length)
        return 2 * self.width * (self.layers * layer + target * self.vocabulary)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads", twice=True)
        require(
            isinstance(self.is_global, tuple) and len(self.is_global) == self.layers,
            f"{'layer_types' if keys else 'is_global'} must have an entry for each layer.",
        )

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        """`transformers` 5 saves `layer_types` and `rope_parameters` in place of older keys."""
        pretrained.require_supported(
            config,
            hidden_activation="gelu",
            classifier_activation="gelu",
            decoder_bias=True,
            tie_word_embeddings=True,
            **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        )
        config = {"global_attn_every_n_layers": 3, "local_attention": 128, **config}
        sizes = config_values.sizes(config, cls.size_keys)
        return cls(
            **sizes,
            is_global=_global_layers(config, sizes["layers"]),
            reach=config_values.size(config, "local_attention", "reach") // 2,
            global_base=_rotary_base(config, "full_attention", "global_rope_theta", 160_000.0),
            local_base=_rotary_base(config, "sliding_attention", "local_rope_theta", 10_000.0),
            norm_epsilon=config_values.number(config, "norm_eps", 1e-5),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        tensors = pretrained.renamed(tensors, _NAMES)
        pretrained.drop_tied_copies(tensors, "tokens.weight", ["decoder.weight"])
        return pretrained.transposed(self, tensors)


def _every(period: int, layers: int) -> tuple[bool, ...]:
    return tuple(number % period == 0 for number in range(layers))


def _global_layers(config: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    kinds = config.get("layer_types")
    if kinds is None:
        return _every(config_values.size(config, "global_attn_every_n_layers", "layers"), layers)
    known = "full_attention", "sliding_attention"
    require(
        isinstance(kinds, list) and all(kind in known for kind in kinds),
        f"layer_types must be a list of {' and '.join(known)}.",
    )
    return tuple(kind == "full_attention" for kind in kinds)


def _rotary_base(config: Mapping[str, Any], kind: str, older_key: str, default: float) -> float:
    require(not config.get("rope_scaling"), "rope_scaling is not supported.")
    parameters = config_values.section(config_values.section(config, "rope_parameters"), kind)
    pretrained.require_supported(parameters, rope_type="default")
    if "rope_theta" in parameters:
        return config_values.number(parameters, "rope_theta", above=1)
    return config_values.number(config, older_key, default, above=1)


def _norm(spec: ModernBertSpec, runtime: Runtime, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return layer_norm(spec.width, runtime, rngs, spec.norm_epsilon, bias=False)


class Layer(nnx.Module):
    """A pre-norm transformer layer with a gated feed-forward part (Shazeer, 2020)."""

    def __init__(self, spec: ModernBertSpec, number: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.number = number
        self.runtime = runtime
        width = spec.width
        output_scale = (2 * spec.layers) ** -0.5
        if number > 0:  # The embeddings have just been normalised.
            self.attention_norm = _norm(spec, runtime, rngs)
        self.query_key_value = linear(width, 3 * width, runtime, rngs, bias=False)
        self.mix = linear(width, width, runtime, rngs, output_scale, bias=False)
        self.feed_forward_norm = _norm(spec, runtime, rngs)
        self.up = linear(width, 2 * spec.hidden_width, runtime, rngs, bias=False)
        self.down = linear(spec.hidden_width, width, runtime, rngs, output_scale, bias=False)

    def __call__(self, x: Hidden, layout: Layout, drop: Dropout) -> Hidden:
        spec = self.spec
        is_global = spec.is_global[self.number]
        base = spec.global_base if is_global else spec.local_base
        visible = layout.visible if is_global else _nearby(layout, spec.reach)
        drop_weights, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)

        normed = self.attention_norm(x) if self.number > 0 else x
        parts = jnp.split(unfused(self.query_key_value(normed)), 3, axis=-1)
        queries, keys, values = (split_heads(part, spec.heads) for part in parts)
        queries = rotate(queries, layout.positions, self.runtime, base)
        context = KeysValues(rotate(keys, layout.positions, self.runtime, base), values)
        mixed = attend(queries, context, visible, drop_weights, self.runtime.attention)
        x += drop_states(self.mix(mixed))

        inner, gate = jnp.split(unfused(self.up(self.feed_forward_norm(x))), 2, axis=-1)
        return x + drop_states(self.down(exact_gelu(inner) * gate))


def _nearby(layout: Layout, reach: int) -> Visible:
    """Returns what is visible within `reach`. Padding sees itself, so no softmax is empty."""
    positions = layout.positions
    length = positions.shape[1]
    is_near = jnp.abs(positions[:, :, None] - positions[:, None, :]) <= reach
    return as_mask(layout.visible, length) & is_near | jnp.eye(length, dtype=bool)


class ModernBert(MaskedLm):
    """Positions enter through attention alone."""

    def __init__(self, spec: ModernBertSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        super().__init__(spec, runtime, rngs)
        self.embedding_norm = _norm(spec, runtime, rngs)
        self.layers = nnx.List([Layer(spec, n, runtime, rngs) for n in range(spec.layers)])
        self.final_norm = _norm(spec, runtime, rngs)
        self.transform = Transform(
            linear(spec.width, spec.width, runtime, rngs, bias=False), _norm(spec, runtime, rngs)
        )

    def embed(self, ids: Ids, positions: Positions, source_width: int) -> Hidden:
        return self.embedding_norm(self.tokens(ids))

    def finish(self, x: Hidden) -> Hidden:
        return self.transform(self.final_norm(x))
