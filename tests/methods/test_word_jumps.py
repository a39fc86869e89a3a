"""Jumps that are words, against Python's own strings and an enumeration of the chain."""

import itertools
import random
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import Stub, empty_prompt, keys_for, rows_of, sample, tokens_of
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from jaxdiff.data.lexicon import FEWEST_ROWS, learned_table, lexicon_of
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.diffusion import word_jumps
from jaxdiff.diffusion.edits import EditedText
from jaxdiff.diffusion.word_jumps import FIRST_ENTRY, OPEN
from jaxdiff.methods.edit import Edit, aligned
from jaxdiff.sampling.likely_edits import is_a_stump
from jaxdiff.types import Batch, Task

MERGES = [
    ("Ġ", "a"),
    ("Ġa", "b"),
    ("Ġab", "c"),
    ("Ġ", "b"),
    ("Ġb", "a"),
    *itertools.product("Ġ", "cABC"),
]
NAMES = [*"ĠabcABC,", *map("".join, MERGES)]
BACKEND = Backend(models.BPE({name: number for number, name in enumerate(NAMES)}, MERGES))
BACKEND.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
BACKEND.decoder = decoders.ByteLevel()
TOKENIZER = Tokenizer(BACKEND)
VOCABULARY = TOKENIZER.vocabulary
SIZE, ROOM, TINY = VOCABULARY.size, 8, 1e-30


def ids(text):
    return TOKENIZER.encode([text])[0]


def text_of(word):
    return TOKENIZER.decode([token for token in np.ravel(word).tolist() if token >= 0])


def as_words(texts):
    return jnp.array([[*ids(text), *[-1] * (8 - len(ids(text)))] for text in texts])


LEXICON = lexicon_of(TOKENIZER, [ids(","), ids(" cc")], size=3)
TASK = Task(VOCABULARY, ROOM, ROOM, 3.0, lexicon=LEXICON)
CAPITAL, UPPER, JOIN, COMMA, CC, KINDS = 1, 2, 4, FIRST_ENTRY, FIRST_ENTRY + 1, FIRST_ENTRY + 3
SOURCE = " aba c"
# Each target's chance, and its columns by hand: the old word, the new one's tokens, and its kind.
PATHS = {
    " Aba, c": (0.3, [(" aba", " A|b|a", CAPITAL), ("", ",", COMMA), (" c", " c", None)]),
    " abc c": (0.1, [(" aba", " abc", OPEN), (" c", " c", None)]),
    " c": (0.1, [(" aba", "", None), (" c", " c", None)]),
    " ABA cc": (0.2, [(" aba", " A|B|A", UPPER), (" c", " c|c", CC)]),
    " aba C bac": (
        0.2,
        [(" aba", " ab|a", None), (" c", " C", CAPITAL), ("", " ba", OPEN), ("", "c", OPEN)],
    ),
    " aba c": (0.1, [(" aba", " ab|a", None), (" c", " c", None)]),
}


def test_a_token_that_only_begins_a_long_word_is_no_substitute_for_it():
    cases = {(" abacba", " ab"): True, (" abacba", " c"): False, (" abac", " ab"): False}
    cases |= {(" abacba", " a"): True, (" abacba", " ba"): False, (" abc", " a"): False}
    tokens = tokens_of([ids(old) for old, _ in cases], ROOM)
    text = EditedText.free(tokens, word_jumps.continuations(LEXICON, tokens))
    substitutes = jnp.repeat(as_words([new for _, new in cases])[:, None], ROOM, axis=1)
    assert is_a_stump(LEXICON, text, substitutes)[:, 0].tolist() == list(cases.values())


def test_a_change_respells_a_word_as_python_does():
    texts = [
        "".join(x) for x in itertools.product(["", " "], "abAC", ["", "b", "B"], ["", "c", "a"])
    ]
    cases = str, lambda x: x.replace(x.strip()[0], x.strip()[0].upper(), 1), str.upper, str.lower
    words = jnp.repeat(as_words(texts)[:, None], 8, axis=1)
    changed = np.array(jax.jit(word_jumps.changed, static_argnums=0)(LEXICON, words, jnp.arange(8)))
    for text, results in zip(texts, changed, strict=True):
        expected = [case(text) for case in cases]
        expected += [x[1:] if x[0] == " " else " " + x for x in expected]
        assert list(map(text_of, results)) == expected


def test_the_near_tokens_are_those_one_slip_away():
    def slips(text):
        for i, letter in itertools.product(range(len(text) + 1), " abcABC,"):
            start, end = text[:i], text[i:]
            yield from (start + letter + end, start + letter + end[1:], start + end[1:])
            yield start + end[1:2] + end[:1] + end[2:]

    texts = ["".join(x) for size in range(1, 6) for x in itertools.product(" abc", repeat=size)]
    tokens = TOKENIZER.continuations()[: len(NAMES)]
    near = jax.jit(lambda x: word_jumps.are_near(LEXICON, x, np.arange(len(NAMES))))
    for text, flags in zip(texts, np.array(near(as_words(texts))), strict=True):
        assert set(itertools.compress(tokens, flags)) == set(tokens) & set(slips(text)) - {text}


