"""The real samplers and losses, given the best possible heads for a known distribution in place of
a network.

The heads come from enumerating every deletion or mask, and use nothing of the package.
"""

import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.stats
from helpers import Stub, batch_of, keys_for, optimised_jit, rows_of, sample, tokens_of

from jaxdiff.diffusion import noising
from jaxdiff.inference.likelihood import stratified_mean
from jaxdiff.methods.dilm_m import DilmM
from jaxdiff.methods.dilm_s import DilmS
from jaxdiff.methods.mdm import Mdm
from jaxdiff.types import Task, Vocabulary
from jaxdiff.utils import token_rows

PAD, BOS, EOS, MASK, A, B, C = range(7)
DATA = {(): 0.05, (A,): 0.1, (A, B): 0.2, (B, A, A): 0.3, (A, B, C, A): 0.25, (C, C): 0.1}
ROOM, SIZE, NOISE, TINY = 4, 7, 16.0, 1e-30
TASK = Task(Vocabulary(SIZE, PAD, BOS, EOS, MASK), ROOM, ROOM, 2.6)
METHODS = {"dilm_s": DilmS(total_noise=NOISE), "dilm_m": DilmM(), "mdm": Mdm()}
METHODS["dilm_s with slots"] = DilmS(total_noise=NOISE, gap_slots=True)
METHODS["dilm_m with slots"] = DilmM(gap_slots=True)
TERMS = list(itertools.product(range(ROOM + 1), repeat=2))  # (length of the text, tokens deleted)


def code(ids):
    return ids @ SIZE ** np.arange(ids.shape[-1])


def enumerate_deletions():
    """For each state and (n, d): the probability of the texts that lead there, and that times
    c(gap, token).
    """
    mass, counts = (
        np.zeros((SIZE**ROOM, len(TERMS))),
        np.zeros((SIZE**ROOM, len(TERMS), ROOM + 1, SIZE)),
    )
    for text, probability in DATA.items():
        for kept in itertools.product([False, True], repeat=len(text)):
            state = code(np.array(list(itertools.compress(text, kept)), int))
            term = TERMS.index((len(text), kept.count(False)))
            mass[state, term] += probability
            for place, token in enumerate(text):
                counts[state, term, sum(kept[:place]), token] += probability * (not kept[place])
    return jnp.asarray(mass), jnp.asarray(counts.reshape(*mass.shape, -1))


def insertion_heads(name, empty_factor=True):
    (mass, counts), (n, d) = enumerate_deletions(), np.array(TERMS).T
    ways = np.array([max(math.comb(*term), 1) for term in TERMS])

    def function(tokens, time):
        state, t = code(jnp.where(token_rows.in_use(tokens), tokens.ids, 0)[:, 1:]), time[:, None]
        if name == "dilm_m":
            chance = numerator = (1 - t) ** np.maximum(n - d, 0) * t**d
        else:
            each = np.arange(ROOM + 1.0)
            numerator = jax.scipy.stats.poisson.pmf(each, NOISE * t**2)[:, d] / ways
            at_least = jnp.where(each > 0, jax.scipy.special.gammainc(each, NOISE * t**2), 1)
            chance = jnp.where(d < n, numerator, at_least[:, n])
            numerator = numerator if empty_factor else chance  # f·P(d ≥ n) is Poisson(n)
        expected = jnp.einsum("bk,bkx->bx", numerator, counts[state]) / (
            (chance * mass[state]).sum(1)[:, None] + TINY
        )
        expected = expected.reshape(-1, ROOM + 1, SIZE)
        return jnp.log(jnp.concatenate([expected, expected.sum(-1, keepdims=True)], axis=-1) + TINY)

    return function


def mask_heads():
    counts = np.zeros((SIZE ** (ROOM + 1), ROOM + 2, SIZE + 1), np.float32)
    for text, probability in DATA.items():
        row = np.array([*text, EOS] + [PAD] * (ROOM - len(text)))
        for kept in itertools.product([False, True], repeat=ROOM + 1):
            counts[code(np.where(kept, row, MASK)), 1 + np.arange(ROOM + 1), row] += probability
    return lambda tokens, _: jnp.log(jnp.asarray(counts)[code(tokens.ids[:, 1:])] + TINY)


