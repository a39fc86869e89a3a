"""Scores infilling on held-out text: a span is cut out, or only a few keywords are left.

Words are whatever white space separates. The cuts depend on a text and its number alone, so every
model with room for the text gets the same drafts.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdiff.data.infilling import GAP
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.evaluation.bootstrap import Score, estimate
from jaxdiff.evaluation.repetition import doubled_words

LONGEST_SPAN = 5  # words
KEYWORDS = 4

# From texts to their NLL under the judge.
Fluency = Callable[[Sequence[str]], Score]


class Exercise(NamedTuple):
    """A held-out text, and the two drafts that are made of it."""

    words: list[str]
    span: slice
    keywords: list[str]

    @property
    def original(self) -> str:
        """With single spaces."""
        return " ".join(self.words)

    def with_span(self, *words: str) -> str:
        """Returns the text with these words in place of the span."""
        return " ".join([*self.words[: self.span.start], *words, *self.words[self.span.stop :]])


def exercise(tokenizer: Tokenizer, room: int, number: int, text: str) -> Exercise | None:
    """Returns the drafts for as much of a text as fits, or None for one word or a spelt gap."""
    words = text.split()[:room]
    lengths = map(len, tokenizer.encode_continuations([" " + word for word in words]))
    # One token is spare, since a first word may take more without its space.
    words = words[: sum(end < room for end in itertools.accumulate(lengths))]
    candidates = [word for word in words if re.search(r"\w", word)]
    if len(words) < 2 or not candidates or GAP in text:
        return None
    rng = np.random.RandomState(number)
    size = rng.randint(1, min(LONGEST_SPAN, len(words) - 1) + 1)
    start = rng.randint(len(words) - size + 1)
    kept = sorted(rng.permutation(len(candidates))[:KEYWORDS])
    return Exercise(words, slice(start, start + size), [candidates[place] for place in kept])


def score_gaps(
    exercises: Sequence[Exercise], filled: Sequence[str], fluency: Fluency
) -> dict[str, Score]:
    """Returns the scores of the filled texts, the originals and the texts without their spans."""
    originals = [item.original for item in exercises]
    left = [item.with_span() for item in exercises]
    added = [len(text.split()) - len(rest.split()) for text, rest in zip(filled, left, strict=True)]
    cut = [item.span.stop - item.span.start for item in exercises]
    restored = [100 * (text == original) for text, original in zip(filled, originals, strict=True)]
    return {
        "gaps_nll": fluency(filled),
        "gaps_real_nll": fluency(originals),
        "gaps_unfilled_nll": fluency(left),
        "gaps_added_words": estimate("words put in a gap", added),
        "gaps_cut_words": estimate("words cut to make it", cut),
        "gaps_exact_match": estimate("% of texts restored", restored),
    }


def score_keywords(
    exercises: Sequence[Exercise], texts: Sequence[str], fluency: Fluency
) -> dict[str, Score]:
    """Returns the scores of the texts that were written around the keywords."""
    kept = [
        100 * holds_in_order(text, item.keywords)
        for text, item in zip(texts, exercises, strict=True)
    ]
    return {
        "keywords_nll": fluency(texts),
        "keywords_kept": estimate("% of texts with every keyword whole and in order", kept),
        "keywords_doubled": doubled_words(texts),
        "keywords_words": estimate("words a text", [len(text.split()) for text in texts]),
    }


def holds_in_order(text: str, keywords: Sequence[str]) -> bool:
    """Returns whether each keyword is a word of the text, but for punctuation after it."""
    words = iter(text.split())
    patterns = (re.compile(re.escape(keyword) + r"\W*") for keyword in keywords)
    return all(any(map(pattern.fullmatch, words)) for pattern in patterns)
