"""Operations on rows of tokens in a buffer of fixed width."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from jaxdiff.types import Output, Prompt, Task, Tokens, Vocabulary

T = TypeVar("T")


def in_use(tokens: Tokens) -> Bool[Array, "batch length"]:
    """Returns the places before each row's length."""
    return jnp.arange(tokens.ids.shape[1]) < tokens.length[:, None]


def whole(ids: Int[Array, "batch length"]) -> Tokens:
    """Returns a canvas on which pads count as tokens."""
    return Tokens(ids, jnp.full(ids.shape[0], ids.shape[1]))


def trim(tokens: Tokens, width: int) -> Tokens:
    """Drops the columns past `width`. The lengths stay, so every row must fit."""
    return Tokens(tokens.ids[:, :width], tokens.length)


def repeat_rows(tree: T, count: int) -> T:
    """Returns the arrays of `tree` with each row `count` times in turn."""
    return jax.tree.map(lambda x: jnp.repeat(x, count, axis=0), tree)


def where_rows(rows: Bool[Array, "batch"], chosen: T, others: T) -> T:
    """Returns the arrays of `chosen` in these rows, and those of `others` elsewhere."""

    def select(x: Array, y: Array) -> Array:
        return jnp.where(jnp.expand_dims(rows, range(1, x.ndim)), x, y)

    return jax.tree.map(select, chosen, others)


def prepend(token: int, tokens: Tokens) -> Tokens:
    """Returns the rows with `token` in front, one column wider."""
    return Tokens(jnp.pad(tokens.ids, ((0, 0), (1, 0)), constant_values=token), tokens.length + 1)


def empty_like(tokens: Tokens) -> Tokens:
    """Returns as many rows, with no columns."""
    return Tokens(tokens.ids[:, :0], jnp.zeros_like(tokens.length))


def take(rows: Shaped[Array, "batch length ..."], places: Int[Array, "batch count"]) -> Array:
    """Returns each row's entries at `places`. A place outside the row gives the nearest entry."""
    places = jnp.clip(places, 0, rows.shape[1] - 1)
    return rows[jnp.arange(len(rows))[:, None], places]


def concatenate(first: Tokens, second: Tokens) -> Tokens:
    """Returns each row of `second` straight after that of `first`, in a buffer as wide as both."""
    both = jnp.concatenate([first.ids, second.ids], axis=1)
    places = jnp.arange(both.shape[1])
    length = first.length[:, None]
    columns = jnp.where(places < length, places, places - length + first.ids.shape[1])
    return Tokens(take(both, columns), first.length + second.length)


def terminate(tokens: Tokens, vocabulary: Vocabulary) -> Tokens:
    """Returns `y </s> <pad>…`, one column wider."""
    ids = jnp.pad(tokens.ids, ((0, 0), (0, 1)))
    position = jnp.arange(ids.shape[1])
    length = tokens.length[:, None]
    tail = jnp.where(position == length, vocabulary.eos, vocabulary.pad)
    return Tokens(jnp.where(position < length, ids, tail), tokens.length + 1)


def frame(tokens: Tokens, vocabulary: Vocabulary) -> Tokens:
    """Returns `<s> y </s> <pad>…`, two columns wider."""
    return prepend(vocabulary.bos, terminate(tokens, vocabulary))


def compact(ids: Int[Array, "batch length"], keep: Bool[Array, "batch length"], pad: int) -> Tokens:
    """Returns the kept tokens, moved to the left in their order."""
    rows, width = ids.shape
    place = jnp.where(keep, jnp.cumsum(keep, axis=1) - 1, width)
    packed = jnp.full_like(ids, pad).at[jnp.arange(rows)[:, None], place].set(ids, mode="drop")
    return Tokens(packed, keep.sum(axis=1))


def repeats(ids: Int[Array, "batch length"]) -> Bool[Array, "batch length"]:
    """Returns where a token equals the one before it."""
    return jnp.pad(ids[:, 1:] == ids[:, :-1], ((0, 0), (1, 0)))


def is_text(ids: Int[Array, "batch length"], vocabulary: Vocabulary) -> Bool[Array, "batch length"]:
    """Returns where there is no control token."""
    return ~jnp.isin(ids, jnp.array(vocabulary.control))


def before_end(
    ids: Int[Array, "batch length"], vocabulary: Vocabulary
) -> Bool[Array, "batch length"]:
    """Returns the places before the first `</s>`, which is not among them."""
    return jnp.cumsum(ids == vocabulary.eos, axis=1) == 0


def has_end(ids: Int[Array, "batch length"], vocabulary: Vocabulary) -> Bool[Array, "batch"]:
    """Returns whether each row holds a `</s>` or a `<pad>`."""
    return ((ids == vocabulary.eos) | (ids == vocabulary.pad)).any(axis=1)


def read_text(ids: Int[Array, "batch length"], vocabulary: Vocabulary) -> Tokens:
    """Returns the text tokens before the first `</s>`."""
    return compact(ids, before_end(ids, vocabulary) & is_text(ids, vocabulary), vocabulary.pad)


def read_output(ids: Int[Array, "batch length"], vocabulary: Vocabulary) -> Output:
    """Returns the text of each row, which is unfinished if nothing ends it."""
    return Output(read_text(ids, vocabulary), unfinished=~has_end(ids, vocabulary))


def blank_prompt(task: Task, source: Tokens) -> Prompt:
    """Returns a prompt with no given tokens."""
    rows = len(source.ids)
    given = Tokens(jnp.full((rows, task.room), task.vocabulary.pad), jnp.zeros(rows, jnp.int32))
    open_gaps = jnp.tile(jnp.arange(task.room + 1) == 0, (rows, 1))
    return Prompt(source, given, open_gaps, expected=jnp.zeros(rows))


def interleave(
    gaps: Shaped[Array, "batch length+1"], tokens: Shaped[Array, "batch length"]
) -> Shaped[Array, "batch 2*length+1"]:
    """Returns gap 0, token 0, gap 1, … and the last gap."""
    padded = jnp.pad(tokens, ((0, 0), (0, 1)))
    pairs = jnp.stack([gaps, padded], axis=2)
    return jax.lax.collapse(pairs, 1)[:, :-1]


def fill_with_end(tokens: Tokens, vocabulary: Vocabulary) -> Tokens:
    """Returns the rows with `</s>` in place of the padding.

    Unlike `<pad>`, a pretrained network has learned to predict it.
    """
    return tokens._replace(ids=jnp.where(in_use(tokens), tokens.ids, vocabulary.eos))