def slot_heads(name):
    """Reads `<s> □ x □ … </s>`, and gives each count as a factor of what the time implies."""
    plain = insertion_heads(name)

    def function(tokens, time):
        gaps = (tokens.length - 1) // 2
        heads = plain(tokens._replace(ids=tokens.ids[:, :-1:2], length=gaps), time)
        implied = {
            "dilm_s": jnp.minimum(NOISE * time**2, TASK.mean_target),
            "dilm_m": time * jnp.minimum(gaps / (1 - time), TASK.mean_target),
        }
        heads = heads.at[..., -1].add(-jnp.log(implied[name] / gaps)[:, None])
        return jnp.zeros((*tokens.ids.shape, SIZE + 1)).at[:, 1::2].set(heads)

    return function


def exact_heads(name, **fault):
    if name.endswith(" with slots"):
        return slot_heads(name.removesuffix(" with slots"))
    return mask_heads() if name == "mdm" else insertion_heads(name, **fault)


def sampled(name, **fault):
    net = Stub(exact_heads(name, **fault), SIZE)
    return Counter(
        rows_of(sample(METHODS[name], TASK, net, 3000, jit=optimised_jit, steps=400).tokens)
    )


@pytest.mark.parametrize("name", METHODS)
def test_the_sampler_returns_the_distribution(name):
    seen = sampled(name)
    observed = np.array([seen[text] for text in DATA])
    assert observed.sum() > 0.99 * seen.total()  # Two insertions in one step can clash.
    assert (
        scipy.stats.chisquare(observed, observed.sum() * np.array(list(DATA.values()))).pvalue
        > 1e-3
    )


def jump_error(rows):
    """The total variation, with no clash excused."""
    net = Stub(exact_heads("dilm_s"), SIZE)
    seen = Counter(
        rows_of(
            sample(METHODS["dilm_s"], TASK, net, rows, jit=optimised_jit, sampler="jumps").tokens
        )
    )
    return sum(max(p - seen[text] / rows, 0) for text, p in DATA.items())


def test_jumps_return_the_distribution_nearly():
    assert jump_error(10_000) < 0.04


def test_heads_without_the_empty_state_factor_do_not():
    seen = sampled("dilm_s", empty_factor=False)
    assert sum(max(p - seen[text] / seen.total(), 0) for text, p in DATA.items()) > 0.1


def slope_and_rise(name):
    """At the exact heads: each slope in standard errors, and the loss at a few moves away, less the
    loss there.

    The heads are moved by an offset for each (tokens present, half of the time range, position,
    output).
    """
    method, heads = METHODS[name], exact_heads(name)
    batch = batch_of([text for text, p in DATA.items() for _ in range(round(4000 * p))], ROOM)

    def loss(offsets, keys):
        def function(tokens, time):
            present = (token_rows.in_use(tokens) & (tokens.ids > MASK)).sum(axis=1)
            late = 0 if time is None else (time > 0.4).astype(int)
            return heads(tokens, time) + offsets[present, late, : tokens.ids.shape[1]]

        return method.loss(TASK, Stub(function, SIZE), batch, keys, 0.0).total.mean()

    compute, zero = (
        optimised_jit(jax.value_and_grad(loss)),
        jnp.zeros((ROOM + 1, 2, 2 * ROOM + 3 if "slots" in name else ROOM + 2, SIZE + 1)),
    )
    losses, slopes = map(
        np.array, zip(*(compute(zero, keys_for(4000, seed)) for seed in range(40)), strict=True)
    )
    moves = 0.5 * np.random.default_rng(0).normal(size=(4, *zero.shape))
    rises = [
        compute(sign * move, keys_for(4000))[0] - losses[0] for move in moves for sign in (1, -1)
    ]
    return np.abs(slopes.mean(0)) / (slopes.std(0) / 40**0.5 + 1e-5), np.array(rises)


