"""How a token is drawn from its logits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops import skipping, vocabulary_head
from jaxdiff.sampling.numbers import is_on
from jaxdiff.sampling.options import SamplerOptions
from jaxdiff.types import Head, Hidden, Keys
from jaxdiff.utils.randomness import categorical

UNSHAPED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


def asks_to_draw(given: Mapping[str, Any]) -> bool:
    """Whether these options would mean nothing to a greedy choice."""
    return "temperature" in given or given.get("top_k", 0) > 0 or given.get("top_p", 1) < 1


@dataclass(frozen=True)
class TokenChoice(SamplerOptions):
    """The sampler options that methods share. The defaults sample exactly."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    greedy: bool = False

    def __post_init__(self) -> None:
        SamplerOptions.__post_init__(self)
        require(
            self.temperature > 0,
            "temperature must be above 0. For the likeliest token, set greedy.",
        )
        require(self.top_k >= 0, "top_k must not be negative.")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1.")
        require(
            not (self.greedy and self.reshapes),
            "temperature, top_k and top_p do not apply while greedy is on; set greedy to false.",
        )

    @property
    def reshapes(self) -> bool:
        """Whether a temperature or a cut-off changes the model's distribution."""
        return any(getattr(self, name) != value for name, value in UNSHAPED.items())

    def draw(self, keys: Keys, logits: Float[Array, "batch vocabulary"]) -> Int[Array, "batch"]:
        """A token from softmax(logits/temperature), cut to `top_k` and then to `top_p`.

        `top_p` keeps the fewest likeliest tokens whose probabilities sum to it (Holtzman et al.,
        2020).
        """
        logits = logits.astype(jnp.float32) / self.temperature
        if 0 < self.top_k < logits.shape[-1]:
            lowest_kept = jax.lax.top_k(logits, self.top_k)[0][:, -1:]
            logits = jnp.where(logits >= lowest_kept, logits, -jnp.inf)
        if is_on(self.top_p, off=1):
            descending = -jnp.sort(-logits)
            probabilities = jax.nn.softmax(descending)
            inside = jnp.cumsum(probabilities, axis=-1) - probabilities < self.top_p
            lowest_kept = jnp.where(inside, descending, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= lowest_kept, logits, -jnp.inf)
        return categorical(keys, logits)

    def pick(self, keys: Keys, logits: Float[Array, "batch vocabulary"]) -> Int[Array, "batch"]:
        """The likeliest token if `greedy`, or else a draw."""
        return vocabulary_head.likeliest(logits) if self.greedy else self.draw(keys, logits)

    def choose(
        self, keys: Keys, hidden: Float[Array, "batch width"], head: Head
    ) -> Int[Array, "batch"]:
        """A token for one position of each row: the likeliest if `greedy`, or else a draw."""
        if self.greedy:
            return vocabulary_head.argmax(hidden[:, None], head)[:, 0]
        return self.draw(keys, vocabulary_head.logits(hidden, head))

    def choose_where(
        self, keys: Keys, wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
    ) -> Int[Array, "batch length"]:
        """A token for each wanted position, by a key of its own. Elsewhere it means nothing."""
        if self.greedy:
            return skipping.argmax_where(wanted, hidden, head)

        def choose(
            states: Float[Array, "batch width"], positions: Int[Array, "batch"]
        ) -> Int[Array, "batch"]:
            return self.choose(jax.vmap(jax.random.fold_in)(keys, positions), states, head)

        # Drawing costs more than the projection, so as few positions as can be are taken at a time.
        return skipping.choose_where(wanted, hidden, choose)

    def choose_with_confidence(
        self, keys: Keys, wanted: Bool[Array, "batch length"], hidden: Hidden, head: Head
    ) -> tuple[Int[Array, "batch length"], Float[Array, "batch length"]]:
        """Also each token's log-probability, before any temperature or cut-off."""
        likeliest, normalizer = skipping.project_where(vocabulary_head.peak, wanted, hidden, head)
        tokens = likeliest if self.greedy else self.choose_where(keys, wanted, hidden, head)
        return tokens, vocabulary_head.logits_at(hidden, head, tokens) - normalizer
