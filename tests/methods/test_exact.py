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
import scipy.stats
from helpers import Stub, batch_of, keys_for, optimised_jit, rows_of, sample

from jaxdiff.diffusion import noising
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
