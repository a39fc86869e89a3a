"""What the samplers on a canvas share. A canvas is a row of fixed width that starts as masks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.base import Conditioned, SamplerSpec, cap, with_copies
from jaxdiff.sampling.token_choice import TokenChoice, is_on, traced
from jaxdiff.types import (
    Canvas,
    CanvasMethod,
    Count,
    Head,
    Hidden,
    Keys,
    Memory,
    Network,
    Output,
    Places,
    Sampler,
    Task,
    Tokens,
)
from jaxdiff.utils import token_rows

T = TypeVar("T")
Scores = Float[Array, "batch canvas"]


class Denoiser(NamedTuple):
    """A masked diffusion model with its prompts, as a CanvasSampler's functions get it."""

    method: Any
    task: Task
    net: Network
    memory: Memory
    head: Head  # the vocabulary projection, which never gives a mask
    given: Canvas  # the tokens that the prompt fixes, and a mask at each place to fill
    needs_text: Places | None  # where a prefix or `min_length` rules out control tokens
    longest: Count  # the most tokens of text
    denoise: Callable[[Canvas, Bool[Array, "batch"] | None], Hidden]  # what `read` runs

    @property
    def mask(self) -> int:
        """The id of the mask token."""
        return self.task.vocabulary.mask_id

    def read(self, canvas: Canvas, rows: Bool[Array, "batch"] | None = None) -> Hidden:
        """Runs one pass, and returns the state that predicts each place, in `rows` or all."""
        return self.denoise(canvas, rows)

    def logits(self, hidden: Hidden) -> Float[Array, "batch canvas vocabulary"]:
        """Returns the logits of these states."""
        return vocabulary_head.logits(hidden, self.head)

    def choose(self, choice: TokenChoice, keys: Keys, wanted: Places, hidden: Hidden) -> Canvas:
        """Returns a token for each wanted place. Elsewhere the result means nothing."""
        return self._by_head(wanted, lambda at, head: choice.choose_where(keys, at, hidden, head))

    def choose_with_confidence(
        self, choice: TokenChoice, keys: Keys, wanted: Places, hidden: Hidden
    ) -> tuple[Canvas, Scores]:
        """Returns what `choose` does, and each token's log-probability."""
        return self._by_head(
            wanted, lambda at, head: choice.choose_with_confidence(keys, at, hidden, head)
        )

    @property
    def text_head(self) -> Head:
        """The vocabulary projection without any control or end token."""
        return vocabulary_head.forbid(self.head, self.task.vocabulary.control + self.task.ends)

    def _by_head(self, wanted: Places, choose: Callable[[Places, Head], T]) -> T:
        if self.needs_text is None:
            return choose(wanted, self.head)
        text = choose(wanted & self.needs_text, self.text_head)
        others = choose(wanted & ~self.needs_text, self.head)
        return jax.tree.map(functools.partial(jnp.where, self.needs_text), text, others)


