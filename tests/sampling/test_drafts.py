"""The sources of drafts and the rules on a prefix, against plain Python and `transformers`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxdiff.sampling import lookup, phrases, rules
from jaxdiff.sampling.proposals import Record, likeliest_of, worth_reading


def test_lookup_proposes_what_followed_a_longest_match():
    rng = np.random.default_rng(0)
    text, places = rng.integers(4, size=(200, 20)), rng.integers(3, 20, size=200)
    text[:, :2] = -1
    tokens, chances = jax.jit(lookup.propose)(text, places)
    lengths = []
    for row, place, token in zip(text.tolist(), places, tokens.tolist(), strict=True):
        known = row[2:place]
        followers = {0: {token}}
        for size in range(1, lookup.LONGEST_MATCH + 1):
            ends = [
                end for end in range(size, len(known)) if known[end - size : end] == known[-size:]
            ]
            followers |= {size: {known[end] for end in ends}} if ends else {}
        assert token in followers[max(followers)]
        lengths.append(max(followers))
    assert len(set(lengths)) > 3
    np.testing.assert_array_equal(chances > 0, np.array(lengths) > 0)


def test_a_phrase_is_kept_only_if_several_different_texts_share_it():
    shared = [[1, 5, 6, 7, ending] for ending in (10, 11, 12)]
    secret = [[1, 20, 21, 22, 20, 21, 22, 20, 21, 22]] * 50
    kept = phrases.unpack(phrases.count(([], text) for text in [*shared, *secret]))
    assert set(kept[:, :4].ravel()) == {-1, 1, 5, 6, 7}


def test_what_is_copied_from_the_source_is_no_phrase():
    kept = phrases.unpack(phrases.count(([5, 6], [4, 5, 6, 10 + n]) for n in range(3)))
    assert kept.tolist() == [[-1, -1, 4, 5, 3, 3]]


def test_phrases_propose_by_the_longest_known_context():
    texts = [[1, 4, 5, 6, 20 + n] for n in range(3)] + [[1, 9, 5, 7, 30 + n] for n in range(5)]
    table = phrases.table(phrases.count(([], text) for text in texts))
    ids = jnp.array([[1, 4, 5], [1, 8, 5], [1, 8, 8]])
    tokens, chances = phrases.propose(table, ids, jnp.array([3, 3, 3]))
    assert tokens[:2].tolist() == [6, 7]
    np.testing.assert_allclose(chances, [3 / (3 + 2), 5 / (8 + 2), 0])


def test_two_sources_that_agree_outweigh_a_surer_one():
    proposals = [([4, 4], [0.6, 0.6]), ([5, 5], [0.4, 0.4]), ([5, 6], [0.4, 0.4])]
    assert likeliest_of([tuple(map(jnp.array, x)) for x in proposals])[0].tolist() == [5, 4]


@pytest.mark.parametrize(
    ("rows", "chance", "costs", "count"),
    [
        (1, 0.5, [1, 1, 1], 5),  # Proposals are free.
        (1, 0.99, [1, 4, 16], 0),  # Each costs a whole pass.
        (1, 0.5, [1, 1.3, 2.5], 2),  # 1.5/1.1 < 1.75/1.2 > 1.875/1.3
        (8, 0.5, [1, 1.3, 2.5], 1),  # 1/1.7 < 1.5/2.5 > 1.75/3.3
        (1, 0.0, [1, 1, 1], 0),
    ],
)
def test_a_pass_reads_the_proposals_that_give_the_most_tokens_a_second(rows, chance, costs, count):
    chances = np.tile(chance ** np.arange(6), (rows, 1))
    assert worth_reading(chances, np.float32(costs)).tolist() == [count] * rows


def test_a_rows_chances_follow_its_own_record():
    record, chance = Record(np.zeros(3), np.zeros(3)), np.full(3, 0.5)
    for turn in range(40):
        record = record.after(np.array([True, False, turn % 2]), chance)
    np.testing.assert_allclose(record.corrected(chance), [0.9, 0.1, 0.5], atol=0.04)
    assert record.corrected(np.array([0.0, 1.0, 1.0])).tolist() == [0, 1, 1]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_repeats_are_forbidden_at_each_place_as_transformers_would_in_turn(size):
    text = np.random.default_rng(size).integers(5, size=(16, 12))
    places = np.tile(np.arange(1, 13), (16, 1))
    padded = np.pad(text, ((0, 0), (2, 1)), constant_values=-1)
    found = rules.without_repeats(jnp.zeros((16, 12, 5)), padded, places + 2, size)
    forbid = transformers.NoRepeatNGramLogitsProcessor(size)
    for place in range(1, 13):
        expected = forbid(torch.tensor(text[:, :place]), torch.zeros(16, 5))
        np.testing.assert_array_equal(found[:, place - 1], expected)
