"""What a prompt and the length limits fix on a canvas, before any pass."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.ops.vocabulary_head import forbid
from jaxdiff.sampling import numbers
from jaxdiff.types import Canvas, Count, Head, Output, Places, Prompt, Task, Tokens, Vocabulary
from jaxdiff.utils import token_rows

T = TypeVar("T")


class Form(NamedTuple):
    """A canvas to fill in."""

    given: Canvas  # with a mask at each place that the sampler is to fill
    needs_text: Places | None  # where no control token may stand
    longest: Count  # the most tokens of text


class FormHead(NamedTuple):
    """The vocabulary projection, which gives no control token where a Form needs text."""

    head: Head
    text_only: Head
    needs_text: Places | None

    @classmethod
    def of(cls, head: Head, form: Form, vocabulary: Vocabulary) -> "FormHead":
        """`head` serves the other places."""
        return cls(head, forbid(head, vocabulary.control), form.needs_text)

    def at(self, places: Int[Array, "batch size"]) -> "FormHead":
        """For a part of the canvas."""
        take = functools.partial(jnp.take_along_axis, indices=places, axis=1)
        return self._replace(needs_text=jax.tree.map(take, self.needs_text))

    def apply(self, wanted: Places, choose: Callable[[Places, Head], T]) -> T:
        """`choose(places, head)`, with the head that suits each of the `wanted` places."""
        if self.needs_text is None:
            return choose(wanted, self.head)
        text = choose(wanted & self.needs_text, self.text_only)
        others = choose(wanted & ~self.needs_text, self.head)
        return jax.tree.map(functools.partial(jnp.where, self.needs_text), text, others)


def form(
    task: Task, prompt: Prompt, options: Any, width: int, *, starts: bool, filler: int | None
) -> Form:
    """A prompt's given tokens may hold masks. If it has no open gap, the text ends after them.

    Args:
        task: Gives the tokens and the room.
        prompt: With a row for each of the canvas's.
        options: With `min_length` and `max_length`, which count the start and end tokens.
        width: Of the canvas.
        starts: Whether its first place is for `<s>`.
        filler: What stands after `</s>`, or None if places are not tokens, as under CTC.
    """
    vocabulary = task.vocabulary
    length = prompt.given.length[:, None]
    position = jnp.arange(width) - starts  # in the text
    tokens = jnp.take(prompt.given.ids, jnp.maximum(position, 0), axis=1, mode="clip")
    given = jnp.where(position < length, tokens, vocabulary.mask_id)

    text_end = jnp.maximum(length, options.min_length - 2)
    given = jnp.where(
        position < 0, jnp.where(text_end > 0, vocabulary.bos, vocabulary.mask_id), given
    )
    needs_text = (position >= 0) & (position < text_end)

    longest = numbers.limited(width + 2, options.max_length) - 2
    if filler is not None:
        is_closed = ~prompt.open_gaps.any(axis=1, keepdims=True)
        given = jnp.where(is_closed & (position == length), vocabulary.eos, given)
        given = jnp.where(position > jnp.where(is_closed, length, longest), filler, given)
    return Form(given, needs_text if numbers.is_on(options.min_length) else None, longest)


def within_limit(form: Form, output: Output, pad: int) -> Output:
    """A text that did not end in time is cut, and unfinished."""
    ids, length = output.tokens
    tokens = Tokens(ids, jnp.minimum(length, form.longest))
    tokens = tokens._replace(ids=jnp.where(token_rows.in_use(tokens), ids, pad))
    return Output(tokens, output.unfinished | (length > form.longest))


def so_far(
    read_output: Callable[[Canvas], Output], canvas: Canvas, is_final: Places, mask: int
) -> tuple[Tokens, Int[Array, "batch"]]:
    """A Sampler's `so_far`. The text is settled up to the first place that is not final."""
    settled = jnp.where(jnp.cumprod(is_final, axis=1) > 0, canvas, mask)
    return read_output(canvas).tokens, read_output(settled).tokens.length
