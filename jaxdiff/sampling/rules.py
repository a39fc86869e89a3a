"""Rules on a text's prefix, under the names and with the meaning that `transformers` gives them."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.errors import require
from jaxdiff.sampling.numbers import is_on

Logits = Float[Array, "batch places vocabulary"]
Places = Int[Array, "batch places"]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The defaults turn them off. A length counts the start and end tokens."""

    min_length: int = 0
    max_length: int = 0
    max_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name in ("min_length", "max_length", "max_new_tokens", "no_repeat_ngram_size"):
            require(getattr(self, name) >= 0, f"{name} must not be negative.")
        require(self.repetition_penalty > 0, "repetition_penalty must be above 0.")
        require(
            not (self.max_length and self.max_new_tokens),
            "Give max_length or max_new_tokens, and not both.",
        )

    @property
    def changes_logits(self) -> bool:
        """The others only say where a text stops."""
        penalises = is_on(self.repetition_penalty, off=1)
        return penalises or is_on(self.min_length) or bool(self.no_repeat_ngram_size)


def without_early_end(
    logits: Logits, lengths: Places, min_length: int, ends: Int[Array, "ends"]
) -> Logits:
    """Forbids the end tokens after a text of fewer than `min_length` tokens."""
    is_end = jnp.isin(jnp.arange(logits.shape[-1]), ends)
    return jnp.where((lengths < min_length)[..., None] & is_end, -jnp.inf, logits)


def with_forced_end(logits: Logits, is_last: Array, end_token: int) -> Logits:
    """Gives the end token a log-probability of 0 where `is_last`."""
    only_end = jnp.where(jnp.arange(logits.shape[-1]) == end_token, 0.0, -jnp.inf)
    return jnp.where(is_last[..., None], only_end, logits)


def with_penalty(
    logits: Logits, text: Int[Array, "batch length"], places: Places, penalty: float
) -> Logits:
    """Scales down the logit of each token that stands before its place (Keskar et al., 2019).

    In `text`, a negative number stands for no token.
    """
    batch, length = text.shape
    vocabulary = logits.shape[-1]
    tokens = jnp.where(text >= 0, text, vocabulary)
    first = jnp.full((batch, vocabulary), jnp.iinfo(jnp.int32).max)
    first = first.at[jnp.arange(batch)[:, None], tokens].min(jnp.arange(length), mode="drop")
    penalized = jnp.where(logits < 0, logits * penalty, logits / penalty)
    return jnp.where(first[:, None] < places[..., None], penalized, logits)


def without_repeats(
    logits: Logits, text: Int[Array, "batch length"], places: Places, size: int
) -> Logits:
    """Forbids a token at place p if the `size` tokens that it would end already stand before p.

    In `text`, a negative number stands for no token.
    """
    batch, count, vocabulary = logits.shape
    length = text.shape[1]
    # Whether the n-gram that ends at each column begins as the one at each place would.
    repeats = (jnp.arange(length) < places[..., None]) & (text >= 0)[:, None]
    for back in range(1, min(size, length + 1)):
        earlier = jnp.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :length]
        own = jnp.take_along_axis(earlier, places, axis=1, mode="clip")
        repeats &= (earlier[:, None] == own[..., None]) & (own >= 0)[..., None]
    banned = jnp.where(repeats, text[:, None], vocabulary)
    rows = jnp.arange(batch)[:, None, None]
    return logits.at[rows, jnp.arange(count)[:, None], banned].set(-jnp.inf, mode="drop")
