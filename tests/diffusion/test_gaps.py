"""Gap slots, and the drafts that training makes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import batch_of, keys_for, random_stub, rows_of, tokens_of

from jaxdiff.diffusion import gaps, noising, span_deletion
from jaxdiff.distributed import sharding
from jaxdiff.methods import dilm_m
from jaxdiff.training.microbatches import LengthBucketer, Rows
from jaxdiff.training.step import summed_loss
from jaxdiff.types import Task, Vocabulary

PAD, BOS, EOS, MASK = range(4)
TASK = Task(Vocabulary(20, PAD, BOS, EOS, MASK), room=12, longest_target=12, mean_target=6.0)
INFILLING = dilm_m.DilmM(gap_slots=True, infill_probability=0.5)
RNG = np.random.default_rng(0)
TEXTS = [list(range(4, 4 + length)) for length in RNG.integers(1, 13, 200)]


def test_a_mask_stands_in_each_gap_that_has_a_slot():
    tokens = tokens_of(TEXTS, 12)
    slots = (np.random.default_rng(1).random((200, 13)) < 0.6) & gaps.every_gap(tokens)
    inputs, places = gaps.with_slots(TASK.vocabulary, tokens, slots)
    assert (inputs.length == gaps.pass_length(tokens, slots)).all()
    for text, has_slot, read, at in zip(
        TEXTS, slots.tolist(), rows_of(inputs), places.tolist(), strict=True
    ):
        expected = [BOS]
        for gap, token in enumerate([*text, EOS]):
            if has_slot[gap]:
                assert at[gap] == len(expected)
                expected.append(MASK)
            expected.append(token)
        assert list(read) == expected


def test_a_gap_is_closed_only_between_two_given_neighbours():
    clean = tokens_of(TEXTS, 12)
    rng = np.random.default_rng(2)
    free = (rng.random((200, 12)) < 0.4) & (clean.ids > PAD)
    deleted = free & (rng.random((200, 12)) < 0.5)
    is_open = span_deletion.gaps_beside(noising.delete(clean, deleted, PAD), free).tolist()
    for text, loose, gone, flags in zip(
        TEXTS, free.tolist(), deleted.tolist(), is_open, strict=True
    ):
        edges = [-1, *(place for place in range(len(text)) if not gone[place]), len(text)]
        expected = [any(loose[max(a, 0) : b + 1]) for a, b in itertools.pairwise(edges)]
        assert flags == expected + [False] * (13 - len(expected))


def test_a_span_is_in_one_piece_and_has_the_mean_length():
    clean = tokens_of([[4] * 60] * 4000, 64)
    spans = np.asarray(span_deletion.random_spans(keys_for(4000), clean, most=1, mean_length=4.0))
    assert (np.diff(spans.astype(int), prepend=0) == 1).sum(axis=1).tolist() == [1] * 4000
    assert spans.sum(axis=1).mean() == pytest.approx(4, abs=0.2)
    assert spans[:, [0, 59]].any(axis=0).all()
    assert not spans[:, 60:].any()


def test_drafts_lose_tokens_in_open_gaps_alone_and_whole_texts_keep_their_time():
    noised = dilm_m.noise(INFILLING, TASK, tokens_of(TEXTS, 12), keys_for(200))
    assert not (noising.gap_counts(noised.deletion) * ~noised.open_gaps).any()
    is_draft = noised.time < noised.deleted_share
    assert 0.25 < is_draft.mean() < 0.5  # The spans can cover a short text.
    assert (noised.open_gaps == gaps.every_gap(noised.deletion.remaining))[~is_draft].all()


@pytest.mark.parametrize("method", [INFILLING, dilm_m.DilmM(gap_slots=True)])
def test_narrow_microbatches_give_the_same_loss(method):
    rows = Rows(batch_of(TEXTS[:32], 12), keys_for(32), jnp.ones(32, bool))

    def total(widths):
        bucketer = LengthBucketer(method, TASK, sharding.make_mesh(), 4, widths)

        def compute(_, task, rows):
            return summed_loss(method, random_stub(20), task, rows, 0.0).total

        return float(jax.jit(lambda rows: bucketer.total(compute, None, rows))(rows))

    assert total((4, 7, 11)) == pytest.approx(total(()), rel=1e-5)
