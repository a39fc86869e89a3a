"""Splits texts into the words that the scores count, in the way that suits their script."""

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import regex

ENGLISH = "English"

_WORD_CHARACTER = regex.compile(r"[\p{L}\p{M}\p{Nd}\p{So}]")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+|\p{So}")
_HAN = regex.compile(r"\p{Han}")
_UNSPACED = regex.compile(
    r"[\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
# Frequent in English, and not words of its neighbours.
_ENGLISH_WORD = re.compile(
    r"\b(?:the|of|and|with|that|this|what|which|who|how|from|has|have|were|been|his|she|they)\b"
)
# What Penn Treebank tokenization keeps whole, and then any other character on its own.
_TOKEN = re.compile(
    r"""
    \w+(?=n't\b) | n't\b | '(?:s|d|m|ll|re|ve)\b       # clitics
    | (?:[a-z]\.){2,} | -[lr][rsc]b- | -- | \.\.\. | `` | ''
    | \w+(?:(?:-|(?<=\d)[.,:](?=\d))\w+)*              # words with hyphens, numbers and times
    | \S
    """,
    re.VERBOSE,
)
_TREEBANK = dict(zip("()[]{}", ["-lrb-", "-rrb-", "-lsb-", "-rsb-", "-lcb-", "-rcb-"], strict=True))
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_QUOTES = {'"': ("``", "''"), "'": ("`", "'")}


def choose_tokenizers(references: Sequence[str], language: str) -> list[str]:
    """Returns each row's tokenizer: ENGLISH, or the name of one of sacrebleu's.

    `rouge-score` drops all but a to z and digits, which is the custom for English and ruins any
    other language. Only the references decide, so that all models on them are scored alike.
    """
    is_latin = [_share_beyond_ascii(text) < 0.5 for text in references]
    latin = " ".join(text for text, is_so in zip(references, is_latin, strict=True) if is_so)
    is_english = language == "auto" and _is_english(latin.lower())
    return [
        ENGLISH if language == "english" or (is_english and is_so) else _by_script(text)
        for text, is_so in zip(references, is_latin, strict=True)
    ]


def _is_english(text: str) -> bool:
    """Returns whether it has English's commonest words, or next to nothing beyond ASCII."""
    has_its_words = len(_ENGLISH_WORD.findall(text)) >= 0.05 * len(text.split())
    return has_its_words or _share_beyond_ascii(text) < 0.002


def _share_beyond_ascii(text: str) -> float:
    characters = [] if text.isascii() else _WORD_CHARACTER.findall(text)
    return sum(not character.isascii() for character in characters) / max(len(characters), 1)


def _by_script(text: str) -> str:
    if _UNSPACED.search(text):
        return "char"
    return "zh" if _HAN.search(text) else "intl"


def tokens(text: str, tokenizer: str) -> str:
    """Returns the text in lower case and with the punctuation apart, joined by spaces."""
    if tokenizer == ENGLISH:
        return split_punctuation(text)
    return " ".join(_sacrebleu(tokenizer)(unicodedata.normalize("NFC", text).lower()).split())


def rouge_words(text: str, tokenizer: str) -> list[str]:
    """Returns the words that ROUGE counts: without punctuation, and for English stemmed."""
    if tokenizer == ENGLISH:
        return _rouge_tokenizer().tokenize(text)
    return _WORD.findall(tokens(text, tokenizer))


def split_punctuation(text: str) -> str:
    """Returns the text in lower case with the punctuation apart, as in the GLGE files."""
    return " ".join(_TOKEN.findall(text.lower()))


def treebank_tokens(text: str, tokenizer: str) -> str:
    """Returns `tokens`, with brackets and quotes spelt as GLGE's references already are."""
    for character, entity in _ENTITIES.items():
        text = text.replace(entity, character)
    spelt = []
    open_quotes: set[str] = set()
    for token in tokens(text, tokenizer).split():
        if token in _QUOTES:
            opening, closing = _QUOTES[token]
            token = closing if opening in open_quotes else opening
        for opening, closing in _QUOTES.values():
            if token == opening:
                open_quotes.add(opening)
            elif token == closing:
                open_quotes.discard(opening)
        spelt.append(_TREEBANK.get(token) or _ENTITIES.get(token, token))
    return " ".join(spelt)


@functools.cache
def _sacrebleu(name: str) -> Callable[[str], str]:
    from sacrebleu.metrics import BLEU

    return BLEU(tokenize=name).tokenizer


@functools.cache
def _rouge_tokenizer() -> Any:
    from rouge_score.tokenizers import DefaultTokenizer

    return DefaultTokenizer(use_stemmer=True)
