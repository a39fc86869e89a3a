"""Minimum Bayes risk (Kumar and Byrne, 2004): the candidate that agrees most with the others."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.types import Tokens
from jaxdiff.utils import token_rows


def choose(outputs: Tokens, candidates: int) -> Int[Array, "batch"]:
    """Returns argmax_i Σ_j 2·LCS(y_i, y_j)/(|y_i| + |y_j|). A row's candidates lie together."""
    groups = jax.tree.map(lambda x: x.reshape(-1, candidates, *x.shape[1:]), outputs)
    lengths = groups.length[:, :, None] + groups.length[:, None]
    agreement = 2 * jax.vmap(common_lengths)(groups) / jnp.maximum(lengths, 1)
    # In whole numbers, so that a tie goes to the first candidate whatever the order of the sum.
    return jnp.round(agreement * 2**16).astype(jnp.int32).sum(axis=2).argmax(axis=1)


def common_lengths(rows: Tokens) -> Int[Array, "batch batch"]:
    """Returns the length of the longest common subsequence (LCS) for each pair of rows."""
    used = token_rows.in_use(rows)

    def extend(table: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        token, is_used = (x[:, None, None] for x in column)
        diagonal = jnp.pad(table[..., :-1], ((0, 0), (0, 0), (1, 0)))
        matched = jnp.where(is_used & used & (token == rows.ids), diagonal + 1, 0)
        return jax.lax.cummax(jnp.maximum(table, matched), axis=2), None

    empty = jnp.zeros((len(rows.ids), *rows.ids.shape), jnp.int32)
    table, _ = jax.lax.scan(extend, empty, (rows.ids.T, used.T))
    return table[..., -1]
