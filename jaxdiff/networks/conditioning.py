"""What a pretrained network lacks for insertion, editing and guessing ahead.

Each part starts at zero, and so keeps what the network knows.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxdiff.networks.layers import TIME_FEATURES, Runtime, layer_norm, linear, time_features
from jaxdiff.types import Hidden

_INNER_WIDTH = 128
_EDIT_WIDTH = 256
_MARKOV_WIDTH = 256


class TimeShift(nnx.Module):
    """A vector to add to the states before each layer."""

    def __init__(self, width: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.up = linear(TIME_FEATURES, _INNER_WIDTH, runtime, rngs)
        self.down = linear(_INNER_WIDTH, width, runtime, rngs, scale=0.0)

    def __call__(self, time: Float[Array, "batch"]) -> Float[Array, "batch 1 width"]:
        inner = jax.nn.silu(self.up(time_features(time)))
        # Divided, or the first steps at a rate that suits adapters would drown the tokens'
        # embeddings.
        return self.down(inner)[:, None] * _INNER_WIDTH**-0.5


class ScalarHead(nnx.Module):
    """One number for each position, in float32, such as the log of a gap's expected count."""

    def __init__(self, width: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(width, runtime, rngs)
        self.up = linear(width, _INNER_WIDTH, runtime, rngs)
        self.down = linear(_INNER_WIDTH, 1, Runtime(), rngs, scale=0.0)

    def __call__(self, hidden: Hidden) -> Float[Array, "batch length"]:
        inner = jax.nn.gelu(self.up(self.norm(hidden)))
        return self.down(inner)[..., 0]


class EditHead(nnx.Module):
    """For each token and the gap after it, which edits they need, and with which new word."""

    def __init__(self, width: int, kinds: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.norm = layer_norm(width, runtime, rngs)
        self.up = linear(width, _EDIT_WIDTH, runtime, rngs)
        self.counts = linear(_EDIT_WIDTH, 3, Runtime(), rngs, scale=0.0)
        self.substitute = linear(_EDIT_WIDTH, width, runtime, rngs, scale=0.0)
        self.insert = linear(_EDIT_WIDTH, width, runtime, rngs, scale=0.0)
        self.chooses = kinds > 1
        if self.chooses:
            self.next_up = linear(width, _EDIT_WIDTH, runtime, rngs)
            self.kinds = linear(_EDIT_WIDTH, 1 + 2 * kinds, Runtime(), rngs, scale=0.0)

    def __call__(
        self, hidden: Hidden
    ) -> tuple[Float[Array, "batch length scores"], Hidden, Hidden]:
        """Returns the scores, and the states that name a substituted and an inserted token.

        The scores are the log counts of deletion, substitution and insertion, which start at a
        tenth each. With several kinds of new word there follow the weight of a token's nearness to
        the old word, the logits of a substitute's kind, and those of an inserted word's.
        """
        normalized = self.norm(hidden)
        inner = self.up(normalized)
        if self.chooses:  # What a gap lacks depends on the tokens at both of its sides.
            inner += jnp.pad(self.next_up(normalized)[:, 1:], ((0, 0), (0, 1), (0, 0)))
        inner = jax.nn.gelu(inner)
        scores = self.counts(inner) + math.log(0.1)
        if self.chooses:
            scores = jnp.concatenate([scores, self.kinds(inner)], axis=2)
        return scores, hidden + self.substitute(inner), hidden + self.insert(inner)


class MarkovHead(nnx.Module):
    """Tells a mask which token was guessed before it, so that guesses of one pass agree.

    With h the mask's state, e the embedding of that token and x̂ = x/rms(x), it returns
    W₃·silu(W₁·ĥ + W₂·ê), which is added to h before the vocabulary projection.
    """

    def __init__(self, width: int, runtime: Runtime, rngs: nnx.Rngs) -> None:
        self.state = linear(width, _MARKOV_WIDTH, runtime, rngs)
        self.previous = linear(width, _MARKOV_WIDTH, runtime, rngs)
        self.down = linear(_MARKOV_WIDTH, width, runtime, rngs, scale=0.0)

    def __call__(self, hidden: Hidden, previous: Hidden) -> Hidden:
        inner = self.state(_normalized(hidden)) + self.previous(_normalized(previous))
        return self.down(jax.nn.silu(inner))


def _normalized(x: Hidden) -> Hidden:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)