@pytest.mark.parametrize("name", METHODS)
def test_the_loss_has_its_minimum_at_the_exact_heads(name):
    slopes, rises = slope_and_rise(name)
    assert slopes.max() < 5
    assert rises.min() > 0


def test_the_loss_without_the_empty_state_factor_does_not(monkeypatch):
    monkeypatch.setattr(noising, "log_empty_factor", lambda length, *_: 0.0 * length)
    assert slope_and_rise("dilm_s")[0].max() > 50


class BlockOracle(Stub):
    """Gives each token p(x | the tokens that its mask lets it see), at its place or the next.

    It knows nothing of blocks, so a mask that hides or leaks a token changes what it says.
    """

    def __init__(self, shifted):
        super().__init__(None, SIZE)
        self.shifted = shifted
        tail = EOS if shifted else PAD
        rows = [[BOS, *text, EOS] + [tail] * (ROOM + 1 - len(text)) for text in DATA]
        self.rows = jnp.array(rows)

    def __call__(self, memory, ids, positions, mask, cache=None, *, dropout=None):
        positions = jnp.broadcast_to(positions, ids.shape)
        keys, places = ids, positions
        if cache is not None:
            slots = positions[:, :1] + jnp.arange(ids.shape[1])
            keys = cache = cache.at[jnp.arange(len(ids))[:, None], slots].set(ids)
            places = jnp.minimum(jnp.arange(cache.shape[1]), ROOM + 1)[None]
        clashes = (self.rows[:, places] != keys) & (keys != MASK)
        fits = ~(clashes[:, :, None] & mask).any(axis=-1)
        weights = fits * jnp.array(list(DATA.values()))[:, None, None]
        tokens = jax.nn.one_hot(self.rows[:, positions + self.shifted], SIZE + 1)
        return jnp.log((weights[..., None] * tokens).sum(axis=0) + TINY), cache


BLOCKS = [(1, True), (2, True), (2, False), (ROOM + 1, False), (99, True)]


@pytest.mark.parametrize(("size", "shifted"), BLOCKS)
@pytest.mark.parametrize("sampler", ["paper", "confidence"])
def test_the_block_sampler_returns_the_distribution(size, shifted, sampler):
    """By confidence the order depends on the drawn tokens, which is exact only in blocks of one."""
    method = Mdm(block_size=size, shifted=shifted)
    seen = Counter(
        rows_of(sample(method, TASK, BlockOracle(shifted), 4000, sampler=sampler).tokens)
    )
    assert seen.keys() <= DATA.keys()
    if sampler == "paper" or size == 1:
        expected = 4000 * np.array(list(DATA.values()))
        assert scipy.stats.chisquare([seen[text] for text in DATA], expected).pvalue > 1e-3


def test_a_whole_block_in_one_pass_does_not():
    output = sample(Mdm(block_size=ROOM + 1), TASK, BlockOracle(False), 1000, steps=1)
    assert np.mean([text not in DATA for text in rows_of(output.tokens)]) > 0.3


TRUE_NLL = -np.log(list(DATA.values()))
COPIES = 400


def bounds(method, net, strata=64):
    """For each text, many independent estimates and their standard errors."""
    batch = batch_of([text for text in DATA for _ in range(COPIES)], ROOM)

    def compute(keys):
        return stratified_mean(method.likelihood(TASK, net, batch), keys, strata)

    return np.reshape(optimised_jit(compute)(keys_for(COPIES * len(DATA))), (2, -1, COPIES))


def assert_tight(method, net):
    means, errors = bounds(method, net)
    uncertainty = means.std(axis=1) / COPIES**0.5
    assert (abs(means.mean(axis=1) - TRUE_NLL) < 4 * uncertainty + 2e-3).all()
    assert uncertainty.max() < 0.03
    claimed = np.sqrt((errors**2).mean(axis=1))
    np.testing.assert_allclose(claimed, means.std(axis=1), rtol=0.25, atol=1e-4)


