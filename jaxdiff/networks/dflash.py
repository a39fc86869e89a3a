"""DFlash (Chen et al., 2026): a small block diffusion model that drafts for a Llama or a Qwen.

It reads the target's hidden states of the text so far, the newest token and masks, and guesses all
of those masks in one pass. Its embedding and its head are the target's.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from jaxdiff.errors import UserError, require
from jaxdiff.networks import config_values, prefix_lm, pretrained
from jaxdiff.networks.base import NetworkRequest, NetworkSpec, Tensors, register_network
from jaxdiff.networks.composed import Composed
from jaxdiff.networks.layers import Runtime, linear, rms_norm
from jaxdiff.networks.llama import Block, Llama, LlamaSpec, Qwen3Spec
from jaxdiff.networks.prefix_lm import EncodedSource
from jaxdiff.ops.attention import KeysValues, Visible
from jaxdiff.ops.dropout import Dropout
from jaxdiff.types import Hidden, Keys, Positions, Tokens

WEIGHTS = "drafter weights"  # where they stand among the target's, none of which has a space


@register_network(pretrained.DFLASH_TYPE)
@dataclass(frozen=True)
class DFlashSpec(Qwen3Spec):
    """Qwen3's layers, with no table."""

    block_size: int = 16  # the newest token, and the masks after it
    mask_id: int = 0
    target_layers: tuple[int, ...] = ()  # whose outputs it reads, from 0
    target_depth: int = 0  # 0 if the config does not say

    layer_stacks: ClassVar = ("layers", "features")
    model_type: ClassVar = pretrained.DFLASH_TYPE

    @classmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        raise UserError("A DFlash drafter cannot be trained here. Name a published one as drafter.")

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        own = config_values.section(config, "dflash_config")
        layers, mask = own["target_layer_ids"], own["mask_token_id"]
        spec = super().from_hugging_face({**config, "is_causal": True})
        require(
            layers and isinstance(layers, list) and all(type(x) is int and x >= 0 for x in layers),
            "target_layer_ids must be a list of the target's layers.",
        )
        require(mask in range(spec.vocabulary), "mask_token_id must be one of the target's tokens.")
        return dataclasses.replace(
            spec,
            tied=False,
            block_size=config_values.size(config, "block_size", "block_size"),
            mask_id=mask,
            target_layers=tuple(layers),
            target_depth=config.get("num_target_layers", 0),
        )

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        return super().read_hugging_face(pretrained.renamed(tensors, {r"^fc\.": "features.fc."}))

    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> Any:
        return DFlash(self, runtime, rngs)

    def suits(self, target: NetworkSpec) -> bool:
        """Returns whether the target has the width, the tokens and the layers that this reads."""
        return (
            isinstance(target, LlamaSpec)
            and target.causal
            and target.width == self.width
            and target.vocabulary >= self.vocabulary
            and target.layers == (self.target_depth or target.layers)
            and target.layers > max(self.target_layers)
        )


class DFlash(nnx.Module):
    """Every layer attends to the same features of the text, through its own keys and values."""

    def __init__(self, spec: DFlashSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        inputs = len(spec.target_layers) * spec.width
        self.features = nnx.Dict(fc=linear(inputs, spec.width, runtime, rngs, bias=False))
        self.hidden_norm = rms_norm(spec.width, runtime, rngs, spec.epsilon)
        self.layers = nnx.List([Block(spec, runtime, rngs) for _ in range(spec.layers)])
        self.norm = rms_norm(spec.width, runtime, rngs, spec.epsilon)

    def contexts(self, outputs: list[Hidden], positions: Positions) -> list[KeysValues]:
        """Returns each layer's keys and values for tokens with these outputs of the target."""
        read = jnp.concatenate([outputs[layer] for layer in self.spec.target_layers], axis=2)
        features = self.hidden_norm(self.features["fc"](read))
        return [block.self_attn.context(features, positions) for block in self.layers]

    def __call__(
        self, x: Hidden, layout: prefix_lm.Layout, cache: list[KeysValues]
    ) -> tuple[Hidden, list[KeysValues]]:
        """Reads an embedded block, whose keys and values go into the slots after the text's."""
        contexts = []
        for block, past in zip(self.layers, cache, strict=True):
            x, context = block(x, layout, Dropout(None), past)
            contexts.append(context)
        return self.norm(x), contexts


def with_drafter(target: Llama, drafter: DFlash) -> Composed:
    """Returns the target, whose memory and cache go on with the drafter's layers.

    Whatever the target reads so reaches the drafter too.
    """
    depth = target.spec.layers

    def encode(source: Tokens, dropout: Keys | None = None) -> EncodedSource:
        memory, outputs = target.prefill(source, dropout)
        positions = jnp.arange(source.ids.shape[1])[None]
        return memory._replace(layers=memory.layers + drafter.contexts(outputs, positions))

    def layout_of(memory: EncodedSource, positions: Positions, mask: Visible, cache: Any) -> Any:
        slots = target.cache_slots(memory, cache)
        return prefix_lm.target_layout(memory.source, positions, mask, slots)

    def call(
        memory: EncodedSource, ids: Array, positions: Positions, mask: Visible, cache: Any
    ) -> tuple[Hidden, list[KeysValues]]:
        layout = layout_of(memory, positions, mask, cache)
        outputs, own = target.run_layers(ids, layout, cache[:depth])
        new = drafter.contexts(outputs, layout.positions)
        drafters = [past.write(x, layout.slot) for past, x in zip(cache[depth:], new, strict=True)]
        return target.norm(outputs[-1]), own + drafters

    def draft(
        memory: EncodedSource,
        cache: list[KeysValues],
        anchor: Int[Array, "batch 1"],
        position: Int[Array, "batch 1"],
        masks: int,
    ) -> tuple[Hidden, list[KeysValues]]:
        ids = jnp.pad(anchor, ((0, 0), (0, masks)), constant_values=drafter.spec.mask_id)
        visible = jnp.arange(target.cache_slots(memory, cache)) <= position[..., None] + masks
        layout = layout_of(memory, position + jnp.arange(masks + 1), visible, cache)
        hidden, drafters = drafter(target.embed_tokens(ids), layout, cache[depth:])
        return hidden[:, 1:], cache[:depth] + drafters

    own: dict[str, Any] = {"draft": draft, "draft_masks": drafter.spec.block_size - 1}
    return dataclasses.replace(Composed.of(target), encode=encode, call=call, **own)
