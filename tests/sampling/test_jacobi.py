"""Jacobi decoding, against a plain left-to-right loop and scripted networks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    Stub,
    empty_prompt,
    keys_for,
    random_stub,
    rows_of,
    sample,
    to_the_end,
    tokens_of,
)

from jaxdiff import UserError
from jaxdiff.methods.two_step import TwoStep
from jaxdiff.ops import tuned
from jaxdiff.ops.attention import write_rows
from jaxdiff.sampling.jacobi import Jacobi
from jaxdiff.sampling.options import choose_sampler, default_options
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows

PAD, BOS, EOS, MASK, A, B, C, D = range(8)
TASK = Task(Vocabulary(9, PAD, BOS, EOS, MASK), 10, 10, 3.0)
METHOD = TwoStep("cross_entropy", shifted=True)


class Windowed(Stub):
    """Reads each token in a row of its own, which holds what it sees, each at its position."""

    def start_cache(self, memory, length):
        return jnp.zeros((len(memory), length, 2), int)  # each slot's token and position

    def __call__(self, memory, ids, positions, mask, cache=None, *, dropout=None):
        def of_token(slots, own, sees):
            places = jnp.where(sees, slots[:, 1], 12)
            row = jnp.zeros(12, int).at[places].set(slots[:, 0], mode="drop")
            return self.function(token_rows.whole(row[None]), None)[0, own]

        cache = write_rows(cache, jnp.stack([ids, positions], axis=2), positions[:, 0], axis=1)
        return jax.vmap(jax.vmap(of_token, (None, 0, 0)))(cache, positions, mask), cache


def random_net(seed):
    return Windowed(random_stub(9, seed).function, 9)


def run(net, prompt=None, rows=1, method=METHOD, **options):
    chosen = method.options(sampler="jacobi", **options)
    sampler = method.sampler(TASK, net, prompt or empty_prompt(rows, TASK.room), chosen)
    output, passes, *_ = jax.jit(lambda keys: to_the_end(sampler, keys))(keys_for(rows))
    return rows_of(output.tokens)[0], int(passes[0]), bool(output.unfinished[0])


def logits_after(net, prefix):
    ids = jnp.array([[EOS, *prefix]])
    logits = np.array(net.function(token_rows.whole(ids), None)[0, -1, :9])
    logits[[PAD, BOS, MASK]] = -np.inf
    return logits


def scripted(at_masks, after_text):
    """Each place has a list of tokens, best first and a nat apart, by what stands before it."""

    def table(script):
        logits = np.full((12, 10), -20.0)
        for place, ranked in enumerate([[BOS], *script, *[[EOS]] * (11 - len(script))]):
            logits[place, ranked] = -np.arange(len(ranked))
        return logits

    return Windowed(
        lambda tokens, _: jnp.where(
            (tokens.ids == MASK)[..., None], table(at_masks), table(after_text)
        ),
        9,
    )


@pytest.mark.parametrize("seed", range(4))
def test_with_no_tolerance_it_writes_the_left_to_right_text(seed):
    net, text = random_net(seed), [BOS]
    while len(text) < 12 and EOS not in text:
        text.append(int(logits_after(net, text).argmax()))
    expected = tuple(token for token in text if token > MASK)
    assert run(net, lookahead=3)[0] == expected


@pytest.mark.parametrize("seed", range(4))
def test_every_token_is_within_the_tolerance_of_the_best_after_its_own_prefix(seed):
    net = random_net(seed)
    text = [BOS, *run(net, lookahead=3, tolerance=1.5)[0]]
    for place in range(1, len(text)):
        logits = logits_after(net, text[:place])
        assert logits[text[place]] > logits.max() - 1.5


def test_right_guesses_save_passes():
    script = [[A], [B], [C], [D], [A], [B], [C]]
    net = scripted(script, script)
    assert run(net, lookahead=0) == ((A, B, C, D, A, B, C), 9, False)
    assert run(net, lookahead=3) == ((A, B, C, D, A, B, C), 3, False)


def test_a_guess_stands_if_it_is_nearly_the_best():
    net = scripted([[A], [C], [D]], [[A], [B, C], [D]])
    assert run(net, lookahead=3, tolerance=0.9) == ((A, B, D), 3, False)
    assert run(net, lookahead=3, tolerance=1.1) == ((A, C, D), 2, False)


def test_a_guessed_end_does_not_cut_the_text_short():
    net = scripted([[A]], [[A], [B, EOS], [C]])
    assert run(net, lookahead=3, tolerance=5.0)[0] == (A, B, C)


def test_a_repeat_is_written_only_by_a_pass_that_has_read_its_first_token():
    stutters = scripted([[A], [A, B], [B, C], [C, EOS], [EOS, C]], [[A], [B], [C]])
    assert run(stutters, lookahead=3, steps=1) == ((A, B, C), 1, True)
    assert run(stutters, lookahead=3) == ((A, B, C), 2, False)
    zeros = [[B], [A], [A], [A]]
    assert run(scripted(zeros, zeros), lookahead=3)[0] == (B, A, A, A)


def test_when_the_passes_run_out_a_guessed_end_gives_way_to_one_more_token():
    net = scripted([[A], [B], [EOS, D], [C]], [[A], [B], [C]])
    assert run(net, lookahead=3, steps=1) == ((A, B, D), 1, True)
    assert run(net, lookahead=3, steps=1, max_length=4)[0] == (A, B)


@pytest.mark.parametrize("refused", range(3))
def test_after_a_refusal_the_guesses_are_those_of_masks_from_its_place_on(refused):
    endless = random_stub(9, 1).function
    net = Windowed(lambda *inputs: endless(*inputs).at[..., EOS].set(-9.0), 9)
    text = [BOS]
    while len(text) < refused + 3:
        text.append(int(logits_after(net, text).argmax()))
    *right, correction = text
    sampler = METHOD.sampler(TASK, net, empty_prompt(1, TASK.room), Jacobi(lookahead=3))
    step = jax.jit(sampler.step)
    state = step(sampler.init(), 0, keys_for(1))
    proposed = jnp.array([[*right[2:], A if correction != A else B, C, C][:3]])
    proposals = state.proposals._replace(tokens=proposed)
    state = state._replace(ids=state.ids.at[:, 3:6].set(proposed), proposals=proposals)
    state = step(state, 1, keys_for(1))

    expected = list(text)
    for masks in (1, 2, 3):
        logits = logits_after(net, right + [MASK] * masks)
        logits[expected[-1]] = -np.inf
        expected.append(int(logits.argmax()))
    assert state.length[0] == 1 + len(text)
    assert state.ids[0, 1 : 1 + len(expected)].tolist() == expected


def test_a_markov_head_makes_the_guesses_agree():
    class Markov(Windowed):
        def markov(self, hidden, previous):  # It favours the next token of the alphabet.
            return 3 * jnp.roll(previous, 1, axis=2)

    script = [[A], [B], [C], [D]]
    unsure = scripted([[A], [D, B], [A, C], [B, D]], script).function
    drafting = dataclasses.replace(METHOD, draft_masks=3)
    assert run(Windowed(unsure, 9), lookahead=3) == ((A, B, C, D), 5, False)
    assert run(Markov(unsure, 9), method=drafting, lookahead=3) == ((A, B, C, D), 2, False)


def test_a_pass_reads_only_its_guesses_and_masks_and_fewer_in_a_large_batch(monkeypatch):
    monkeypatch.setattr(tuned, "TINY_TABLE", 0)
    widths = set()

    class Counting(Windowed):
        def __call__(self, memory, ids, *rest, **options):
            widths.add(ids.shape)
            return super().__call__(memory, ids, *rest, **options)

    net = Counting(random_stub(9).function, 9)
    assert len({run(net, rows=rows, lookahead=-1)[0] for rows in (1, 4, 8)}) == 1
    run(net, rows=8, lookahead=1)
    assert widths == {(1, 9), (4, 4), (8, 1), (8, 4)}


def test_merge_repeats_spares_the_prefix():
    script = [[A], [A], [B], [B], [C]]
    prompt = empty_prompt(1, TASK.room)._replace(given=tokens_of([[A, A]], TASK.room))
    assert run(scripted(script, script), prompt, merge_repeats=True)[0] == (A, A, B, C)


def test_a_prefix_and_the_lengths_hold():
    script = [[A], [B], [C], [EOS, D], [EOS, A]]
    net = scripted(script, script)
    prompt = empty_prompt(1, TASK.room)._replace(given=tokens_of([[D, D]], TASK.room))
    assert run(net, prompt, lookahead=3)[0] == (D, D, C)
    assert run(net, lookahead=3, min_length=7)[0] == (A, B, C, D, A)
    assert run(net, lookahead=3, max_length=4)[::2] == ((A, B), True)


def test_draws_follow_the_left_to_right_distribution():
    chances = np.full((9, 10), 1e-9)
    chances[EOS, BOS] = chances[C, EOS] = chances[B, C] = 1
    chances[BOS, [A, B]] = 0.7, 0.3
    chances[A, [B, C]] = 0.5, 0.5
    chances[MASK, [A, B, C, EOS]] = 0.25
    net = Windowed(lambda tokens, _: jnp.log(chances)[tokens.ids], 9)
    options = {"sampler": "jacobi", "lookahead": 2, "greedy": False}
    texts = rows_of(sample(METHOD, TASK, net, 2000, **options).tokens)
    shares = [texts.count(text) / 2000 for text in [(A, B, C), (A, C), (B, C)]]
    np.testing.assert_allclose(shares, [0.35, 0.35, 0.3], atol=0.035)


def test_its_options_give_way_to_those_that_are_asked_for():
    own = default_options(METHOD) | {"sampler": "jacobi", "lookahead": 3, "tolerance": 1.0}

    def changed(**given):
        options = choose_sampler(METHOD, own, given).options
        return tuple(options[key] for key in ("sampler", "lookahead", "tolerance", "greedy"))

    assert changed(steps=4) == ("jacobi", 3, 1.0, True)
    assert changed(temperature=0.7) == ("jacobi", 3, 0.0, False)
    assert changed(threshold=0.9) == ("confidence", 3, 0.0, True)
    assert changed(sampler="ddim") == ("ddim", 0, 0.0, True)
    assert changed(sampler="verified") == ("verified", 0, 0.0, True)
    with pytest.raises(UserError, match="tolerance applies only"):
        changed(sampler="ddim", tolerance=1.0)
