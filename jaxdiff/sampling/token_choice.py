"""How a token is drawn from its logits."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require, require_choice
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.types import Head, Hidden, Keys
from jaxdiff.utils.randomness import categorical, fold


def traced(default: Any, off: Any = None) -> Any:
    """Returns a sampler's field for a number that is an argument of the compiled sampler.

    A new value then compiles nothing, and each row may have its own: the sampler's functions see a
    column of shape [batch, 1]. At the value `off` it stays a constant, and its work is left out.
    """
    return dataclasses.field(default=default, metadata={"off": off})


def is_on(value: Any, off: float = 0) -> bool:
    """Returns whether the work of a `traced` option belongs in the compiled sampler."""
    return isinstance(value, jax.Array) or value != off


def keep_largest(
    logits: Float[Array, "batch vocabulary"],
    weights: Float[Array, "batch vocabulary"],
    total: Float[Array, "#batch 1"],
) -> Float[Array, "batch vocabulary"]:
    """Sets all logits to −∞ but the fewest largest whose `weights` sum to `total`, and their ties.

    The cut-off is found a bit at a time. That is faster than a sort, and each row may have its own.
    """
    bits = logits.view(jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # in the order of the floats

    def try_bit(bit: Int[Array, ""], cutoff: Array) -> Array:
        higher = cutoff | (sign >> jnp.uint32(bit))
        kept = jnp.where(ranks >= higher, weights, 0).sum(axis=1, keepdims=True)
        return jnp.where(kept >= total, higher, cutoff)

    cutoff = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros_like(ranks[:, :1]))
    return jnp.where(ranks >= cutoff, logits, -jnp.inf)


@dataclass(frozen=True)
class TokenChoice:
    """The options that all samplers share. The defaults sample exactly."""

    temperature: float = traced(1.0)
    top_k: int = 0
    top_p: float = traced(1.0, off=1.0)
    greedy: bool = False
    min_p: float = dataclasses.field(default=0.0, kw_only=True, metadata={"off": 0.0})  # `traced`
    quantize: str = dataclasses.field(default="none", kw_only=True)

    def check(self) -> None:
        """Raises a UserError if an option is out of range, or contradicts another."""
        require_choice("quantize", self.quantize, ("none", "int8"))
        require(
            self.temperature > 0,
            "temperature must be above 0. For the likeliest token, set greedy.",
        )
        self.require_not_negative("top_k")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")
        require(0 <= self.min_p <= 1, "min_p must be from 0 to 1.")
        require(
            not (self.greedy and self.reshapes),
            "temperature, top_k, top_p and min_p do not apply while greedy is on; set greedy to "
            "false.",
        )

    def require_not_negative(self, *options: str) -> None:
        """Raises a UserError if one of these options is below 0."""
        for name in options:
            require(getattr(self, name) >= 0, f"{name} must not be negative.")

    @property
    def reshapes(self) -> bool:
        """Whether a temperature or a cut-off changes the model's distribution."""
        return (self.temperature, self.top_k, self.top_p, self.min_p) != (1, 0, 1, 0)

    def draw(self, keys: Keys, logits: Float[Array, "batch vocabulary"]) -> Int[Array, "batch"]:
        """Draws from softmax(logits/temperature), cut to `top_k`, then `top_p`, then `min_p`.

        `top_p` keeps the fewest likeliest tokens whose probabilities sum to it (Holtzman et al.,
        2020). `min_p` keeps those with at least that share of the largest probability.
        """
        logits = logits.astype(jnp.float32) / self.temperature
        if is_on(self.top_k):
            count = jnp.where(self.top_k > 0, self.top_k, jnp.inf)
            logits = keep_largest(logits, jnp.ones_like(logits), count)
        if is_on(self.top_p, off=1):
            # A mass that float32 rounds to 0 would keep no token at all.
            mass = jnp.where(self.top_p < 1, jnp.maximum(self.top_p, 1e-30), jnp.inf)
            logits = keep_largest(logits, jax.nn.softmax(logits), mass)
        if is_on(self.min_p):
            least = logits.max(axis=1, keepdims=True) + jnp.log(self.min_p)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return categorical(keys, logits)

    def pick(self, keys: Keys, logits: Float[Array, "batch vocabulary"]) -> Int[Array, "batch"]:
        """Returns the likeliest token if `greedy`, or else a draw."""
        return vocabulary_head.likeliest(logits) if self.greedy else self.draw(keys, logits)

    def choose(
        self, keys: Keys, hidden: Float[Array, "batch width"], head: Head
    ) -> Int[Array, "batch"]:
        """Returns a token for one state of each row: the likeliest if `greedy`, or a draw."""
        if self.greedy:
            return vocabulary_head.argmax(hidden[:, None], head)[:, 0]
        return self.draw(keys, vocabulary_head.logits(hidden, head))

    def choose_where(
        self, keys: Keys, wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
    ) -> Int[Array, "batch length"]:
        """Returns a token for each wanted position. Elsewhere the result means nothing."""
        if self.greedy:
            return skipping.argmax_where(wanted, hidden, head)

        def choose(
            states: Float[Array, "batch width"], positions: Int[Array, "batch"]
        ) -> Int[Array, "batch"]:
            return self.choose(fold(keys, positions), states, head)

        # Drawing costs more than the projection, so as few positions as can be are taken at a time.
        return skipping.choose_where(wanted, hidden, choose)

    def choose_with_confidence(
        self, keys: Keys, wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
    ) -> tuple[Int[Array, "batch length"], Float[Array, "batch length"]]:
        """Returns the tokens, and their log-probabilities before any temperature or cut-off."""
        likeliest, normalizer = skipping.project_where(vocabulary_head.peak, wanted, hidden, head)
        tokens = likeliest if self.greedy else self.choose_where(keys, wanted, hidden, head)
        return tokens, vocabulary_head.logits_at(hidden, head, tokens) - normalizer
