import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from helpers import keys_for, optimised_jit, tokens_of

from jaxdiff.ops import vocabulary_head
from jaxdiff.ops.ctc import ctc_loss
from jaxdiff.ops.dropout import Dropout
from jaxdiff.ops.skipping import argmax_where, choose_where
from jaxdiff.sampling.token_choice import TokenChoice, keep_largest
from jaxdiff.types import Head


@pytest.fixture(autouse=True)
def chunks_even_for_few_positions(monkeypatch):
    monkeypatch.setattr(vocabulary_head, "SMALL_LOGITS", 0)


def inputs(size, rows=3, length=7):
    rng = np.random.default_rng(size)
    hidden, table, bias = (
        jnp.asarray(rng.normal(size=shape)) for shape in ((rows, length, 8), (size, 8), size)
    )
    return hidden, Head(table, bias), jnp.asarray(rng.integers(size, size=(rows, length)))


def in_torch(hidden, head):
    leaves = [
        torch.tensor(np.array(x), dtype=torch.float64, requires_grad=True)
        for x in (hidden, head.table, head.bias)
    ]
    return leaves, leaves[0] @ leaves[1].T + leaves[2]


def assert_same_gradients(ours, leaves):
    for gradient, leaf in zip(jax.tree.leaves(ours), leaves, strict=True):
        np.testing.assert_allclose(gradient, leaf.grad, atol=1e-4)


@pytest.mark.parametrize("size", [11, 4097, 12288])
def test_cross_entropy_and_argmax_match_pytorch(size):
    hidden, head, ids = inputs(size)
    leaves, logits = in_torch(hidden, head)
    expected = torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), torch.tensor(np.array(ids)).long(), reduction="none"
    )
    (expected * torch.arange(7)).sum().backward()
    np.testing.assert_allclose(
        vocabulary_head.cross_entropy(hidden, head, ids), expected.detach(), atol=1e-4
    )
    weighted = jax.grad(
        lambda *x: (vocabulary_head.cross_entropy(*x, ids) * jnp.arange(7)).sum(), (0, 1)
    )
    assert_same_gradients(jax.jit(weighted)(hidden, head), leaves)
    np.testing.assert_array_equal(vocabulary_head.argmax(hidden, head), logits.argmax(-1))
    likeliest, normalizer = vocabulary_head.peak(hidden, head)
    np.testing.assert_array_equal(likeliest, logits.argmax(-1))
    np.testing.assert_allclose(normalizer, logits.logsumexp(-1).detach(), atol=1e-4)


def test_bfloat16_products_keep_the_gradient_of_a_frequent_token():
    (hidden, head, ids), gradients = inputs(5000, rows=1, length=3000), []
    for dtype in ("float32", "bfloat16"):
        loss = jax.grad(
            lambda head: vocabulary_head.cross_entropy(0.1 * hidden + 0.3, head, 0 * ids).sum()
        )
        gradients.append(jax.jit(loss)(Head(head.table, head.bias, dtype)).table[0])
    np.testing.assert_allclose(*gradients, rtol=0.02)


def test_no_array_spans_positions_and_vocabulary():
    hidden, head, ids = inputs(50_265)

    def everything(hidden, head):
        ctc = ctc_loss(hidden, head, tokens_of([[1, 2]] * 3, 4), blank=0)[0]
        return vocabulary_head.cross_entropy(
            hidden, head, ids
        ).sum() + ctc.sum(), vocabulary_head.argmax(hidden, head)

    program = jax.jit(jax.grad(everything, (0, 1), has_aux=True)).lower(hidden, head).as_text()
    assert set(re.findall(r"tensor<([\dx]*50265[\dx]*)x\w+>", program)) == {"50265", "50265x8"}


def test_choosing_only_where_wanted_gives_the_same_tokens():
    hidden, head, _ = inputs(2000, length=15)
    draws, expected = np.random.default_rng(0).random((3, 15)), in_torch(hidden, head)[1].argmax(-1)

    @jax.jit
    def both(wanted):
        one_by_one = choose_where(
            wanted, hidden, lambda states, _: vocabulary_head.logits(states, head).argmax(-1)
        )
        return jnp.stack([argmax_where(wanted, hidden, head), one_by_one])

    for count in range(46):
        wanted = draws < np.append(np.sort(draws, None), 1)[count]
        np.testing.assert_array_equal(
            np.array(both(wanted))[:, wanted], [expected[wanted].tolist()] * 2
        )


