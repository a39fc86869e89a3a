"""A config file that brings a network: one layer of attention, with a framing of its own."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxdiff import research
from jaxdiff.configs import quickstart


@research.register_network("one_layer")
@dataclass(frozen=True)
class OneLayerSpec(research.NetworkSpec):
    vocabulary: int
    width: int
    heads: int
    causal: bool
    timed: bool
    scalar_head: bool
    lora_rank: int
    stages: tuple = ((1, 2),)  # JSON has lists for these.

    layer_stacks = ("mixer",)
    framing = research.Framing(before_source=(), decoder_start="pad")

    @classmethod
    def from_scratch(cls, request):
        return cls(**request.common_fields)

    def build(self, runtime, rngs):
        return OneLayer(self, runtime, rngs)

    def forward_flops(self, source, target):
        return 2 * self.width * target * (self.width + self.vocabulary)


class OneLayer(research.Decoder):
    def __init__(self, spec, runtime, rngs):
        self.spec = spec
        self.tokens = nnx.Embed(spec.vocabulary, spec.width, rngs=rngs)
        self.places = nnx.Embed(64, spec.width, rngs=rngs)
        self.mixer = nnx.Dict(out=research.linear(spec.width, spec.width, runtime, rngs))

    def encode(self, source, dropout=None):
        places = jnp.arange(source.ids.shape[1])
        return self.tokens(source.ids) + self.places(places), places < source.length[:, None]

    def __call__(self, memory, ids, positions, mask, cache=None, *, time=None, dropout=None):
        source, in_use = memory
        x = self.tokens(ids) + self.places(positions)
        weights = jax.nn.softmax(x @ source.swapaxes(1, 2), where=in_use[:, None])
        return x + self.mixer["out"](weights @ source), None

    def head(self):
        return research.Head(self.tokens.embedding[...], jnp.zeros(self.spec.vocabulary))


def get_config(words=""):
    config = quickstart.get_config(words)
    config.model.update(network="one_layer", width=16)
    return config
