"""The jumps of `edit` as whole words, each of which is a few tokens.

A new word is of one of these kinds, in this order:

- an open token, which is any one of the vocabulary;
- one of seven changes that keep the old word's letters: a capital, upper case or lower case, and
  with each of those or alone, a space before it that comes or goes;
- an entry of the table that was learned from the training pairs.

Without a `Lexicon`, each token is a word, and every new word is an open token.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt8, UInt32

from jaxdiff.diffusion.alignment import BLANK, Alignment
from jaxdiff.types import CHANGES, Lexicon, Tokens
from jaxdiff.utils import token_rows

Flags = Bool[Array, "batch length"]
Word = Int[Array, "*words pieces"]  # Its tokens come first, and then blanks.

OPEN = 0
FIRST_ENTRY = 1 + CHANGES
_HASH_BASE = 0x9E3779B1


def pieces_of(lexicon: Lexicon | None) -> int:
    """Returns the most tokens that a word has."""
    return lexicon.table.shape[1] if lexicon else 1


def size(words: Word) -> Int[Array, "*words"]:
    """Returns each word's number of tokens."""
    return (words != BLANK).sum(axis=-1)


def of_one_token(ids: Int[Array, "*words"], pieces: int) -> Word:
    """Returns the words that these tokens are on their own."""
    return jnp.where(jnp.arange(pieces) == 0, ids[..., None], BLANK)


def continuations(lexicon: Lexicon | None, tokens: Tokens) -> Flags:
    """Returns the tokens that go on with a word. One that has too many tokens is several words."""
    if not lexicon:
        return jnp.zeros(tokens.ids.shape, bool)
    begins_with_letter = _rows(lexicon.begins_with_letter, tokens.ids)
    follows_letter = jnp.pad(_rows(lexicon.ends_with_letter, tokens.ids)[:, :-1], ((0, 0), (1, 0)))
    joins = begins_with_letter & follows_letter & token_rows.in_use(tokens)
    return (jnp.arange(joins.shape[1]) - first_tokens(joins)) % pieces_of(lexicon) > 0


def first_tokens(continues: Flags) -> Int[Array, "batch length"]:
    """Returns for each token the place at which its word begins."""
    return jax.lax.cummax(jnp.where(continues, 0, jnp.arange(continues.shape[1])), axis=1)


def words_at(tokens: Tokens, continues: Flags, pieces: int) -> Word:
    """Returns the word that begins at each token, or blanks if none does."""
    batch, length = continues.shape
    places = jnp.arange(length)[:, None] + jnp.arange(pieces)
    is_own = first_tokens(continues)[:, places] == places[:, :1]
    is_own &= places < tokens.length.reshape(batch, 1, 1)
    return jnp.where(is_own, tokens.ids[:, places], BLANK)


def spelt(words: Word, width: int, pad: int) -> tuple[Tokens, Flags]:
    """Returns the tokens of each row of words, and which of them go on with a word."""
    ids = jax.lax.collapse(words, 1)
    ids = jnp.pad(ids, ((0, 0), (0, max(width - ids.shape[1], 0))), constant_values=BLANK)
    continues = jnp.broadcast_to(jnp.arange(ids.shape[1]) % words.shape[2] > 0, ids.shape)
    tokens = token_rows.trim(token_rows.compact(ids, ids != BLANK, pad), width)
    return tokens, token_rows.compact(continues, ids != BLANK, False).ids[:, :width]


def changed(lexicon: Lexicon, words: Word, change: Int[Array, "*#words"]) -> Word:
    """Returns the words after a change, or as they are if they would have too many tokens.

    `change` is the case, which is 0 to keep it or else 1 + its row of `Lexicon.respellings`, plus 4
    if the space before the word comes or goes. Each token is respelt on its own.
    """
    pieces = words.shape[-1]
    is_first = jnp.arange(pieces) == 0
    case = change[..., None] % 4
    case = jnp.where((case == 1) & ~is_first, 0, case)  # Only the first token takes a capital.
    result = _respelt(lexicon, words, case)
    result = _respelt(lexicon, result, 4 * ((change[..., None] >= 4) & is_first))
    return jnp.where(size(result)[..., None] > 0, result, words)


def new_word(lexicon: Lexicon, old: Word, kind: Int[Array, "*words"], token: Array) -> Word:
    """Returns the word that a jump of this kind writes for `old`. An open one writes `token`."""
    entry = _rows(lexicon.table, kind - FIRST_ENTRY)
    word = jnp.where((kind >= FIRST_ENTRY)[..., None], entry, changed(lexicon, old, kind))
    return jnp.where((kind == OPEN)[..., None], of_one_token(token, old.shape[-1]), word)


def hashes(lexicon: Lexicon, words: Word) -> UInt32[Array, "*words"]:
    """Returns a hash of each word's text, which is the same however that is cut into tokens."""
    bytes_at_most = words.shape[-1] * lexicon.letters.shape[1]
    powers = np.cumprod(np.full(bytes_at_most, _HASH_BASE, np.uint32), dtype=np.uint32)
    of_tokens = lexicon.letters @ powers[: lexicon.letters.shape[1]]
    lengths = _rows((lexicon.letters > 0).sum(axis=1), words)
    offsets = lengths @ np.triu(np.ones((words.shape[-1],) * 2, np.int32), 1)
    return jnp.where(words != BLANK, _rows(of_tokens, words) * _rows(powers, offsets), 0).sum(-1)


def hashes_of_changes(lexicon: Lexicon, words: Word) -> UInt32[Array, "*words changes"]:
    """Returns the hash of each word as it is, and then after each of the changes."""
    every = jnp.broadcast_to(words[..., None, :], (*words.shape[:-1], FIRST_ENTRY, words.shape[-1]))
    return hashes(lexicon, changed(lexicon, every, jnp.arange(FIRST_ENTRY)))


