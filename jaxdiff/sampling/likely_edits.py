"""`sampler=confidence` for `edit`: makes every likely edit at once, and stops when none is left."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxdiff.diffusion import word_jumps
from jaxdiff.diffusion.alignment import BLANK
from jaxdiff.diffusion.edits import EditCounts, EditedText, Edits
from jaxdiff.diffusion.gaps import Gaps
from jaxdiff.diffusion.schedules import Time
from jaxdiff.diffusion.word_jumps import Flags, Word
from jaxdiff.errors import require
from jaxdiff.sampling.editing import EditSampler, EditState, new_words
from jaxdiff.sampling.insertion import GapHead, Inserter
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Index, Keys, Lexicon
from jaxdiff.utils import token_rows

_EARLIEST_TIME = 0.1
_DOUBT = 0.4  # the chance of an edit above which a word that is kept may be wrong
_MOST_LETTERS_OF_A_SLIP = 2


@dataclass(frozen=True)
class LikelyEdits(EditSampler, algorithm="likely_edits"):
    """Edits each word and gap whose expected number of edits is above `threshold`.

    In a source, a new word must itself be so likely, and no word is left half edited.
    No pass only confirms: one that expects to leave less than `threshold` of an edit is the last.
    """

    threshold: float = traced(0.5)

    def step(self, model: Inserter, state: EditState, index: Index, keys: Keys) -> EditState:
        counts = self.read(model, state, state.time)
        has_source = model.prompt.source.ids.shape[1] > 0
        thresholds = jnp.broadcast_to(self.threshold, counts.states.shape[:2])
        chosen, left = self.choose_edits(
            keys,
            model.task.lexicon,
            model.head,
            state.text,
            counts,
            thresholds,
            ~state.done,
            has_source,
        )
        text, overflows = self.apply(model, state, chosen)
        has_edited = (chosen.deletes | chosen.substitutes).any(axis=1) | chosen.inserts.any(axis=1)
        done = state.done | overflows | ~has_edited | (left <= jnp.ravel(self.threshold))
        unfinished = jnp.where(state.done, state.unfinished, overflows | ~done)
        return EditState(text, time_after(state.time, counts, left), done, unfinished)

    def choose_edits(
        self,
        keys: Keys,
        lexicon: Lexicon | None,
        head: GapHead,
        text: EditedText,
        counts: EditCounts,
        thresholds: Float[Array, "batch 2*length+1"],  # of each gap and token in turn
        rows: Bool[Array, "batch"],
        has_source: bool,
    ) -> tuple[Edits, Float[Array, "batch"]]:
        """Returns these rows' likely edits, and how many more are expected.

        Those are the edits that were not made, and one for each that was made and is wrong.
        In a source, the very word that is written must be likely. In new text, no one word is.
        """
        delete, substitute, insert = counts.expected()
        changes = rows[:, None] & (jnp.minimum(delete + substitute, 1) > thresholds[:, 1::2])
        deletes = changes & (delete >= substitute)
        substitutes = changes & ~deletes
        inserts = rows[:, None] & (jnp.minimum(insert, 1) > thresholds[:, ::2])
        writes = token_rows.interleave(inserts, substitutes)
        words, chances = new_words(self, keys, lexicon, head, text, counts, writes)
        chosen = Edits(deletes, substitutes, inserts, words)

        is_right = jnp.where(deletes, delete, substitute * chances[:, 1::2])
        of_words = jnp.where(changes, jnp.maximum(1 - is_right, 0), delete + substitute)
        is_right = jnp.minimum(insert * chances[:, ::2], 1)
        if has_source:
            is_guess = writes & (token_rows.interleave(is_right, chances[:, 1::2]) <= thresholds)
            inserts &= ~is_guess[:, ::2]
            in_doubt = ~changes & (delete + substitute > _DOUBT)
            lacks_a_word = ~inserts & (insert > _DOUBT)
            is_unsure = is_guess[:, 1::2] | in_doubt
            is_unsure |= substitutes & may_be_cut_short(lexicon, text, counts, lacks_a_word)
            if lexicon:
                is_unsure |= substitutes & is_a_stump(lexicon, text, words[:, 1::2])
            chosen = without_broken_words(
                chosen._replace(inserts=inserts), is_unsure, head.joins[text.tokens.ids]
            )
        of_gaps = jnp.where(inserts, jnp.maximum(insert, 1) - is_right, insert)
        return chosen, of_words.sum(axis=1) + of_gaps.sum(axis=1)

    def done(self, model: Inserter, state: EditState) -> Bool[Array, "batch"]:
        return state.done

    @property
    def compares_words(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        require(0 < self.threshold <= 1, "threshold must be above 0, and at most 1.")


def may_be_cut_short(
    lexicon: Lexicon | None, text: EditedText, counts: EditCounts, lacks_a_word: Gaps
) -> Flags:
    """Returns the words of several tokens whose substitute may be only the start of a word.

    An open token is one token, so a rare word needs the rest inserted in the gap after it.
    """
    words = word_jumps.words_at(text.tokens, text.continues, word_jumps.pieces_of(lexicon))
    sizes = word_jumps.size(words)
    is_open = counts.kinds[:, 1::2].argmax(axis=2) == word_jumps.OPEN
    return (sizes > 1) & is_open & token_rows.take(lacks_a_word, jnp.arange(sizes.shape[1]) + sizes)


def is_a_stump(lexicon: Lexicon, text: EditedText, substitutes: Word) -> Flags:
    """Returns the words of several tokens whose substitute is one token that only begins them.

    That is so if it begins as they do, and is shorter than any slip would leave it.
    """
    letters = jnp.asarray(lexicon.letters)
    words = word_jumps.words_at(text.tokens, text.continues, word_jumps.pieces_of(lexicon))
    lengths = (letters[words] > 0).sum(axis=3) * (words != BLANK)
    old, new = letters[words[..., 0]], letters[substitutes[..., 0]]
    begins_alike = ((old == new) | (old == 0) | (new == 0)).all(axis=2)
    is_shorter = lengths.sum(axis=2) - (new > 0).sum(axis=2) > _MOST_LETTERS_OF_A_SLIP
    is_one_for_several = (word_jumps.size(words) > 1) & (word_jumps.size(substitutes) == 1)
    return is_one_for_several & begins_alike & is_shorter


def without_broken_words(edits: Edits, is_unsure: Flags, joins: Flags) -> Edits:
    """Drops the edits of unsure tokens, and those that adjoin them within a word.

    A word may take several edits at once, as from `o·lymp·ics` to `Olympics`, and some of them
    alone would leave no word. A token `joins` the one before it if both are in one word.
    """
    is_involved = edits.deletes | edits.substitutes | is_unsure
    follows_involved = jnp.pad(is_involved[:, :-1], ((0, 0), (1, 0)))
    continues = joins & is_involved & follows_involved
    run = jnp.cumsum(~continues, axis=1) - 1
    rows = jnp.arange(len(run))[:, None]
    run_is_unsure = jnp.zeros_like(is_unsure).at[rows, run].max(is_unsure)
    stays = token_rows.take(run_is_unsure, run)
    splits_word = jnp.pad(stays & joins, ((0, 0), (0, 1)))
    return edits._replace(
        deletes=edits.deletes & ~stays,
        substitutes=edits.substitutes & ~stays,
        inserts=edits.inserts & ~splits_word,
    )


def time_after(t: Time, counts: EditCounts, left: Float[Array, "batch"]) -> Time:
    """Returns the time at which so many edits are `left`. It falls in step with their number."""
    return jnp.clip(t * left / jnp.maximum(counts.total(), 1e-6), _EARLIEST_TIME, 1)
