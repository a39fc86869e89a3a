"""Published diffusion models whose network is Llama's: LLaDA, Dream, A2D's Qwen3 and SDAR."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from jaxdiff.errors import UserError
from jaxdiff.networks import config_values, pretrained
from jaxdiff.networks.base import NetworkRequest, NetworkSpec, Tensors, register_network
from jaxdiff.networks.llama import LlamaSpec, Qwen2Spec, Qwen3Spec
from jaxdiff.settings import ModelSettings


class PublishedSpec(NetworkSpec):
    """The network of a published masked diffusion model. A subclass has the field `config`."""

    config: str  # the config.json that it came with, which an export has again
    positions: int

    shifted: ClassVar[bool] = False  # whether output i − 1 predicts position i
    # The options of `sampler=unmask` under which it writes as its authors' sampler does by default.
    sample_defaults: ClassVar[Mapping[str, Any]]
    # For folders without a tokenizer. Such a model's mask is its last token, and has no logit.
    borrowed_tokenizer: ClassVar[str] = ""
    template_variables: ClassVar[Mapping[str, Any]] = {}  # that its authors give its chat template
    has_torch_samplers: ClassVar = False

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        raise UserError(f"The network {cls.kind} comes only with a model.pretrained.")

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any]:
        return json.loads(self.config)

    @property
    def mask_id(self) -> int | None:
        """The mask token, unless only the tokenizer knows it."""
        return json.loads(self.config).get("mask_token_id")

    def trained_block_size(self, name: str) -> int:
        """Returns that of the block-causal attention of the model `name`, or 0 if it is full."""
        return 0


def as_stored(config: Mapping[str, Any]) -> str:
    """Returns a config.json as a spec keeps it, without the folder that it was saved from."""
    return json.dumps({key: "" if key == "_name_or_path" else x for key, x in config.items()})


@dataclass(frozen=True)
class _PublishedLlama(PublishedSpec, LlamaSpec):
    config: str = "{}"

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        pretrained.require_supported(config, use_mrope=False)
        spec = super().from_hugging_face({**cls.as_llama(config), "is_causal": True})
        return replace(spec, causal=False, config=as_stored(config))

    @classmethod
    def as_llama(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the config under Llama's keys."""
        return config


@register_network("llada")
@dataclass(frozen=True)
class LladaSpec(_PublishedLlama):
    """LLaDA (Nie et al., 2025), whose files have OLMo's names."""

    model_type: ClassVar = "llada"
    bias_keys: ClassVar = ()
    size_keys: ClassVar = LlamaSpec.size_keys | {
        "vocabulary": "embedding_size",
        "width": "d_model",
        "heads": "n_heads",
        "key_value_heads": "n_kv_heads",
        "hidden_width": "mlp_hidden_size",
        "layers": "n_layers",
        "positions": "max_sequence_length",
    }
    sample_defaults: ClassVar = {
        "steps": 128,
        "max_new_tokens": 128,
        "block_size": 128,
        "greedy": True,
    }
    _NAMES: ClassVar = {
        "model.transformer.wte.": "model.embed_tokens.",
        "model.transformer.ln_f.": "model.norm.",
        "model.transformer.ff_out.": "lm_head.",
        "model.transformer.blocks.": "model.layers.",
        ".attn_norm.": ".input_layernorm.",
        ".ff_norm.": ".post_attention_layernorm.",
        ".q_proj.": ".self_attn.q_proj.",
        ".k_proj.": ".self_attn.k_proj.",
        ".v_proj.": ".self_attn.v_proj.",
        ".attn_out.": ".self_attn.o_proj.",
        ".ff_proj.": ".mlp.gate_proj.",
        ".up_proj.": ".mlp.up_proj.",
        ".ff_out.": ".mlp.down_proj.",
    }

    @classmethod
    def as_llama(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        switches = ["alibi", "attention_layer_norm", "include_bias", "include_qkv_bias", "clip_qkv"]
        switches += ["bias_for_layer_norm", "input_emb_norm", "multi_query_attention"]
        pretrained.require_supported(
            config,
            **dict.fromkeys(switches, False),
            activation_type="silu",
            block_type="llama",
            block_group_size=1,
            layer_norm_type="rms",
            layer_norm_with_affine=True,
            rope=True,
            scale_logits=False,
        )
        config = config_values.with_defaults(
            config,
            embedding_size=config.get("vocab_size"),
            n_kv_heads=config.get("n_heads"),
            rms_norm_eps=1e-5,
        )
        sizes = {
            LlamaSpec.size_keys[field]: config_values.size(config, key, field)
            for field, key in cls.size_keys.items()
            if field != "head_dim"
        }
        return config | sizes | {"tie_word_embeddings": config_values.flag(config, "weight_tying")}

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        names = {re.escape(theirs): ours for theirs, ours in self._NAMES.items()}
        return super().read_hugging_face(pretrained.renamed(tensors, names))

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        names = {re.escape(ours): theirs for theirs, ours in self._NAMES.items()}
        return pretrained.renamed(super().write_hugging_face(tensors), names)


@register_network("dream")
@dataclass(frozen=True)
class DreamSpec(_PublishedLlama, Qwen2Spec):
    """Dream (Ye et al., 2025), which was converted from Qwen2.5."""

    model_type: ClassVar = "Dream"
    shifted: ClassVar = True
    sample_defaults: ClassVar = {
        "steps": 512,
        "max_new_tokens": 512,
        "order": "random",
        "schedule": "linear",
        "greedy": True,
    }


@register_network("a2d_qwen3")
@dataclass(frozen=True)
class A2dQwen3Spec(_PublishedLlama, Qwen3Spec):
    """Qwen3, as the dLLM project converts it (Zhou et al., 2025)."""

    model_type: ClassVar = "a2d-qwen3"
    template_variables: ClassVar = {"enable_thinking": False}
    sample_defaults: ClassVar = {
        "steps": 128,
        "max_new_tokens": 128,
        "schedule": "rounded",
        "pad_prompt": True,
        "greedy": True,
    }

    def trained_block_size(self, name: str) -> int:
        """Only its name says how it was trained."""
        return 32 if "bd3lm" in name.lower() else 0


@register_network("sdar")
@dataclass(frozen=True)
class SdarSpec(_PublishedLlama, Qwen3Spec):
    """SDAR (Cheng et al., 2025), which was converted from Qwen3."""

    model_type: ClassVar = "sdar"
    sample_defaults: ClassVar = {
        "steps": 4,
        "max_new_tokens": 1024,
        "schedule": "fixed",
        "threshold": 0.85,
    }

    def trained_block_size(self, name: str) -> int:
        """Where its config does not say, a name such as SDAR-8B-Chat-b32 does."""
        named = re.search(r"-b(\d+)\b", name, re.IGNORECASE)
        size = int(named[1]) if named else 4
        config = config_values.with_defaults(json.loads(self.config), block_size=size)
        return config_values.size(config, "block_size", "block_size")
