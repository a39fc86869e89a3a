"""Doubled words, the usual fault of text that is written in parallel. ROUGE hardly sees them."""

import itertools
from collections.abc import Sequence

import regex

from jaxdiff.evaluation.bootstrap import Score, estimate

_PUNCTUATION_AROUND = regex.compile(r"^\p{P}+(?=\P{P})|(?<=\P{P})\p{P}+$")


def doubles_a_word(text: str) -> bool:
    """Returns whether a word stands twice running, in any case and with any punctuation around it.

    White space separates words, and punctuation that stands alone is one.
    """
    words = [_PUNCTUATION_AROUND.sub("", word) for word in text.lower().split()]
    return any(first == second for first, second in itertools.pairwise(words))


def doubled_words(texts: Sequence[str]) -> Score:
    """Returns the percentage of the texts that double a word."""
    doubled = [100 * doubles_a_word(text) for text in texts]
    return estimate("% of texts with a word twice running", doubled)