@pytest.mark.parametrize("size", [6, 5000])
def test_ctc_value_and_gradient_match_pytorch(size):
    rows = [[1, 2, 3], [2, 2, 1, 2], [4], [1, 1, 1, 1], [3, 3, 3, 3, 1], [], [0, 1, 0, 2, 0, 3, 0]]
    (hidden, head, _), labels, blank = inputs(size, len(rows)), tokens_of(rows, 7), size - 1
    leaves, logits = in_torch(hidden, head)
    expected = torch.nn.CTCLoss(blank, reduction="none", zero_infinity=True)(
        logits.log_softmax(-1).transpose(0, 1),
        torch.tensor(np.array(labels.ids)),
        [7] * len(rows),
        list(map(len, rows)),
    )
    expected.sum().backward()
    loss, fits = jax.jit(ctc_loss)(hidden, head, labels, blank)
    np.testing.assert_allclose(loss, expected.detach(), rtol=1e-5)
    assert fits.tolist() == [True, True, True, True, False, True, True]
    assert_same_gradients(
        jax.jit(jax.grad(lambda *x: ctc_loss(*x, labels, blank)[0].sum(), (0, 1)))(hidden, head),
        leaves,
    )


def test_ctc_leaves_out_a_a_b_on_three_frames():
    hidden, head, _ = inputs(5, rows=2, length=3)
    loss, fits = ctc_loss(hidden, head, tokens_of([[1, 1, 2], [1, 2, 1]], 3), blank=4)
    assert fits.tolist() == [False, True]
    assert loss[0] == 0 < loss[1]


def test_dropout_is_unbiased_independent_and_blind_to_padding():
    drop, ones = Dropout(keys_for(40)), jnp.ones((40, 50, 60))
    first, second = np.array(drop(ones, 0.25)), np.array(drop(ones, 0.25))
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.005)
    for other in (second, *(np.roll(first, 1, axis) for axis in range(3))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(
        Dropout(keys_for(3))(jnp.ones((3, 7, 9)), 0.25), first[:3, :7, :9]
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_fifty_thousand_rare_tokens_keep_their_mass(dtype):
    logits = jnp.full((1, 50_001), -11.0, dtype).at[0, 0].set(0)
    draw = optimised_jit(
        lambda keys: jax.lax.map(lambda key: TokenChoice().draw(key[None], logits), keys)
    )
    tail = 50_000 * np.exp(-11)
    assert (draw(keys_for(600)) > 0).mean() == pytest.approx(tail / (1 + tail), abs=0.06)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        ({"top_k": 3}, [0.15, 0.5, 0, 0.3]),
        ({"top_p": 0.6}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_token_options_give_their_distributions(options, expected):
    logits = jnp.tile(jnp.log(jnp.array([0.15, 0.5, 0.05, 0.3])), (20_000, 1))
    shares = (
        np.bincount(jax.jit(TokenChoice(**options).draw)(keys_for(20_000), logits), minlength=4)
        / 20_000
    )
    np.testing.assert_allclose(shares, np.array(expected) / sum(expected), atol=0.012)


@pytest.mark.parametrize("seed", range(3))
def test_cut_offs_keep_the_tokens_that_transformers_keeps(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(rng.choice([-30, 0, 30]), 3, (6, 500)).astype(np.float32)
    counts, masses = rng.integers(1, 500, 6), rng.uniform(0.05, 0.99, 6)
    tied = logits.round(1) + 0.0  # which turns −0 into 0
    by_count = keep_largest(jnp.array(tied), jnp.ones_like(tied), counts[:, None])
    by_mass = keep_largest(jnp.array(logits), jax.nn.softmax(logits), masses[:, None])
    for row, (count, mass) in enumerate(zip(counts, masses, strict=True)):
        expected = transformers.TopKLogitsWarper(int(count))(None, torch.tensor(tied[[row]]))
        np.testing.assert_array_equal(by_count[row], expected[0])
        expected = transformers.TopPLogitsWarper(mass)(None, torch.tensor(logits[[row]]))
        np.testing.assert_array_equal(by_mass[row], expected[0])


@pytest.mark.parametrize("size", [300, 5000, 128 * 50])
def test_top_k_equals_a_stable_sort_among_ties_and_forbidden_tokens(size):
    scores = np.random.default_rng(0).integers(0, size // 3, (6, size)).astype(np.float32)
    scores[0] = 1
    scores[1, :-3] = -np.inf
    values, places = vocabulary_head.top_k(jnp.asarray(scores), 8)
    expected = np.argsort(-scores, axis=1, kind="stable")[:, :8]
    np.testing.assert_array_equal(places, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, expected, axis=1))