def test_a_path_spells_both_texts_and_each_of_its_jumps_writes_its_word():
    rng = random.Random(0)
    parts = [" ", " ", " ", "a", "b", "c", "A", ",", " ab", " cc"]
    sources, targets = (
        ["".join(rng.choices(parts, k=rng.randrange(11))) for _ in range(300)] for _ in "ab"
    )

    @jax.jit
    def jumps(source, target):
        path = aligned(TASK, Stub(None, SIZE).head(), source, target)
        return path, word_jumps.new_word(LEXICON, path.start, path.kinds, path.end[..., 0])

    path, written = jax.device_get(
        jumps(*(tokens_of(list(map(ids, x)), 20) for x in (sources, targets)))
    )
    assert list(map(text_of, path.start)) == sources
    assert list(map(text_of, path.end)) == targets
    is_jump = (path.start != path.end).any(axis=2) & (path.end[..., 0] >= 0)
    np.testing.assert_array_equal(written[is_jump], path.end[is_jump])
    assert {OPEN, CAPITAL, JOIN, COMMA, CC} <= set(path.kinds[is_jump])


class BestHeads(Stub):
    """The expected jumps of each state, by enumerating which columns of each path are mended."""

    def __init__(self):
        states, terms = [], []
        for chance, columns in PATHS.values():
            columns = [
                (ids(old), [ids(x)[0] for x in new.split("|") if x], kind)
                for old, new, kind in columns
            ]
            differing = [i for i, (old, new, _) in enumerate(columns) if old != new]
            for size in range(len(differing) + 1):
                for left in itertools.combinations(differing, size):
                    row = [old if i in left else new for i, (old, new, _) in enumerate(columns)]
                    jumps = np.zeros((ROOM + 6, 3, KINDS + SIZE))
                    for i in left:
                        old, new, kind = columns[i]
                        cell = jumps[sum(map(len, row[:i])) + bool(old), bool(new) + (not old)]
                        cell[kind or OPEN] += 1
                        if kind == OPEN:
                            cell[KINDS + new[0]] += 1
                    states.append([VOCABULARY.bos, *itertools.chain(*row), VOCABULARY.eos])
                    terms.append((chance, size, len(differing) - size, jumps))
        known = tokens_of(states, ROOM + 6)
        chances, left, made, jumps = map(np.array, zip(*terms, strict=True))

        def function(tokens, time):
            width, t = tokens.ids.shape[1], time[:, None]
            is_equal = (tokens.ids[:, None] == known.ids[:, :width]) | (
                np.arange(width) >= known.length[:, None]
            )
            weights = is_equal.all(axis=2) * chances * t**left * jnp.maximum(1 - t, 1e-6) ** made
            weights /= (weights.sum(axis=1, keepdims=True) + TINY) * t
            return jnp.einsum("bs,spjk->bpjk", weights, jumps[:, :width]).reshape(
                *tokens.ids.shape, -1
            )

        super().__init__(function, SIZE)

    def edits(self, hidden):
        expected = hidden.reshape(*hidden.shape[:2], 3, -1) + TINY
        kinds, tokens = jnp.log(expected[..., :KINDS]), jnp.log(expected[..., KINDS:])
        tokens = jnp.pad(tokens, ((0, 0), (0, 0), (0, 0), (0, 1)))
        counts = jnp.log(expected[..., :KINDS].sum(axis=3))
        scores = counts, 0 * counts[..., :1] - 1, kinds[:, :, 1], kinds[:, :, 2]
        return jnp.concatenate(scores, axis=2), tokens[:, :, 1], tokens[:, :, 2]


def sources(rows):
    return tokens_of([[VOCABULARY.bos, *ids(SOURCE), VOCABULARY.eos]] * rows, 5)


def test_the_exact_sampler_returns_the_distribution_of_texts():
    prompt = empty_prompt(200, ROOM)._replace(source=sources(200))
    output = sample(Edit(table_size=3), TASK, BestHeads(), 200, prompt=prompt, steps=50)
    seen = Counter(map(text_of, rows_of(output.tokens)))
    observed = np.array([seen[text] for text in PATHS])
    assert observed.sum() > 0.88 * 200  # Two edits in one step can clash.
    expected = observed.sum() * np.array([chance for chance, _ in PATHS.values()])
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


def test_the_loss_of_words_has_its_minimum_at_the_best_heads(monkeypatch):
    shares = [round(3000 * chance) for chance, _ in PATHS.values()]
    batch = Batch(
        sources(3000), tokens_of(np.repeat(np.array(list(map(ids, PATHS)), object), shares), ROOM)
    )

    def align_each_target_once(task, head, *texts):
        distinct = jax.tree.map(lambda x: x[np.cumsum(shares) - 1], texts)
        return jax.tree.map(lambda x: x.repeat(np.array(shares), 0), aligned(task, head, *distinct))

    monkeypatch.setattr("jaxdiff.methods.edit.aligned", align_each_target_once)

    def loss(offsets):
        net = BestHeads()
        best = net.edits
        net.edits = lambda hidden: (best(hidden)[0] + offsets, *best(hidden)[1:])
        method = Edit(weight_offset=0.2, table_size=3, scored_tokens=2)
        return method.loss(TASK, net, batch, keys_for(3000), 0.0).total.mean()

    value, slopes = jax.jit(jax.value_and_grad(loss))(jnp.zeros(4 + 2 * KINDS))
    assert value < 5  # A jump that the heads rule out would cost 69.
    assert abs(slopes).max() < 0.04


@pytest.mark.parametrize(("rows", "table"), [(FEWEST_ROWS, [",", " cc"]), (FEWEST_ROWS - 1, [","])])
def test_the_table_has_only_words_that_many_different_rows_need(rows, table):
    texts = [" " + "".join(x) for x in itertools.product("ab", repeat=5)]
    pairs = [
        (text + " c", text.upper() + ", c" + " cc" * (n < rows)) for n, text in enumerate(texts)
    ]
    pairs += [(" a", " a bac")] * 100
    learned = learned_table(TOKENIZER, [(ids(source), ids(target)) for source, target in pairs], 8)
    assert list(map(text_of, learned)) == table
