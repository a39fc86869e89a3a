"""The alignment of two texts by fewest edits (Wagner and Fischer, 1974), on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.types import Tokens
from jaxdiff.utils import token_rows

BLANK = -1

_EDIT = 2**14  # the cost of an edit, in whole numbers so that ties are exact
_LIKENESS = 16  # by at most so much a substitution is cheaper if its tokens are alike


class Alignment(NamedTuple):
    """Two texts with blanks put in, so that a column is a match or one edit. Blanks pad both.

    An entry is a token, or along a further axis the tokens of a word.
    """

    start: Int[Array, "batch columns *pieces"]
    end: Int[Array, "batch columns *pieces"]


def align(
    start: Tokens,
    end: Tokens,
    matches: Bool[Array, "batch start end"],
    likeness: Float[Array, "batch start end"],
) -> Alignment:
    """Returns an alignment with the fewest deletions, insertions and substitutions.

    A pair that `matches` counts as none. Among such alignments it substitutes the pairs with the
    most `likeness`, which is from −1 to 1. Of a repeated word the later is kept.
    """
    substitution = _EDIT - jnp.round(_LIKENESS * likeness).astype(jnp.int32)
    diagonal = jnp.where(matches, 0, substitution)
    backwards = jax.vmap(_walk_back)(_distances(diagonal), diagonal, start, end)
    count = ((backwards.start != BLANK) | (backwards.end != BLANK)).sum(axis=1, keepdims=True)
    columns = count - 1 - jnp.arange(backwards.start.shape[1])
    return jax.tree.map(
        lambda x: jnp.where(columns >= 0, token_rows.take(x, columns), BLANK), backwards
    )


def _distances(diagonal: Int[Array, "batch start end"]) -> Int[Array, "batch start+1 end+1"]:
    """Returns D(i, j), the least cost of turning the first i tokens into the first j."""
    batch, _, width = diagonal.shape
    insertions = _EDIT * jnp.arange(width + 1)

    def next_row(above: Array, costs: Array) -> tuple[Array, Array]:
        reached = (above + _EDIT).at[:, 1:].min(above[:, :-1] + costs)
        row = insertions + jax.lax.cummin(reached - insertions, axis=1)
        return row, row

    first = jnp.broadcast_to(insertions, (batch, width + 1))
    _, rows = jax.lax.scan(next_row, first, diagonal.swapaxes(0, 1))
    return jnp.concatenate([first[:, None], rows.swapaxes(0, 1)], axis=1)


def _walk_back(distances: Array, diagonal: Array, start: Tokens, end: Tokens) -> Alignment:
    """Returns one row's columns, from the last to the first."""

    def step(cell: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Alignment]:
        i, j = cell
        is_diagonal = distances[i, j] == distances[i - 1, j - 1] + diagonal[i - 1, j - 1]
        is_diagonal &= (i > 0) & (j > 0)
        takes_start = is_diagonal | ((i > 0) & (distances[i, j] == distances[i - 1, j] + _EDIT))
        takes_end = is_diagonal | (~takes_start & (j > 0))
        column = Alignment(
            jnp.where(takes_start, start.ids[i - 1], BLANK),
            jnp.where(takes_end, end.ids[j - 1], BLANK),
        )
        return (i - takes_start, j - takes_end), column

    return jax.lax.scan(step, (start.length, end.length), length=sum(diagonal.shape))[1]
