"""Corruption of clean tokens, drawn on the device."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.types import Deletion, Keys, Tokens, Vocabulary
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold, position, uniform


def survivors(
    keys: Keys, keep_probability: Float[Array, "#batch"], width: int
) -> Bool[Array, "batch length"]:
    """Returns the positions that survive, each on its own with `keep_probability`."""
    return uniform(keys, width) < keep_probability[..., None]


def replace_randomly(
    keys: Keys, ids: Int[Array, "batch length"], probability: float, vocabulary: Vocabulary
) -> Int[Array, "batch length"]:
    """Swaps each unmasked token, with this probability, for a uniformly random one.

    The CTC blank, the last id, is never drawn.
    """
    limit = vocabulary.size if vocabulary.blank is None else vocabulary.blank
    draw_tokens = jax.vmap(lambda key: jax.random.randint(key, ids.shape[1:], 0, limit))
    random = draw_tokens(fold(keys, "token"))
    chosen = uniform(fold(keys, "where"), ids.shape[1]) < probability
    return jnp.where(chosen & (ids != vocabulary.mask), random, ids)


def delete(clean: Tokens, chosen: Bool[Array, "batch length"], pad: int) -> Deletion:
    """Removes the `chosen` tokens. Each falls in gap i, where i kept tokens come before it."""
    used = token_rows.in_use(clean)
    kept = used & ~chosen
    remaining = token_rows.compact(clean.ids, kept, pad)
    return Deletion(remaining, used & chosen, jnp.cumsum(kept, axis=1))


def gap_counts(deletion: Deletion) -> Float[Array, "batch gaps"]:
    """Returns Δ_i, the number of tokens that were deleted from gap i."""
    rows, width = deletion.remaining.ids.shape
    counts = jnp.zeros((rows, width + 1))
    return counts.at[jnp.arange(rows)[:, None], deletion.gap].add(deletion.deleted.astype(float))


def delete_some(keys: Keys, clean: Tokens, count: Int[Array, "batch"], pad: int) -> Deletion:
    """Deletes `count` uniformly chosen tokens, or all if there are fewer."""
    draws = jnp.where(token_rows.in_use(clean), uniform(keys, clean.ids.shape[1]), jnp.inf)
    ranks = draws.argsort(axis=1).argsort(axis=1)
    return delete(clean, ranks < count[:, None], pad)


def poisson_deletion(
    keys: Keys, clean: Tokens, total_noise: Float[Array, "batch"], pad: int
) -> Deletion:
    """Deletes min(k, length) uniformly chosen tokens, where k ~ Poisson(σ̄) and σ̄ = total_noise."""
    count = jax.vmap(jax.random.poisson)(fold(keys, "count"), total_noise)
    return delete_some(fold(keys, "where"), clean, count, pad)


def emptying_deletion(
    keys: Keys, clean: Tokens, total_noise: Float[Array, "batch"], most_noise: float, pad: int
) -> Deletion:
    """Returns a `poisson_deletion`, given that none of the n tokens is left at `most_noise`.

    With s = total_noise, d < n deletions have the odds P(N_s = d)·P(N_{most_noise − s} ≥ n − d),
    and n deletions P(N_s ≥ n), where N_s ~ Poisson(s).
    """
    counts = jnp.arange(clean.ids.shape[1] + int(most_noise + 8 * most_noise**0.5) + 20)
    so_far = jax.scipy.stats.poisson.logpmf(counts, total_noise[:, None])
    still_to_come = jnp.maximum(most_noise - total_noise, 1e-6)
    later = jax.scipy.stats.poisson.logpmf(counts, still_to_come[:, None])
    at_least = jax.lax.cumlogsumexp(later, axis=1, reverse=True)
    left = jnp.maximum(clean.length[:, None] - counts, 0)
    count = position(fold(keys, "count"), so_far + jnp.take_along_axis(at_least, left, axis=1))
    return delete_some(fold(keys, "where"), clean, count, pad)


def binomial_deletion(
    keys: Keys, clean: Tokens, keep_probability: Float[Array, "batch"], pad: int
) -> Deletion:
    """Keeps each token on its own, so that Binomial(length, keep_probability) of them remain."""
    return delete(clean, ~survivors(keys, keep_probability, clean.ids.shape[1]), pad)


def log_empty_factor(
    length: Int[Array, "batch"], total_noise: Float[Array, "batch"], most_noise: float
) -> Float[Array, "batch"]:
    """Returns the log of Poisson(n; σ̄) / P(Poisson(σ̄) ≥ n), which is −log ₁F₁(1; n + 1; σ̄).

    The series peaks at term σ̄ - n, so `most_noise`, a bound on σ̄, sets how many terms are summed.
    """
    k = jnp.arange(1, int(most_noise + 8 * most_noise**0.5) + 20)
    log_terms = jnp.cumsum(jnp.log(total_noise[:, None] / (length[:, None] + k)), axis=1)
    return -jnp.logaddexp(0.0, jax.nn.logsumexp(log_terms, axis=1))
