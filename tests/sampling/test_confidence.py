"""The few-step sampler, shifted inputs and the choice among candidates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Stub, empty_prompt, keys_for, random_stub, rows_of, sample, tokens_of
from rouge_score.rouge_scorer import RougeScorer

from jaxdiff import UserError
from jaxdiff.methods.mdm import Mdm
from jaxdiff.methods.two_step import TwoStep
from jaxdiff.sampling import driver, mbr
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows

PAD, BOS, EOS, MASK, A, B, C = range(7)
TASK = Task(Vocabulary(9, PAD, BOS, EOS, MASK), 6, 6, 3.0)
TEXT, CHANCES = [BOS, A, B, C, A, EOS, PAD, PAD], [0.9, 0.3, 0.8, 0.4, 0.6, 0.5, 0.99, 0.2]
METHODS = {"two_step": TwoStep("cross_entropy"), "mdm": Mdm()}


def steady(tokens, _):
    """TEXT with these CHANCES, whatever it reads."""
    chance = jnp.array(CHANCES)[:, None]
    shares = jnp.where(jax.nn.one_hot(jnp.array(TEXT), 10) > 0, chance, (1 - chance) / 7)
    return jnp.broadcast_to(jnp.log(shares), (len(tokens.ids), 8, 10))


def drafts(method, net=None, rows=1, **options):
    sampler = method.sampler(
        TASK, net or Stub(steady, 9), empty_prompt(rows, 6), method.options(**options)
    )
    output, recorded = jax.jit(lambda keys: driver.run_recorded(sampler, keys))(keys_for(rows))
    return rows_of(output.tokens), recorded.ids


def shown(**options):
    texts, ids = drafts(METHODS["two_step"], sampler="confidence", **options)
    assert texts == [(A, B, C, A)]
    return ["".join("_" if token == MASK else "x" for token in row) for row in ids[:, 0].tolist()]


def test_the_surest_tokens_come_first_and_padding_takes_no_turn():
    assert shown(steps=3) == ["________", "x_x___x_", "x_x_xxx_"]


def test_a_token_above_the_threshold_does_not_wait_for_its_turn():
    assert shown(steps=6)[1] == "x_____x_"
    assert shown(steps=6, threshold=0.55)[1:3] == ["x_x_x_x_", "x_x_xxx_"]


def test_lookahead_also_shows_the_tokens_after_those_that_have_settled():
    assert shown(steps=6, lookahead=2)[1:3] == ["xx____x_", "xxxx__x_"]


def test_it_stops_at_a_fixed_point_or_when_its_patience_ends():
    assert shown(steps=50).index("x" * 8) == 6
    assert shown(steps=50, patience=2).index("x" * 8) == 3


@pytest.mark.parametrize("name", METHODS)
def test_only_a_method_that_learned_to_correct_changes_a_token(name):
    greedy = {"greedy": True} if name == "mdm" else {}
    ids = np.array(
        drafts(METHODS[name], random_stub(9, seed=2), sampler="confidence", steps=6, **greedy)[1]
    )
    assert (ids[-1] != MASK).sum() >= 4
    assert ((ids[:-1] != MASK) & (ids[1:] != ids[:-1])).any() == (name == "two_step")


def test_padding_that_cannot_be_revised_waits_for_the_end():
    ids = drafts(Mdm(), sampler="confidence", steps=50, greedy=True)[1][:, 0]
    assert ((ids[:, 5] == PAD) == (ids[:, 4] == EOS)).all()
    assert (ids[2, 5], ids[3, 5]) == (MASK, PAD)


@pytest.mark.parametrize("method", [TwoStep("cross_entropy", shifted=True), Mdm(shifted=True)])
def test_a_shifted_network_that_knows_only_the_next_token_writes_its_chain(method):
    following = jnp.array([PAD, A, BOS, MASK, C, EOS, B, PAD, PAD])  # </s> starts BART's decoder

    def function(tokens, _):
        ids = jnp.where((tokens.ids == EOS) & (jnp.arange(8) > 0), PAD, tokens.ids)
        return (9 * jax.nn.one_hot(following[ids], 10)).at[..., 7].add(0.1)

    greedy = {"greedy": True} if isinstance(method, Mdm) else {}
    assert drafts(method, Stub(function, 9), sampler="confidence", steps=8, **greedy)[0] == [
        (A, C, B)
    ]


def test_a_text_that_was_still_changing_at_the_limit_is_unfinished():
    def function(tokens, _):  # Each place is right only once the one before it is.
        is_right = jnp.cumprod(tokens.ids == jnp.array([EOS, *TEXT[:-1]]), axis=1)
        return 9 * jax.nn.one_hot(jnp.where(is_right, jnp.array(TEXT), EOS), 10)

    def output(steps):
        method = TwoStep("cross_entropy", shifted=True)
        result = sample(
            method, TASK, Stub(function, 9), 1, sampler="confidence", steps=steps, lookahead=3
        )
        return rows_of(result.tokens)[0], bool(result.unfinished[0])

    assert (output(3), output(50)) == (((A, B), True), ((A, B, C, A), False))


def test_drawn_tokens_settle_on_a_left_to_right_sample():
    chances = jnp.zeros((9, 10)).at[EOS, BOS].set(1).at[BOS, A].set(0.7).at[BOS, B].set(0.3)
    chances = (
        chances.at[A, B]
        .set(0.4)
        .at[A, C]
        .set(0.6)
        .at[B, C]
        .set(1)
        .at[C, EOS]
        .set(1)
        .at[MASK, C]
        .set(1)
    )
    net = Stub(lambda tokens, _: jnp.log(chances[tokens.ids] + 1e-20), 9)
    options = {"sampler": "confidence", "steps": 50, "lookahead": 3, "greedy": False}
    output = sample(TwoStep("cross_entropy", shifted=True), TASK, net, 2000, **options)
    shares = [rows_of(output.tokens).count(text) / 2000 for text in [(A, B, C), (A, C), (B, C)]]
    assert shares == pytest.approx([0.28, 0.42, 0.3], abs=0.035)
    assert not output.unfinished.any()


def test_the_chosen_candidate_has_the_highest_mean_rouge_l_with_the_others():
    rng, scorer = np.random.default_rng(0), RougeScorer(["rougeL"])
    rows = [rng.integers(4, size=rng.integers(1, 10)).tolist() for _ in range(200)]
    chosen = jax.jit(mbr.choose, static_argnums=1)(tokens_of(rows, 9), 5)
    for group, number in zip(
        np.reshape([" ".join(map(str, row)) for row in rows], (-1, 5)), chosen, strict=True
    ):
        totals = [
            sum(scorer.score(text, other)["rougeL"].fmeasure for other in group) for text in group
        ]
        assert totals[number] == pytest.approx(max(totals), abs=1e-4)


def test_candidates_favour_the_common_output_and_the_replay_follows_the_winner():
    shares = jax.nn.one_hot(jnp.array(TEXT), 10).at[2, B].set(0.7).at[2, C].set(0.3)

    def function(tokens, _):
        return jnp.broadcast_to(jnp.log(shares + 1e-20), (len(tokens.ids), 8, 10))

    texts, ids = drafts(Mdm(), Stub(function, 9), rows=200, steps=20, candidates=9)
    assert np.mean([text[1] == B for text in texts]) == pytest.approx(
        0.9, abs=0.06
    )  # P(Binomial(9, 0.7) ≥ 5)
    assert all(
        seen in (MASK, text[1]) for text, seen in zip(texts, ids[-1, :, 1].tolist(), strict=True)
    )


def test_a_row_gets_the_same_candidates_in_any_batch():
    def texts(rows):
        options = {"sampler": "confidence", "steps": 3, "candidates": 3}
        output = sample(METHODS["two_step"], TASK, random_stub(9), rows, **options)
        return rows_of(token_rows.trim(output.tokens, 8))

    assert texts(12)[:5] == texts(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "best"}, "paper"),
        ({"sampler": "paper", "threshold": 0.5}, "only with sampler=confidence"),
        ({"candidates": 2}, "always tie"),
    ],
)
def test_options_are_checked(options, message):
    for method in METHODS.values():
        with pytest.raises(UserError, match=message):
            method.options(**options)
