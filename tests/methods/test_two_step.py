import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Stub, batch_of, keys_for, random_stub, rows_of, sample

from jaxdiff.diffusion import schedules
from jaxdiff.methods import two_step
from jaxdiff.methods.two_step import TwoStep
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, uniform

PAD, BOS, EOS, MASK, A, B, BLANK = 0, 1, 2, 3, 4, 5, 19
OBJECTIVES = ["cross_entropy", "ctc"]


def setup(objective, room=10, **settings):
    vocabulary = Vocabulary(20, PAD, BOS, EOS, MASK, BLANK if objective == "ctc" else None)
    return TwoStep(objective, **settings), Task(vocabulary, room, room, room / 2)


def always(ids):
    return Stub(
        lambda tokens, _: (
            9 * jax.nn.one_hot(jnp.broadcast_to(jnp.array(ids), tokens.ids.shape), 21)
        ),
        20,
    )


def test_the_schedule_has_the_papers_values():
    keep = schedules.keep_probabilities(1000, 0.005)
    assert (keep[0], keep[1000], keep[1:].mean()) == pytest.approx((1, 0.08154, 0.5451), rel=2e-4)
    for timesteps, steps in ((1000, 3), (1000, 1700), (1_000_000, 99_991)):
        times = schedules.strided_time(timesteps, jnp.arange(steps), steps)
        assert times.tolist() == [timesteps - i * timesteps // steps for i in range(steps)]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("steps", [1, 7, 30])
def test_the_scan_equals_a_plain_loop(objective, steps):
    (method, task), net, ctc = setup(objective), random_stub(20), objective == "ctc"
    guess = np.full((4, 12), MASK)
    for index in range(steps):
        if index:
            t = 1000 - index * 1000 // steps
            keep = np.array(uniform(fold(keys_for(4), index - 1), 12)) < np.prod(
                1 - 0.005 * np.arange(t + 1) / 1000
            )
            guess = np.where(keep & ~(ctc & (guess == BLANK)), guess, MASK)
        logits = np.array(net.decode(None, token_rows.whole(guess)))[..., :20]
        logits[..., MASK] = -np.inf
        guess = logits.argmax(-1)
    read = (lambda row: [t for t, _ in itertools.groupby(row) if t != BLANK]) if ctc else until_end
    expected = [tuple(token for token in read(row) if token > MASK) for row in guess.tolist()]
    assert any(expected)
    assert rows_of(sample(method, task, net, steps=steps).tokens) == expected


def until_end(row):
    return itertools.takewhile(lambda token: token != EOS, row)


@pytest.mark.parametrize("steps", [1, 7, 1500])
def test_no_mask_is_left_even_if_the_network_likes_it_best(steps):
    net = Stub(
        lambda tokens, _: jnp.zeros((*tokens.ids.shape, 21)).at[..., MASK].set(9).at[..., A].set(5),
        20,
    )
    output = sample(*setup("cross_entropy", room=3), net, steps=steps)
    assert rows_of(output.tokens) == [(A,) * 5] * 4
    assert output.unfinished.all()


def test_repeats_are_merged_under_ctc_and_otherwise_only_on_request():
    assert rows_of(sample(*setup("ctc", 6), always([BOS, A, A, BLANK, A, B, EOS, BLANK])).tokens)[
        0
    ] == (A, A, B)
    net = always([BOS, B, A, A, A, EOS, B, PAD])
    assert rows_of(sample(*setup("cross_entropy", 6), net).tokens)[0] == (B, A, A, A)
    assert rows_of(sample(*setup("cross_entropy", 6), net, merge_repeats=True).tokens)[0] == (B, A)


def decoder_inputs(objective="cross_entropy", predicted=B, progress=1.0, **settings):
    """What the network is shown in each pass, when the gold text is all A and it always predicts
    `predicted`.
    """
    seen, function = [], always(predicted).function

    def decode_all(wanted, net, memory, tokens, dropout):
        seen.append(tokens.ids[:, 1:-1])
        return function(tokens, None)

    @jax.jit
    def run():
        method, task = setup(objective, **settings)
        method.loss(
            task, Stub(function, 20), batch_of([[A] * 10] * 4000, 10), keys_for(4000), progress
        )
        return seen

    with mock.patch.object(two_step, "decode_rows", decode_all):
        return list(map(np.array, run()))


def test_the_noise_has_the_papers_rates():
    for ids in decoder_inputs(predicted=A, second_mask="fresh"):
        assert (ids != MASK).mean() == pytest.approx(0.5451 * (1 - 0.1 / 20), abs=0.015)
        assert (ids[ids != MASK] != A).mean() == pytest.approx(0.1 * 18 / 20, abs=0.01)


@pytest.mark.parametrize(
    ("schedule", "share", "passes"), [("linear", 0.3, 2), ("always", 1, 2), ("never", 0, 1)]
)
def test_whole_rows_take_their_own_prediction_with_probability_p_k(schedule, share, passes):
    seen = decoder_inputs(progress=0.3, own_prediction=schedule, replace_probability=0.0)
    own, gold = (seen[-1] == B).any(axis=1), (seen[-1] == A).any(axis=1)
    assert len(seen) == passes
    assert not (own & gold).any()
    assert own.sum() / (own | gold).sum() == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize("second_mask", ["same", "fresh"])
def test_the_second_mask(second_mask):
    first, second = decoder_inputs(second_mask=second_mask, replace_probability=0.0)
    assert np.array_equal(first == MASK, second == MASK) == (second_mask == "same")


def test_a_predicted_blank_is_fed_back_as_a_mask():
    assert (decoder_inputs("ctc", predicted=BLANK)[1] == MASK).all()


def test_the_losses_of_a_uniform_network_have_their_closed_forms():
    net, batch = (
        Stub(lambda tokens, _: jnp.zeros((*tokens.ids.shape, 21)), 20),
        batch_of([[], [A, B], [A, A]], 2),
    )
    method, task = setup("cross_entropy", room=2)
    np.testing.assert_allclose(
        method.loss(task, net, batch, keys_for(3), 0.5).total, np.log(20), rtol=1e-5
    )
    method, task = setup("ctc", room=2)
    loss = method.loss(task, net, batch, keys_for(3), 0.5)
    # Two labels have C(6, 4) = 15 alignments with four frames; four labels have one, or none if two
    # repeat.
    np.testing.assert_allclose(loss.total, [np.log(20**4 / 15) / 2, np.log(20), 0], rtol=1e-5)
    assert loss.counts["ctc_impossible_rows"].tolist() == [False, False, True]