@pytest.mark.parametrize("name", METHODS)
def test_at_the_exact_heads_the_bound_is_the_true_nll_within_its_standard_error(name):
    assert_tight(METHODS[name], Stub(exact_heads(name), SIZE))


@pytest.mark.parametrize(("size", "shifted"), BLOCKS)
def test_so_it_is_with_blocks(size, shifted):
    assert_tight(Mdm(block_size=size, shifted=shifted), BlockOracle(shifted))


def enumerated_nll(name, heads):
    """−log p(text) under any heads: the sum over all paths, by the forward equation in time."""
    if name == "mdm":
        return -np.log([over_all_orders(heads, text) for text in DATA])
    states = [s for n in range(ROOM + 1) for s in itertools.product((A, B, C), repeat=n)]
    tokens = tokens_of([(BOS, *state) for state in states], ROOM + 1)
    exists = np.arange(ROOM + 1) < np.array(tokens.length)[:, None]
    moves = np.array(
        [
            (states.index(state), gap, token, states.index((*state[:gap], token, *state[gap:])))
            for state in states
            for gap, token in itertools.product(range(len(state) + 1), (A, B, C))
            if len(state) < ROOM
        ]
    ).T
    read = jax.jit(heads)
    chances = np.eye(len(states))[0]
    times = np.geomspace(1, 1e-4, 600)
    for t, s in itertools.pairwise(times):
        output = np.array(read(tokens, jnp.full(len(states), (t * s) ** 0.5)), float)
        counts = np.exp(output[..., -1]) * exists
        odds = np.exp(output[..., :-1]) * exists[..., None]
        if name == "dilm_m":
            rates = counts[..., None] * odds / (odds.sum(axis=2, keepdims=True) + TINY)
        else:  # σ/σ̄ is 2/t, and one softmax spans the gaps.
            rates = 2 * odds * (counts.sum(axis=1) / odds.sum(axis=(1, 2)))[:, None, None]
        generator = np.diag(-rates.sum(axis=(1, 2)))
        np.add.at(generator, (moves[3], moves[0]), rates[moves[0], moves[1], moves[2]])
        chances = scipy.sparse.linalg.expm_multiply(generator * np.log(t / s), chances)
    return -np.log([chances[states.index(text)] for text in DATA])


def over_all_orders(heads, text):
    row = np.array([*text, EOS] + [PAD] * (ROOM - len(text)))
    subsets = list(itertools.product([False, True], repeat=ROOM + 1))
    canvases = tokens_of([[BOS, *np.where(kept, row, MASK)] for kept in subsets], ROOM + 2)
    chances = np.array(jax.nn.softmax(heads(canvases, None)[:, 1:, :-1]))
    total = 0.0
    for order in itertools.permutations(range(ROOM + 1)):
        before = [tuple(i in order[:turn] for i in range(ROOM + 1)) for turn in range(ROOM + 1)]
        total += chances[list(map(subsets.index, before)), order, row[list(order)]].prod()
    return total / math.factorial(ROOM + 1)


@pytest.mark.parametrize("name", ["mdm", "dilm_s", "dilm_m"])
def test_at_wrong_heads_the_bound_lies_above_their_own_nll(name):
    exact = exact_heads(name)
    offsets = jnp.asarray(
        0.7 * np.random.default_rng(0).normal(size=(ROOM + 2, ROOM + 2, SIZE + 1))
    )

    def heads(tokens, time):
        present = (token_rows.in_use(tokens) & (tokens.ids > MASK)).sum(axis=1)
        return exact(tokens, time) + offsets[present, : tokens.ids.shape[1]]

    np.testing.assert_allclose(enumerated_nll(name, exact), TRUE_NLL, atol=0.01)
    means, _ = bounds(METHODS[name], Stub(heads, SIZE))
    gaps = means.mean(axis=1) - enumerated_nll(name, heads)
    assert (gaps > -4 * means.std(axis=1) / COPIES**0.5 - 0.01).all()
    assert 0.05 < gaps.max() < 5
