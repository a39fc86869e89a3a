"""What the samplers of `edit` share: a text that starts as the source, or as a draft's tokens."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import edits, word_jumps
from jaxdiff.diffusion.edits import EditCounts, EditedText, Edits
from jaxdiff.diffusion.gaps import Gaps
from jaxdiff.diffusion.schedules import Time
from jaxdiff.ops import skipping
from jaxdiff.sampling import insertion
from jaxdiff.sampling.base import SamplerSpec, at_rows
from jaxdiff.sampling.insertion import GapHead, Inserter, InsertionSampler
from jaxdiff.types import Keys, Lexicon, Memory, Network, Output, Task, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import categorical, fold


class EditState(NamedTuple):
    """The text so far."""

    text: EditedText
    time: Time
    done: Bool[Array, "batch"]
    unfinished: Bool[Array, "batch"]  # whether an edit was due, but had no step or no room


@dataclass(frozen=True)
class EditSampler(InsertionSampler):
    """The base of the samplers whose state is an EditState."""

    def encode(self, method: Any, task: Task, net: Network, source: Tokens) -> Memory:
        return net.encode(source if method.reads_source else token_rows.empty_like(source))

    def init(self, model: Inserter) -> EditState:
        task, prompt = model.task, model.prompt
        never = jnp.zeros(len(prompt.expected), bool)
        if prompt.source.ids.shape[1]:
            source = edits.source_text(task, prompt.source)
            width = max(task.room, source.ids.shape[1] + edits.SLACK)
            source = edits.in_buffer(source, width)
            text = EditedText.free(source, word_jumps.continuations(task.lexicon, source))
            return EditState(text, jnp.ones(len(never)), never, never)
        words = model.head.words
        word_ends = jnp.zeros_like(prompt.open_gaps) if words is None else words.ends
        is_given = token_rows.in_use(prompt.given)
        continues = word_jumps.continuations(task.lexicon, prompt.given) & ~prompt.open_gaps[:, :-1]
        text = EditedText(prompt.given, prompt.open_gaps, is_given, word_ends, continues)
        expected = insertion.expected_tokens(task, prompt)
        return EditState(text, expected / (expected + prompt.given.length), never, never)

    def read(self, model: Inserter, state: EditState, t: Time) -> EditCounts:
        """Runs a pass, and returns the counts of the edits that are allowed."""
        method, task, net, prompt, memory, head = model
        text = state.text
        skips = not (method.reads_source and prompt.source.ids.shape[1])
        counts = edits.read(
            task, net, memory, text, t, method.gap_slots, rows=~state.done, skips=skips
        )
        counts = edits.allowed(counts, text)
        if head.words is None:
            return counts
        # Deleting what follows a given word could join a later token to it.
        is_new = token_rows.in_use(text.tokens) & ~text.is_given
        is_kept = _guarded(text, head)[:, :-1] & jnp.pad(is_new[:, 1:], ((0, 0), (0, 1)))
        return counts._replace(delete=jnp.where(is_kept, -jnp.inf, counts.delete))

    def apply(self, model: Inserter, state: EditState, chosen: Edits) -> tuple[EditedText, Array]:
        """Returns what `edits.apply` does. A text always has room for its source."""
        longest = jnp.full_like(state.text.tokens.length, model.task.room)
        if model.prompt.source.ids.shape[1]:
            source = edits.source_text(model.task, model.prompt.source)
            longest = jnp.maximum(longest, source.length + edits.SLACK)
        return edits.apply(state.text, chosen, longest, model.task.vocabulary.pad)

    def finish(self, model: Inserter, state: EditState) -> Output:
        return Output(state.text.tokens, state.unfinished)


def new_words(
    choice: SamplerSpec,
    keys: Keys,
    lexicon: Lexicon | None,
    head: GapHead,
    text: EditedText,
    counts: EditCounts,
    wanted: Bool[Array, "batch 2*length+1"],
) -> tuple[Int[Array, "batch 2*length+1 pieces"], Float[Array, "batch 2*length+1"]]:
    """Returns a new word for each wanted gap and token in turn, and its probability.

    Its kind is chosen first, and only an open token reads the vocabulary. That token differs from
    the word that it replaces. No new word runs on from a given one.
    """
    old = edits.old_words(text, word_jumps.pieces_of(lexicon))
    guarded = _guarded(text, head)
    follows_word = token_rows.interleave(guarded, guarded[:, :-1])
    kinds = counts.kinds.argmax(axis=2)
    if not choice.greedy:
        kinds = categorical(fold(keys, "kind"), counts.kinds)
    kind_chances = jnp.exp(jnp.take_along_axis(counts.kinds, kinds[..., None], axis=2)[..., 0])
    is_open = kinds == word_jumps.OPEN

    def choose(rows: Int[Array, "few"], places: Int[Array, "few"]) -> tuple[Array, Array]:
        states, nearness, word = (x[rows, places] for x in (counts.states, counts.nearness, old))
        logits = edits.open_logits(lexicon, head.head, states, nearness, word)
        forbidden = (jnp.arange(logits.shape[1]) == word[:, :1]) & (word_jumps.size(word) == 1)[
            :, None
        ]
        if head.words is not None:
            forbidden |= follows_word[rows, places, None] & head.words.joins
        logits = jnp.where(forbidden, jnp.minimum(logits, jnp.finfo(jnp.float32).min), logits)
        tokens = at_rows(choice, rows).pick(fold(keys[rows], places), logits)
        return tokens, token_rows.take(jax.nn.softmax(logits), tokens[:, None])[:, 0]

    # Each turn reads the whole vocabulary's table, so a long text takes more of its edits in one.
    per_row = max(text.continues.shape[1] // (60 if lexicon else 20), 2)
    tokens, chances = skipping.map_where(wanted & is_open, choose, per_row)
    if not lexicon:
        return tokens[..., None], chances
    words = word_jumps.new_word(lexicon, old, kinds, tokens)
    runs_on = follows_word & head.joins[words[..., 0]]
    return jnp.where(runs_on[..., None], old, words), kind_chances * jnp.where(is_open, chances, 1)


def _guarded(text: EditedText, head: GapHead) -> Gaps:
    """Returns the gaps that no white space parts from a given word."""
    if head.words is None:
        return text.word_ends
    return insertion.guarded_gaps(text.tokens, text.word_ends, head.words)