@dataclass(frozen=True)
class CanvasSampler(SamplerSpec):
    """A sampler for `two_step` and `mdm`. If its state is the canvas, it need only define `step`.

    The lengths count the start and end tokens, and 0 turns each off.
    """

    min_length: int = traced(0, off=0)
    max_length: int = traced(0)
    candidates: int = 1
    merge_repeats: bool = False

    served_numbers: ClassVar = ("top_k", "top_p", "min_p", "min_length")

    def init(self, model: Any) -> Any:
        return model.given

    def finish(self, model: Any, state: Any) -> Output:
        return self.read_output(model, state)

    def preview(self, model: Any, state: Any) -> Tokens:
        return token_rows.whole(state)

    def read_output(self, model: Denoiser, canvas: Canvas) -> Output:
        """Returns the text before the first `</s>`, or under CTC that without blanks and repeats.

        A text that has no end within `max_length` is cut, and unfinished.
        """
        vocabulary = model.task.vocabulary
        keep = self.output_places(model, canvas)
        fits = jnp.cumsum(keep, axis=1) <= model.longest
        unfinished = ~token_rows.has_end(canvas, vocabulary) | (keep & ~fits).any(axis=1)
        return Output(token_rows.compact(canvas, keep & fits, vocabulary.pad), unfinished)

    def output_places(self, model: Denoiser, canvas: Canvas) -> Places:
        """Returns the places whose tokens make up the text, however long it is."""
        vocabulary = model.task.vocabulary
        is_ctc = "blank" in model.method.needs.extra_tokens
        keep = token_rows.is_text(canvas, vocabulary)
        if is_ctc or self.merge_repeats:
            keep &= ~token_rows.repeats(canvas) | (model.given[:, : canvas.shape[1]] != model.mask)
        return keep if is_ctc else keep & token_rows.before_end(canvas, vocabulary)

    def with_settled(
        self, model: Denoiser, canvas: Canvas, is_final: Places
    ) -> tuple[Tokens, Int[Array, "batch"]]:
        """Returns the text, and how many of its tokens precede the first place that may change."""
        settled = jnp.where(jnp.cumprod(is_final, axis=1) > 0, canvas, model.mask)
        text = self.read_output(model, canvas).tokens
        return text, self.read_output(model, settled).tokens.length

    def prepare(self, model: Conditioned) -> Denoiser:
        """Lays out the prompt's tokens, which may hold masks. With no open gap, the text ends."""
        method, task, net, prompt, memory, _ = model
        vocabulary = task.vocabulary
        mask = vocabulary.mask_id
        layout = method.canvas_layout(task)
        length = prompt.given.length[:, None]
        position = jnp.arange(layout.width) - layout.starts_with_bos  # in the text
        tokens = jnp.take(prompt.given.ids, jnp.maximum(position, 0), axis=1, mode="clip")
        given = jnp.where(position < length, tokens, mask)

        text_end = jnp.maximum(length, self.min_length - 2)
        given = jnp.where(position < 0, jnp.where(text_end > 0, vocabulary.bos, mask), given)
        needs_text = (position >= 0) & (position < text_end) if is_on(self.min_length) else None

        longest = self.most_tokens(model, layout.width)
        if layout.filler is not None:
            is_closed = ~prompt.open_gaps.any(axis=1, keepdims=True)
            given = jnp.where(is_closed & (position == length), vocabulary.eos, given)
            given = jnp.where(
                position > jnp.where(is_closed, length, longest), layout.filler, given
            )
        never = [mask] if layout.starts_with_bos else [mask, vocabulary.bos]
        head = vocabulary_head.forbid(net.head(), never)
        denoise = functools.partial(method.denoise, task, net, memory)
        return Denoiser(method, task, net, memory, head, given, needs_text, longest, denoise)

    def most_tokens(self, model: Conditioned, width: int) -> Count:
        """Returns how many tokens of text a canvas of this width may hold."""
        return cap(width + 2, self.max_length) - 2

    def bind(self, model: Conditioned) -> Sampler:
        bound = SamplerSpec.bind(*with_copies(self, model, self.candidates))
        return bound._replace(candidates=self.candidates)

    def check(self) -> None:
        super().check()
        check_lengths(self.min_length, self.max_length, self.merge_repeats)
        require(
            self.candidates == 1 or self.candidates >= 3,
            "candidates must be 1, or 3 or more: two always tie.",
        )

    @property
    def runs_in_blocks(self) -> bool:
        """Whether it asks no more of a model than a Denoiser, so that its canvas may be a block."""
        return type(self).prepare is CanvasSampler.prepare

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        needs = method.needs
        is_ctc = "blank" in needs.extra_tokens
        if not isinstance(method, CanvasMethod):
            return "writes on a canvas, and so needs a two_step or an mdm model"
        if needs.reads_blocks and not self.runs_in_blocks:
            return "prepares a whole canvas of its own, and this model is read a block at a time"
        if self.min_length and is_ctc:
            return "takes max_length but not min_length under CTC, where a place may be blank"
        return super().cannot_run(method, causal)


def check_lengths(min_length: int, max_length: int, merge_repeats: bool = False) -> None:
    """Refuses lengths that no canvas can have."""
    require(min_length >= 0, "min_length must not be negative.")
    require(
        max_length == 0 or max_length >= max(3, min_length),
        "max_length counts the start and end tokens, and must be at least 3 and min_length.",
    )
    require(
        not (merge_repeats and min_length),
        "merge_repeats shortens a text, so it takes max_length but not min_length.",
    )
