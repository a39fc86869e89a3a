"""What `edit` knows of words: each token's letters and respellings, and a table of common edits."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require
from jaxdiff.types import Lexicon
from jaxdiff.utils import memo

Word = tuple[int, ...]

FEWEST_ROWS = 20  # that must need an entry, so that an export spells out no rare training text
_WORD_TOKENS = 8
_RESPELLING_TOKENS = 3
_TOKEN_BYTES = 20
_BLANK = -1


def lexicon_of(tokenizer: Tokenizer, table: Sequence[Sequence[int]], size: int) -> Lexicon | None:
    """Returns the lexicon with this table, padded to `size` entries, or None if that is 0."""
    if not size:
        return None
    tokens = range(tokenizer.vocabulary.size)
    require(
        len(table) <= size
        and all(len(word) <= _WORD_TOKENS and all(x in tokens for x in word) for word in table),
        "The table of edits does not fit method.table_size or the tokenizer.",
    )
    entries = _padded([*table, *[()] * (size - len(table))], _WORD_TOKENS)
    arrays = *_of_tokens(tokenizer), entries
    return Lexicon(hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest(), *arrays)


def planned_lexicon(vocabulary: int, size: int) -> Lexicon | None:
    """Returns a lexicon of the right shapes, for a plan, which has no tokenizer and no data."""
    if not size:
        return None
    letters = np.ones((vocabulary, _TOKEN_BYTES), np.uint8)
    flags = np.ones(vocabulary, bool)
    respellings = np.zeros((4, vocabulary, _RESPELLING_TOKENS), np.int32)
    return Lexicon("", letters, flags, flags, respellings, np.zeros((size, _WORD_TOKENS), np.int32))


def table_of(lexicon: Lexicon | None) -> list[list[int]]:
    """Returns the tokens of each entry, as workdirs and exports store them."""
    if not lexicon:
        return []
    return [row[row != _BLANK].tolist() for row in lexicon.table if row[0] != _BLANK]


def learned_table(
    tokenizer: Tokenizer, pairs: Iterable[tuple[Sequence[int], Sequence[int]]], size: int
) -> list[Word]:
    """Returns the `size` words that the most targets have more of than their sources.

    Case and spaces do not count, since a change mends those. A target that is repeated counts once.
    """
    texts = tokenizer.continuations()
    _, begins_with_letter, ends_with_letter, _ = _of_tokens(tokenizer)

    def words(ids: Sequence[int]) -> list[Word]:
        found: list[Word] = []
        for token in ids:
            goes_on = found and begins_with_letter[token] and ends_with_letter[found[-1][-1]]
            found.append((*found.pop(), token) if goes_on else (token,))
        return found

    @functools.cache
    def plain(word: Word) -> str:
        return "".join(texts[token] for token in word).strip().lower()

    rows: Counter[Word] = Counter()
    for target, source in {tuple(target): source for source, target in pairs}.items():
        own = words(target)
        new = Counter(map(plain, own)) - Counter(map(plain, words(source)))
        rows.update(x for x in dict.fromkeys(own) if plain(x) in new and len(x) <= _WORD_TOKENS)
    return [word for word, count in rows.most_common(size) if count >= FEWEST_ROWS]


@functools.lru_cache(maxsize=4)
def _of_tokens(tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """Returns the arrays of a Lexicon that depend on the tokenizer alone, which take seconds."""
    key = f"lexicon {tokenizer.vocabulary} {tokenizer.to_json()}"
    compute = functools.partial(_described_tokens, tokenizer)
    return memo.kept(key, compute) if memo.is_on() else compute()


def _described_tokens(tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    texts = tokenizer.continuations()
    # A part of a character, or a long token, gets bytes that no text has.
    letters = [
        text.encode()
        if 0 < len(text.encode()) <= _TOKEN_BYTES and not {"\ufffd", "\0"} & set(text)
        else b"\xff%d\xff" % token
        for token, text in enumerate(texts)
    ]
    return (
        np.array(letters, f"S{_TOKEN_BYTES}").view(np.uint8).reshape(len(texts), -1),
        np.array([_is_letter(text[:1]) for text in texts]),
        np.array([_is_letter(text[-1:]) for text in texts]),
        _respellings(tokenizer, texts),
    )


def _respellings(tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """Returns `Lexicon.respellings`. A token that cannot be so respelt in a few tokens stays."""
    ways = _with_capital, str.upper, str.lower, _with_other_space
    control = tokenizer.vocabulary.control
    spelling = {text: [token] for token, text in enumerate(texts) if token not in control}
    missing = list({way(text) for way in ways for text in texts} - spelling.keys())
    for text, ids in zip(missing, tokenizer.encode_continuations(missing), strict=True):
        if 0 < len(ids) <= _RESPELLING_TOKENS and "".join(texts[x] for x in ids) == text:
            spelling[text] = ids
    rows = [
        [token] if "\ufffd" in text else spelling.get(way(text), [token])
        for way in ways
        for token, text in enumerate(texts)
    ]
    return _padded(rows, _RESPELLING_TOKENS).reshape(len(ways), len(texts), -1)


def _with_capital(text: str) -> str:
    first = text.startswith(" ") + 1
    return text[:first].upper() + text[first:]


def _with_other_space(text: str) -> str:
    return text[1:] if text.startswith(" ") else " " + text


def _is_letter(character: str) -> bool:
    """Scripts without case often have no spaces either, so there each token is a word."""
    return character.isdigit() or character.lower() != character.upper()


def _padded(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    blanks = [_BLANK] * width
    return np.array([[*row, *blanks[len(row) :]] for row in rows], np.int32)
