"""Rules on a text's prefix, under the names and with the meaning that `transformers` gives them."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

Logits = Float[Array, "batch places vocabulary"]
Places = Int[Array, "batch places"]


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
    logits: Logits, text: Int[Array, "batch length"], places: Places, penalty: ArrayLike
) -> Logits:
    """Scales down the logit of each token that stands before its place (Keskar et al., 2019).

    In `text`, a negative number stands for no token.
    """
    batch, length = text.shape
    vocabulary = logits.shape[-1]
    tokens = jnp.where(text >= 0, text, vocabulary)
    first = jnp.full((batch, vocabulary), jnp.iinfo(jnp.int32).max)
    first = first.at[jnp.arange(batch)[:, None], tokens].min(jnp.arange(length), mode="drop")
    penalty = jnp.expand_dims(penalty, -1)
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
