"""Rules on a text's prefix, under the names and with the meaning that `transformers` gives them."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

Logits = Float[Array, "batch places vocabulary"]
Places = Int[Array, "batch places"]


def without_early_end(
    logits: Logits, lengths: Places, min_length: int, ends: Int[Array, "ends"]
) -> Logits:
    """Forbids the end tokens after a text of fewer than `min_length` tokens."""
    ceiling = jnp.where(lengths < min_length, -jnp.inf, jnp.inf).astype(logits.dtype)
    return logits.at[..., ends].min(ceiling[..., None])


def with_forced_end(logits: Logits, is_last: Array, end_token: int) -> Logits:
    """Gives the end token a log-probability of 0 where `is_last`."""
    only_end = jnp.where(jnp.arange(logits.shape[-1]) == end_token, 0.0, -jnp.inf)
    return jnp.where(is_last[..., None], only_end, logits)


def with_penalty(
    logits: Logits, text: Int[Array, "batch length"], places: Places, penalty: ArrayLike
) -> Logits:
    """Scales down the logit of each token that stands before its place (Keskar et al., 2019).

    In `text`, a negative number stands for no token.
    """
    stands_before = (jnp.arange(text.shape[1]) < places[..., None]) & (text >= 0)[:, None]
    seen = jnp.take_along_axis(logits, jnp.maximum(text, 0)[:, None], axis=2)
    penalty = jnp.expand_dims(penalty, -1)
    penalized = jnp.where(seen < 0, seen * penalty, seen / penalty)
    return _with_values(logits, text, stands_before, penalized)


def without_repeats(
    logits: Logits, text: Int[Array, "batch length"], places: Places, size: int
) -> Logits:
    """Forbids a token at place p if the `size` tokens that it would end already stand before p.

    In `text`, a negative number stands for no token.
    """
    length = text.shape[1]
    # Whether the n-gram that ends at each column begins as the one at each place would.
    repeats = (jnp.arange(length) < places[..., None]) & (text >= 0)[:, None]
    for back in range(1, min(size, length + 1)):
        earlier = jnp.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :length]
        own = jnp.take_along_axis(earlier, places, axis=1, mode="clip")
        repeats &= (earlier[:, None] == own[..., None]) & (own >= 0)[..., None]
    return _with_values(logits, text, repeats, -jnp.inf)


def _with_values(
    logits: Logits,
    text: Int[Array, "batch length"],
    flagged: Bool[Array, "batch places length"],
    values: ArrayLike,
) -> Logits:
    """Sets the logits of the text's flagged tokens, and touches no other."""
    batch, count, vocabulary = logits.shape
    tokens = jnp.where(flagged, text[:, None], vocabulary)
    rows = jnp.arange(batch)[:, None, None]
    return logits.at[rows, jnp.arange(count)[:, None], tokens].set(values, mode="drop")
