"""BERT (Devlin et al., 2019) and RoBERTa (Liu et al., 2019), with their pretrained heads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx

from jaxdiff.errors import require
from jaxdiff.networks import config_values, prefix_lm, pretrained
from jaxdiff.networks.base import NetworkRequest, Tensors, register_network
from jaxdiff.networks.layers import Runtime, apply_each, embedding, layer_norm, linear
from jaxdiff.networks.masked_lm import Ids, MaskedLm, MaskedLmSpec, Transform
from jaxdiff.networks.prefix_lm import Layout
from jaxdiff.ops.attention import KeysValues, attend, split_heads
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.tuned import exact_gelu
from jaxdiff.types import Hidden, Positions

# The heads of other tasks, and buffers that older files hold.
_UNUSED = r"\.pooler\.|^cls\.seq_relationship\.|\.(position|token_type)_ids$"
_NAMES = {
    r"^(bert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^embeddings\.word_embeddings": "tokens",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.token_type_embeddings": "segments",
    r"^embeddings\.LayerNorm": "embedding_norm",
    r"^encoder\.layer\.": "layers.",
    r"attention\.self\.": "",
    r"attention\.output\.dense": "mix",
    r"attention\.output\.LayerNorm": "attention_norm",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
    r"output\.LayerNorm": "feed_forward_norm",
    r"^(cls\.predictions(\.transform)?|lm_head)\.": "transform.",
    r"^transform\.(LayerNorm|layer_norm)": "transform.norm",
    r"^transform\.bias": "logits_bias",
    r"^transform\.decoder": "decoder",
}


@register_network("bert")
@dataclass(frozen=True)
class BertSpec(MaskedLmSpec):
    """One post-norm stack, with learned positions and tied embeddings."""

    segments: int = 2

    model_type: ClassVar = "bert"
    size_keys: ClassVar = MaskedLmSpec.size_keys | {"segments": "type_vocab_size"}
    marks_second_segment: ClassVar[bool] = True

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        _, positions = prefix_lm.longest_sequence(request.data)
        return cls(
            **request.common_fields,
            hidden_width=4 * request.model.width,
            layers=request.model.layers,
            positions=positions,
        )

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Bert":
        return Bert(self, runtime, rngs)

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        config_values.require_multiple(self, keys, "width", "heads")

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(
            config,
            hidden_act="gelu",
            position_embedding_type="absolute",
            is_decoder=False,
            tie_word_embeddings=True,
        )
        return cls(
            **config_values.sizes(config, cls.size_keys),
            norm_epsilon=config_values.number(config, "layer_norm_eps", 1e-12),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        tensors = pretrained.renamed(tensors, _NAMES, unused=_UNUSED)
        pretrained.drop_tied_copies(tensors, "tokens.weight", ["decoder.weight"])
        pretrained.drop_tied_copies(tensors, "logits_bias", ["decoder.bias"])
        return pretrained.transposed(self, tensors)


@register_network("roberta")
@dataclass(frozen=True)
class RobertaSpec(BertSpec):
    """BERT's network, with one segment. Its files count positions from after the padding's id."""

    first_position: int = 0

    model_type: ClassVar = "roberta"
    marks_second_segment: ClassVar[bool] = False

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        spec = super().from_hugging_face(config)
        unused = config_values.size({"pad_token_id": 1, **config}, "pad_token_id", "first_position")
        unused += 1
        require(unused < spec.positions, "pad_token_id leaves none of max_position_embeddings.")
        return replace(spec, positions=spec.positions - unused, first_position=unused)

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        return {
            name: tensor[self.first_position :] if name == "positions.weight" else tensor
            for name, tensor in super().read_hugging_face(tensors).items()
        }


class Layer(nnx.Module):
    """A post-norm transformer layer."""

    def __init__(self, spec: BertSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.heads = spec.heads
        self.runtime = runtime
        width = spec.width
        output_scale = (2 * spec.layers) ** -0.5
        self.query = linear(width, width, runtime, rngs)
        self.key = linear(width, width, runtime, rngs)
        self.value = linear(width, width, runtime, rngs)
        self.mix = linear(width, width, runtime, rngs, output_scale)
        self.attention_norm = layer_norm(width, runtime, rngs, spec.norm_epsilon)
        self.up = linear(width, spec.hidden_width, runtime, rngs)
        self.down = linear(spec.hidden_width, width, runtime, rngs, output_scale)
        self.feed_forward_norm = layer_norm(width, runtime, rngs, spec.norm_epsilon)

    def __call__(self, x: Hidden, layout: Layout, drop: Dropout) -> Hidden:
        parts = apply_each(x, self.query, self.key, self.value)
        queries, keys, values = (split_heads(part, self.heads) for part in parts)
        drop_weights, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        context = KeysValues(keys, values)
        mixed = attend(queries, context, layout.visible, drop_weights, self.runtime.attention)
        x = self.attention_norm(x + drop_states(self.mix(mixed)))
        return self.feed_forward_norm(x + drop_states(self.down(exact_gelu(self.up(x)))))


class Bert(MaskedLm):
    """After a source, the target is the second segment, if the model has two."""

    spec: BertSpec

    def __init__(self, spec: BertSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        super().__init__(spec, runtime, rngs)
        self.positions = embedding(spec.positions, spec.width, rngs)
        self.segments = embedding(spec.segments, spec.width, rngs)
        self.embedding_norm = layer_norm(spec.width, runtime, rngs, spec.norm_epsilon)
        self.layers = nnx.List([Layer(spec, runtime, rngs) for _ in range(spec.layers)])
        self.transform = Transform(
            linear(spec.width, spec.width, runtime, rngs),
            layer_norm(spec.width, runtime, rngs, spec.norm_epsilon),
        )

    def embed(self, ids: Ids, positions: Positions, source_width: int) -> Hidden:
        has_two = source_width > 0 and self.spec.marks_second_segment and self.spec.segments > 1
        is_second = has_two & (jnp.arange(ids.shape[1]) >= source_width)
        segments = self.segments(is_second.astype(jnp.int32))
        return self.embedding_norm(self.tokens(ids) + self.positions(positions) + segments)

    def finish(self, x: Hidden) -> Hidden:
        return self.transform(x)
