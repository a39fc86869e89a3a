"""What a network says of a text's edits, and how edits are made.

It reads `<s> x₁ … xₘ </s>`, where the state at a token also stands for the gap after it. With gap
slots a mask stands for each gap, as in `diffusion.gaps`. Edits are of whole words: a word's first
token stands for it, and there are no gaps within it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.diffusion import gaps, word_jumps
from jaxdiff.diffusion.alignment import BLANK
from jaxdiff.diffusion.gaps import Gaps
from jaxdiff.diffusion.schedules import SMALLEST_TIME, Time
from jaxdiff.diffusion.word_jumps import Flags, Word
from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.skipping import decode_rows
from jaxdiff.types import Head, Hidden, Keys, Lexicon, Memory, SkippingNetwork, Task, Tokens
from jaxdiff.utils import token_rows

SLACK = 4  # tokens by which a text may outgrow both its start and its end
_NEARNESS = 8.0  # what a token's logit gains at first for being one slip from the old word


class EditCounts(NamedTuple):
    """The logs of how many edits each place still needs. Divided by the time they are rates.

    They are −∞ where no word begins, or there is no gap.
    """

    delete: Float[Array, "batch length"]
    substitute: Float[Array, "batch length"]
    insert: Float[Array, "batch gaps"]
    # For the vocabulary projection: of each gap and token in turn, as `token_rows.interleave` has.
    states: Float[Array, "batch 2*length+1 width"]
    kinds: Float[Array, "batch 2*length+1 kinds"]  # the log-probability of each kind of new word
    nearness: Float[Array, "batch 2*length+1"]  # see `open_logits`

    def expected(self) -> tuple[Array, Array, Array]:
        """Returns Δ̂ of deletion, substitution and insertion. A word takes at most one of each."""
        delete = jnp.exp(jnp.minimum(self.delete, 0))
        substitute = jnp.exp(jnp.minimum(self.substitute, 0))
        return delete, substitute, jnp.exp(self.insert)

    def total(self) -> Float[Array, "batch"]:
        """Returns how many edits the text needs in all."""
        return jnp.concatenate(self.expected(), axis=1).sum(axis=1)


class Edits(NamedTuple):
    """At most one edit of each word, flagged at its first token, and one insertion in each gap."""

    deletes: Flags
    substitutes: Flags
    inserts: Gaps
    words: Int[Array, "batch 2*length+1 pieces"]  # the new ones, of each gap and token in turn


class EditedText(NamedTuple):
    """A text, and where it may change."""

    tokens: Tokens
    open_gaps: Gaps
    is_given: Flags  # Such a token stays as it is.
    word_ends: Gaps  # the gaps right after a given word
    continues: Flags  # the tokens that are not the first of their word

    @classmethod
    def free(cls, tokens: Tokens, continues: Flags) -> "EditedText":
        """Returns a text that may change anywhere."""
        open_gaps = gaps.every_gap(tokens)
        return cls(
            tokens, open_gaps, jnp.zeros_like(continues), jnp.zeros_like(open_gaps), continues
        )


def source_text(task: Task, source: Tokens) -> Tokens:
    """Returns a source without the control tokens around it."""
    before, after = map(len, task.framing.around_source(task.vocabulary))
    return Tokens(source.ids[:, before:], jnp.maximum(source.length - before - after, 0))


def in_buffer(tokens: Tokens, width: int) -> Tokens:
    """Returns the rows in a buffer that is at least as wide as theirs."""
    return tokens._replace(ids=jnp.pad(tokens.ids, ((0, 0), (0, width - tokens.ids.shape[1]))))


def read(
    task: Task,
    net: Any,
    memory: Memory,
    text: EditedText,
    t: Time,
    gap_slots: bool,
    dropout: Keys | None = None,
    rows: Bool[Array, "batch"] | None = None,
    skips: bool = False,
) -> EditCounts:
    """Runs a pass at time t, in the flagged `rows` or in all. It `skips` only without a source.

    The head gives the counts as factors of t, to which they are about proportional.
    """
    tokens = text.tokens
    exists = gaps.every_gap(tokens) & ~jnp.pad(text.continues, ((0, 0), (0, 1)))
    if gap_slots:
        inputs, places = gaps.with_slots(task.vocabulary, tokens, exists)
    else:
        inputs = token_rows.frame(tokens, task.vocabulary)
        places = jnp.broadcast_to(jnp.arange(exists.shape[1]), exists.shape)
    t = jnp.maximum(t, SMALLEST_TIME)
    if skips and rows is not None and isinstance(net, SkippingNetwork):
        wanted = token_rows.in_use(inputs) & rows[:, None]
        hidden: Hidden = net.only(wanted).decode(memory, inputs, t)
    else:
        hidden = decode_rows(rows, net, memory, inputs, t, dropout)
    scores, for_a_token, for_a_gap = net.edits(hidden)
    of_tokens = token_rows.take(scores, places[:, :-1] + 1)
    of_gaps = token_rows.take(scores, places)
    begins_word = token_rows.in_use(tokens) & ~text.continues
    log_t = jnp.log(t)[:, None]

    def in_turn(at_gaps: Array, at_tokens: Array) -> Array:
        both = [token_rows.take(at_gaps, places), token_rows.take(at_tokens, places + 1)]
        return jax.lax.collapse(jnp.stack(both, axis=2), 1, 3)[:, :-1]

    states = in_turn(for_a_gap, for_a_token)
    kinds, nearness = jnp.zeros((*states.shape[:2], 1)), jnp.zeros(states.shape[:2])
    if task.lexicon:
        of_substitutes, of_insertions = jnp.split(scores[..., 4:], 2, axis=2)
        of_insertions = of_insertions.at[..., 1 : word_jumps.FIRST_ENTRY].set(-jnp.inf)
        is_used = jnp.pad(
            task.lexicon.table[:, 0] != BLANK, (word_jumps.FIRST_ENTRY, 0), constant_values=True
        )
        kinds = jax.nn.log_softmax(
            jnp.where(is_used, in_turn(of_insertions, of_substitutes), -jnp.inf)
        )
        nearness = _NEARNESS * (1 + in_turn(scores[..., 3], scores[..., 3]))
    return EditCounts(
        delete=jnp.where(begins_word, of_tokens[..., 0] + log_t, -jnp.inf),
        substitute=jnp.where(begins_word, of_tokens[..., 1] + log_t, -jnp.inf),
        insert=jnp.where(exists, of_gaps[..., 2] + log_t, -jnp.inf),
        states=states,
        kinds=kinds,
        nearness=nearness,
    )


def open_logits(
    lexicon: Lexicon | None,
    head: Head,
    states: Float[Array, "*places width"],
    nearness: Float[Array, "*places"],
    old: Word,
) -> Float[Array, "*places vocabulary"]:
    """Returns the logits of an open token, with `nearness` added for those one slip from `old`.

    A network cannot see the letters of its tokens, and would be slow to learn them.
    """
    logits = vocabulary_head.logits(states, head)
    if not lexicon:
        return logits
    is_near = word_jumps.are_near(lexicon, old, np.arange(logits.shape[-1]))
    return logits + nearness[..., None] * is_near


def allowed(counts: EditCounts, text: EditedText) -> EditCounts:
    """Returns the counts without those of given tokens and closed gaps."""
    return counts._replace(
        delete=jnp.where(text.is_given, -jnp.inf, counts.delete),
        substitute=jnp.where(text.is_given, -jnp.inf, counts.substitute),
        insert=jnp.where(text.open_gaps, counts.insert, -jnp.inf),
    )


def apply(
    text: EditedText, edits: Edits, longest: Int[Array, "batch"], pad: int
) -> tuple[EditedText, Bool[Array, "batch"]]:
    """Returns the edited text, and whether any edit was left out for making it over `longest`.

    Both gaps beside a new word are open.
    """
    width = text.tokens.ids.shape[1]
    pieces = edits.words.shape[2]
    old = old_words(text, pieces)
    never = jnp.zeros_like(edits.inserts)
    deletes = token_rows.interleave(never, edits.deletes)
    writes = token_rows.interleave(edits.inserts, edits.substitutes)
    kept = jnp.where(deletes[..., None], BLANK, old)
    growth = writes * jnp.maximum(word_jumps.size(edits.words) - word_jumps.size(old), 0)
    room = longest - word_jumps.size(kept).sum(axis=1)
    overflows = (growth > 0) & (jnp.cumsum(growth, axis=1) > room[:, None])
    words = jnp.where((writes & ~overflows)[..., None], edits.words, kept)
    tokens, continues = word_jumps.spelt(words, width, pad)

    def moved(flags: Flags, of_new: bool) -> Flags:
        """Returns the flag of each token that stays. A substitute has that of its word's last."""
        last = jnp.arange(width) + word_jumps.size(old[:, 1::2]) - 1
        of_words = token_rows.interleave(never | of_new, token_rows.take(flags, last))
        return (
            word_jumps.spelt(jnp.where(words != BLANK, of_words[..., None], BLANK), width, 0)[0].ids
            > 0
        )

    def moved_gaps(flags: Gaps, after_new: bool) -> Gaps:
        """A gap's flag stays with the token before it."""
        return jnp.concatenate([flags[:, :1], moved(flags[:, 1:], after_new)], axis=1)

    edited = EditedText(
        tokens=tokens,
        open_gaps=moved_gaps(text.open_gaps, True),
        is_given=moved(text.is_given, False),
        word_ends=moved_gaps(text.word_ends, False),
        continues=continues,
    )
    return edited, overflows.any(axis=1)


def old_words(text: EditedText, pieces: int) -> Int[Array, "batch 2*length+1 pieces"]:
    """Returns the word that stands at each gap and token in turn, which at a gap is blank."""
    words = word_jumps.words_at(text.tokens, text.continues, pieces)
    blanks = jnp.full(text.open_gaps.shape, BLANK)
    return jax.vmap(token_rows.interleave, (None, 2), 2)(blanks, words)
