"""`sampler=confidence` for insertion, and the guard on given words."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Stub, empty_prompt, keys_for, random_stub, rows_of, to_the_end, tokens_of

from jaxdiff.data import infilling
from jaxdiff.data.tokenizer import Tokenizer, learn_backend, read_backend
from jaxdiff.methods import METHODS
from jaxdiff.sampling import insertion_confidence
from jaxdiff.sampling.base import Conditioned
from jaxdiff.storage import hub
from jaxdiff.types import Task, Vocabulary, Words

SIZE = 40
TASK = Task(Vocabulary(SIZE, 0, 1, 2, mask=3), room=30, longest_target=30, mean_target=10.0)


def run(method, net, prompt, task=TASK, words=None, **options):
    def sample(prompt, keys):
        model = Conditioned(method, task, net, prompt, net.encode(prompt.source), words)
        return to_the_end(method.options(**options).bind(model), keys)

    return jax.jit(sample)(prompt, keys_for(len(prompt.expected)))


def prompt_of(given, open_gaps, rows=16, room=30, expected=0.0):
    return empty_prompt(rows, room)._replace(
        given=tokens_of([given] * rows, room),
        open_gaps=jnp.tile(np.isin(np.arange(room + 1), open_gaps), (rows, 1)),
        expected=jnp.full(rows, expected),
    )


def wanting(wanted):
    """Lacks each of these tokens once, and does not know in which gap."""
    is_wanted = np.isin(np.arange(SIZE), wanted)

    def function(tokens, time):
        lacks = is_wanted & ~(tokens.ids[..., None] == jnp.arange(SIZE)).any(axis=1)
        each = jnp.log(lacks.sum(axis=1) / tokens.length + 1e-30)
        outputs = jnp.concatenate([50.0 * lacks, each[:, None]], axis=1)
        return jnp.repeat(outputs[:, None], tokens.ids.shape[1], axis=1)

    return Stub(function, SIZE)


def test_surest_equals_a_walk_down_the_ranking():
    rng = np.random.default_rng(0)
    scores, ids = rng.normal(size=(200, 9)), rng.integers(4, size=(200, 9))
    eligible, count = rng.random((200, 9)) < 0.7, rng.integers(1, 6, 200)
    chosen = insertion_confidence.surest(*map(jnp.asarray, (scores, ids, eligible, count)))
    for row in range(200):
        gap_of = {}
        for gap in np.argsort(-scores[row]):
            if eligible[row, gap] and len(gap_of) < count[row]:
                gap_of.setdefault(ids[row, gap], gap)
        assert np.flatnonzero(chosen[row]).tolist() == sorted(gap_of.values())


@pytest.mark.parametrize(
    ("name", "sampler", "doubles"),
    [("dilm_m", "paper", True), ("dilm_m", "confidence", False), ("dilm_s", "confidence", False)],
)
def test_gaps_that_want_one_word_get_it_once(name, sampler, doubles):
    prompt = prompt_of([30, 31, 32, 33], range(5), rows=64)
    output = run(METHODS[name](), wanting(range(4, 10)), prompt, steps=4, sampler=sampler).output
    assert any(len(set(row)) < len(row) for row in rows_of(output.tokens)) == doubles
    if not doubles:
        assert (output.unfinished == (output.tokens.length < 10)).all()
        assert output.tokens.length.min() >= 8


def test_it_stops_when_nothing_is_missing_and_leaves_closed_gaps():
    sampled = run(
        METHODS["dilm_m"](), wanting([4, 5, 6]), prompt_of([30, 31], [1]), sampler="confidence"
    )
    assert all(
        (row[0], *sorted(row[1:-1]), row[-1]) == (30, 4, 5, 6, 31)
        for row in rows_of(sampled.output.tokens)
    )
    assert (sampled.passes == 4).all()
    assert not sampled.output.unfinished.any()


@pytest.mark.parametrize("sampler", ["paper", "confidence"])
def test_a_model_that_chooses_lengths_still_adds_the_tokens_asked_for(sampler):
    method = METHODS["dilm_m"](gap_slots=True, infill_probability=0.5)
    prompt = prompt_of([30, 31], [1], expected=9.0)
    output = run(method, random_stub(SIZE), prompt, steps=200, sampler=sampler).output
    assert np.mean(output.tokens.length.tolist()) == pytest.approx(
        11, abs=0.3 * (sampler == "paper")
    )


@pytest.mark.parametrize(
    ("penalties", "expected"),
    [
        ({}, 4),
        ({"neighbour_penalty": 9}, 5),
        ({"repeat_penalty": 9}, 6),
        ({"repeat_penalty": 1}, 4),
    ],
)
def test_a_penalty_lowers_the_words_that_it_names_by_so_many_nats(penalties, expected):
    outputs = np.zeros(SIZE + 1)
    outputs[4:7] = 16, 14, 12
    net = Stub(lambda tokens, _: jnp.tile(outputs, (*tokens.ids.shape, 1)), SIZE)
    prompt = prompt_of([5, 30, 4], [3], expected=1.0)
    sampled = run(METHODS["dilm_m"](), net, prompt, sampler="confidence", greedy=True, **penalties)
    assert set(rows_of(sampled.output.tokens)) == {(5, 30, 4, expected)}


def test_reading_each_row_at_its_own_width_changes_no_token(monkeypatch):
    method = METHODS["dilm_m"](gap_slots=True, infill_probability=0.5)
    arguments = method, random_stub(SIZE), prompt_of([30, 31, 32], [0, 2])
    narrow = rows_of(run(*arguments, steps=12, sampler="confidence").output.tokens)
    assert max(map(len, narrow)) > 12
    monkeypatch.setattr(insertion_confidence, "can_skip", lambda: False)
    assert rows_of(run(*arguments, steps=12, sampler="confidence").output.tokens) == narrow


@pytest.mark.parametrize(
    ("name", "sampler"),
    [("dilm_m", "paper"), ("dilm_m", "confidence"), ("dilm_s", "jumps"), ("ilm", None)],
)
def test_nothing_that_is_added_changes_a_given_word(name, sampler):
    tokenizer = Tokenizer(learn_backend("bpe", ["a cat , a mat . 3"], 300))
    task = Task(tokenizer.vocabulary, 30, 30, 20.0)
    size = tokenizer.vocabulary.size
    favourites = np.concatenate(tokenizer.encode_continuations([" a", "s", ".", "5", "-"]))
    outputs = np.append(20.0 * np.isin(np.arange(size), favourites), 0.0)
    net = Stub(lambda tokens, _: jnp.tile(outputs, (*tokens.ids.shape, 1)), size)
    keywords = ["cat", "3"]
    prompt = prompt_of(*infilling.encode_draft(tokenizer, keywords, ""), expected=8.0)
    ends = np.tile(np.isin(np.arange(31), infilling.word_ends(tokenizer, keywords)), (16, 1))
    options = {"steps": 12} | ({"sampler": sampler} if sampler else {})

    def whole(words):
        rows = rows_of(run(METHODS[name](), net, prompt, task, words, **options).output.tokens)
        texts = [infilling.completed(tokenizer, keywords, list(row)) for row in rows]
        return [bool(re.search(r"(^| )cat\.* (.* )?3\.*( |$)", text)) for text in texts]

    assert all(whole(Words(ends, *infilling.token_kinds(tokenizer))))
    assert not all(whole(None))


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", "google-bert/bert-base-uncased"])
def test_the_words_of_published_tokenizers(name):
    tokenizer = Tokenizer(read_backend(hub.fetch(name, hub.TOKENIZER_FILES)))
    _, joins, spelling = infilling.token_kinds(tokenizer)
    [[first, *rest], [comma]] = tokenizer.encode_continuations([" snowboarders", ","])
    assert rest
    assert joins[rest].all()
    assert not joins[[first, comma]].any()
    the = np.concatenate(tokenizer.encode_continuations([" the", " The", "The", " they"]))
    assert (spelling[the] == spelling[the[0]]).tolist() == [True, True, True, False]
    assert infilling.word_ends(tokenizer, "___ the ___ cat un___ f(___)") == [1]

    keywords = ["NASA", "Zürich"]
    given, _ = infilling.encode_draft(tokenizer, keywords, "")
    assert infilling.completed(tokenizer, keywords, [*given, comma]) == "NASA Zürich,"
