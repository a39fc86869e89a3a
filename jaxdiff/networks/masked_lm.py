"""What the masked language models share: one stack that reads the source and the target at once.

Every token sees every other, as in pretraining, so there is no cache and each pass reads the source
again.
"""

import abc
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require
from jaxdiff.networks import prefix_lm
from jaxdiff.networks.base import Decoder
from jaxdiff.networks.layers import Linear, Runtime, embedding
from jaxdiff.ops.attention import Visible
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.tuned import exact_gelu
from jaxdiff.types import Head, Hidden, Keys, Positions, Tokens

Ids = Int[Array, "batch length"]


@dataclass(frozen=True)
class MaskedLmSpec(prefix_lm.PrefixLmSpec):
    """A stack of `layers`, a `transform`, and a projection that is tied to the embeddings."""

    vocabulary: int
    width: int
    heads: int
    hidden_width: int
    layers: int
    positions: int
    _: KW_ONLY
    norm_epsilon: float = 1e-5
    causal: bool = False
    timed: bool = False
    scalar_head: bool = False
    lora_rank: int = 0
    edit_head: int = 0

    layer_stacks: ClassVar = ("layers", "transform")
    head_weights: ClassVar = ("logits_bias",)
    token_weights: ClassVar = ("tokens.embedding", "logits_bias")
    is_masked_lm: ClassVar = True
    size_keys: ClassVar = {
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "heads": "num_attention_heads",
        "hidden_width": "intermediate_size",
        "layers": "num_hidden_layers",
        "positions": "max_position_embeddings",
    }


class Transform(nnx.Module):
    """The part of the pretrained head that comes before the vocabulary projection."""

    def __init__(self, dense: Linear, norm: nnx.LayerNorm) -> None:
        self.dense = dense
        self.norm = norm

    def __call__(self, x: Hidden) -> Hidden:
        return self.norm(exact_gelu(self.dense(x)))


class MaskedLm(Decoder):
    """A subclass supplies the layers, and what comes before and after them."""

    layers: nnx.List

    def __init__(self, spec: MaskedLmSpec, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.runtime = runtime
        self.tokens = embedding(spec.vocabulary, spec.width, rngs)
        self.logits_bias = nnx.Param(jnp.zeros(spec.vocabulary))
        self.add_conditioning(runtime, rngs)

    @abc.abstractmethod
    def embed(self, ids: Ids, positions: Positions, source_width: int) -> Hidden:
        """Returns the first layer's input, for the source and then the target."""

    @abc.abstractmethod
    def finish(self, x: Hidden) -> Hidden:
        """Returns the states that the vocabulary projection reads, given the last layer's."""

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Tokens:
        return source

    def __call__(
        self,
        memory: Tokens,
        ids: Ids,
        positions: Positions,
        mask: Visible,
        cache: None = None,
        *,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, None]:
        require(cache is None, f"The network {self.spec.kind} has no cache.")
        drop = Dropout(dropout)
        source_width = memory.ids.shape[1]
        target = prefix_lm.target_layout(memory, positions, mask, None)
        layout = prefix_lm.whole_layout(target, source_width)
        _, drop_states = prefix_lm.dropouts(drop, self.runtime, layout)
        whole = jnp.concatenate([memory.ids, ids], axis=1)
        x = drop_states(self.embed(whole, layout.positions, source_width))
        shift = 0 if time is None else self.time_shift(time)
        for layer in self.layers:
            x = self.runtime.run_layer(layer, x + shift, layout, drop)
        return self.finish(x[:, source_width:]), None

    def head(self) -> Head:
        return self.runtime.head(self.tokens.table, self.logits_bias[...])
