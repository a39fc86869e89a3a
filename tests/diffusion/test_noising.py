import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import keys_for, rows_of, tokens_of

from jaxdiff.diffusion import noising, schedules

DRAWS = 40_000
SCHEDULES = [
    schedules.PowerNoise(12.0, 2.0),
    schedules.PowerNoise(172.0, 1.0),
    schedules.GeometricNoise(5.0, 500.0),
]


def poisson_chance(kept):
    return (
        scipy.stats.poisson.pmf(4 - kept, 2.5) / math.comb(4, kept)
        if kept
        else scipy.stats.poisson.sf(3, 2.5)
    )


@pytest.mark.parametrize(
    ("noise", "level", "chance"),
    [
        (noising.poisson_deletion, 2.5, poisson_chance),
        (noising.binomial_deletion, 0.6, lambda m: 0.6**m * 0.4 ** (4 - m)),
    ],
)
def test_each_subsequence_has_its_closed_form_probability(noise, level, chance):
    deletion = jax.jit(noise)(
        keys_for(DRAWS), tokens_of([[1, 2, 3, 4]] * DRAWS, 6), jnp.full(DRAWS, level), 0
    )
    seen = Counter(rows_of(deletion.remaining))
    states = [state for kept in range(5) for state in itertools.combinations([1, 2, 3, 4], kept)]
    test = scipy.stats.chisquare(
        [seen[state] for state in states], [DRAWS * chance(len(state)) for state in states]
    )
    assert test.pvalue > 1e-3


def test_the_sparse_targets_rebuild_the_clean_text_whatever_the_padding():
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, 5, size=rng.integers(9)).tolist() for _ in range(200)]
    narrow, wide = (
        noising.poisson_deletion(keys_for(200), tokens_of(rows, w), jnp.full(200, 3.0), 0)
        for w in (8, 13)
    )
    assert rows_of(narrow.remaining) == rows_of(wide.remaining)
    parts = (
        rows,
        rows_of(wide.remaining),
        wide.deleted.tolist(),
        wide.gap.tolist(),
        noising.gap_counts(wide).tolist(),
    )
    for row, remaining, deleted, gap, counts in zip(*parts, strict=True):
        gaps = [
            [token for j, token in enumerate(row) if deleted[j] and gap[j] == i] for i in range(14)
        ]
        assert [token for i in range(14) for token in (*gaps[i], *remaining[i : i + 1])] == row
        assert counts == list(map(len, gaps))


def test_the_empty_state_factor():
    lengths, noise = (
        np.array([7, 30, 0, 5, 1024, 1024, 3]),
        np.array([20, 107, 2, 0.01, 1000, 1152, 1152]),
    )
    ours = noising.log_empty_factor(lengths, noise, most_noise=1152)
    np.testing.assert_allclose(np.exp(ours[:2]), [5.236012e-4, 9.7352e-19], rtol=1e-4)
    expected = scipy.stats.poisson.logpmf(lengths, noise) - scipy.stats.poisson.logsf(
        lengths - 1, noise
    )
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("noise", SCHEDULES)
def test_a_schedule_agrees_with_its_derivative_and_its_inverse(noise):
    t = jnp.linspace(0.01, 1, 9)
    np.testing.assert_allclose(noise.rate(t), jax.vmap(jax.grad(noise.total))(t), rtol=1e-5)
    np.testing.assert_allclose(noise.time_of(noise.total(t)), t, rtol=1e-5)
    assert (noise.total(0.0), noise.total(1.0)) == pytest.approx((0, noise.final))


@pytest.mark.parametrize("length", [3, 8, 128, 1024])
def test_the_derived_noise_empties_the_longest_text(length):
    assert scipy.stats.poisson.cdf(length - 1, schedules.noise_to_empty(length)) < 3e-3
