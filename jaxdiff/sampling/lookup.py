"""Drafts by look-up: what followed the longest earlier match of the last tokens (Saxena, 2023)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# About how often the draft is right, by the length of the match.
_CHANCES = (0.0, 0.2, 0.5, 0.6, 0.7, 0.8, 0.9)
LONGEST_MATCH = len(_CHANCES) - 1


def propose(
    text: Int[Array, "batch length"], place: Int[Array, "batch"]
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    """Returns a token for `place`, from the tokens before it, and its chance: 0 if nothing matches.

    In `text`, a negative number stands for no token. Of equally long matches, the first counts.
    """
    columns = jnp.arange(text.shape[1])
    back = jnp.arange(1, LONGEST_MATCH + 1)[:, None]
    padded = jnp.pad(text, ((0, 0), (LONGEST_MATCH, 0)), constant_values=-1)
    before = padded[:, LONGEST_MATCH + columns - back]  # [batch, back, column]
    last_tokens = jnp.take_along_axis(before, place[:, None, None], axis=2)
    matches = (before == last_tokens) & (last_tokens >= 0) & (columns < place[:, None, None])
    lengths = jnp.where(matches, LONGEST_MATCH, back - 1).min(axis=1)
    best = lengths.argmax(axis=1, keepdims=True)
    token = jnp.take_along_axis(text, best, axis=1)[:, 0]
    return token, jnp.array(_CHANCES)[lengths.max(axis=1)]