def are_near(
    lexicon: Lexicon, words: Word, tokens: Int[np.ndarray, "tokens"]
) -> Bool[Array, "*words tokens"]:
    """Returns for each word which of the `tokens` one slip would turn into it.

    A slip is a letter that is wrong, missing or added, or two neighbours that are swapped. So one
    letter, or the same two, lie between the start and the end that both share.
    """
    of_tokens = lexicon.letters.take(tokens, axis=0, mode="clip")
    width = of_tokens.shape[1]
    letters = jnp.where((words != BLANK)[..., None], _rows(lexicon.letters, words), 0)
    of_words = _packed(jax.lax.collapse(letters, letters.ndim - 2), width + 1, 0)[..., None, :]
    token_length = (of_tokens > 0).sum(axis=1)
    word_length = (of_words > 0).sum(axis=-1)

    def shared_start(first: Array, second: np.ndarray) -> UInt8[Array, "*words tokens"]:
        def extend(count: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            return jnp.where(pair[0] == pair[1], count + 1, 0), None

        zeros = jnp.zeros((*words.shape[:-1], len(tokens)), jnp.uint8)
        pairs = jnp.moveaxis(first[..., :width], -1, 0), jnp.asarray(second.T)
        return jax.lax.scan(extend, zeros, pairs, reverse=True)[0]

    def checksum(text: Any) -> Any:
        """Returns Σ x + Σ x² in separate bits, which tells any two letters from any other two."""
        codes = text.astype(np.uint32)
        return (codes * (codes + 2**20)).sum(axis=-1, dtype=np.uint32)

    # Each text backwards, with its padding still at the end.
    token_places = (token_length[:, None] - 1 - np.arange(width)) % width
    word_places = (word_length[..., None] - 1 - jnp.arange(width)) % (width + 1)
    shared_end = shared_start(
        jnp.take_along_axis(of_words, word_places, -1),
        np.take_along_axis(of_tokens, token_places, 1),
    )
    shared = shared_start(of_words, of_tokens) + shared_end
    shared = jnp.minimum(shared, jnp.minimum(word_length, token_length))
    between = jnp.maximum(word_length, token_length) - shared
    is_swap = (between == 2) & (checksum(of_words) == checksum(of_tokens))
    return (word_length > 0) & ((between == 1) | is_swap)


def as_jumps(
    lexicon: Lexicon | None, path: Alignment
) -> tuple[Alignment, Int[Array, "batch columns"]]:
    """Returns a path of words in which each column is one jump or none, and the jumps' kinds.

    A jump is of the first kind that writes its word: a change, an entry, or else an open token.
    A word of several tokens that only open tokens can write gets a column for each of them.
    """
    if not lexicon:
        return path, jnp.full(path.end.shape[:2], OPEN)
    start, end = path
    is_change = hashes_of_changes(lexicon, start) == hashes(lexicon, end)[..., None]
    is_change &= (size(start) > 0)[..., None]
    is_entry = (end[:, :, None] == lexicon.table).all(axis=3) & (size(end) > 0)[..., None]
    # A slip is mended by an open token, so that one rule serves for common words and rare ones.
    is_slip = are_near(lexicon, start, lexicon.table[:, 0]) & (size(end) == 1)[..., None]
    is_entry &= ~is_slip
    writes = jnp.concatenate([is_change, is_entry], axis=2)
    kinds = writes.argmax(axis=2)  # Where the word stays that is 0 too, and is never read.
    # A change has tokens of its own, which may spell the target's word otherwise.
    end = jnp.where(is_change.any(axis=2, keepdims=True), changed(lexicon, start, kinds), end)

    is_in_pieces = ~writes.any(axis=2) & (size(end) > 1)
    counts = jnp.where(is_in_pieces, size(end), 1)
    stops = jnp.cumsum(counts, axis=1)
    columns = jnp.arange(stops.shape[1])
    origin = (stops[:, None] <= columns[:, None]).sum(axis=2)
    piece = (columns - token_rows.take(stops - counts, origin))[..., None]
    start, end, kinds, is_in_pieces = (
        token_rows.take(x, origin) for x in (start, end, kinds, is_in_pieces)
    )
    token = jnp.take_along_axis(end, piece, axis=2)[..., 0]
    end = jnp.where(is_in_pieces[..., None], of_one_token(token, end.shape[2]), end)
    return Alignment(jnp.where(piece == 0, start, BLANK), end), kinds


def _respelt(lexicon: Lexicon, words: Word, how: Int[Array, "*#words pieces"]) -> Word:
    """Returns the words with each token respelt as `how` says, or blanks if too long."""
    respellings = jnp.asarray(lexicon.respellings)
    kept = of_one_token(words, respellings.shape[2])
    is_kept = (how == 0) | (words == BLANK)
    ids = jnp.where(is_kept[..., None], kept, respellings[how - 1, words])
    ids = jax.lax.collapse(ids, ids.ndim - 2)
    pieces = words.shape[-1]
    return jnp.where(size(ids)[..., None] <= pieces, _packed(ids, pieces, BLANK), BLANK)


def _packed(values: Array, width: int, blank: int) -> Array:
    """Returns the first `width` values along the last axis that are not `blank`."""
    counts = jnp.cumsum(values != blank, axis=-1)
    places = (counts[..., None, :] <= jnp.arange(width)[:, None]).sum(axis=-1)
    return jnp.take_along_axis(values, places, axis=-1, mode="fill", fill_value=blank)


def _rows(table: np.ndarray, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0, mode="clip")
