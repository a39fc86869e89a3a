"""How many of a block's masks a pass reveals, and which."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.sampling.canvas import Scores
from jaxdiff.types import Keys, Places
from jaxdiff.utils.integers import ceil_divide
from jaxdiff.utils.randomness import uniform

Counts = Int[Array, "batch"]
_LAST_TIME = 1e-3  # Dream's eps


class Share(NamedTuple):
    """What a schedule gives one pass. A step that would reveal nothing takes no pass."""

    masks: Counts  # how many to reveal
    steps_left: Counts  # after it


def even(masks: Counts, steps_left: Counts) -> Share:
    """Returns ⌈n/j⌉ of n masks with j steps left, as LLaDA does."""
    return Share(ceil_divide(masks, steps_left), steps_left - 1)


def fixed(size: Counts, steps: Counts, steps_left: Counts) -> Share:
    """Returns an even share of the block's `size`, however few masks it has, as SDAR does."""
    count = size // steps + (steps - steps_left < size % steps)
    return Share(jnp.maximum(count, 1), steps_left - 1)


def rounded(masks: Counts, steps_left: Counts) -> Share:
    """Returns n/j, rounded with halves to even, as A2D does. That is 0 until j < 2n."""
    steps_left = jnp.clip(2 * masks - 1, 1, steps_left)
    return Share(jnp.round(masks / steps_left).astype(jnp.int32), steps_left - 1)


def linear(masks: Counts, steps: Counts, steps_left: Counts) -> Share:
    """Returns ⌊n(1 − s/t)⌋ for a step from t to s, or all at the last step, as Dream does.

    Time falls evenly from 1 to ε in N steps, so 1 − s/t = 1/(j + Nε/(1 − ε)).
    """
    beyond = steps * _LAST_TIME / (1 - _LAST_TIME)
    steps_left = jnp.clip(jnp.floor(masks - beyond).astype(jnp.int32), 1, steps_left)
    count = jnp.floor(masks / (steps_left + beyond)).astype(jnp.int32)
    return Share(jnp.where(steps_left == 1, masks, count), steps_left - 1)


def binomial(keys: Keys, masked: Places, steps_left: Counts) -> Share:
    """Returns as many as are revealed if each mask is with probability 1 − s/t = 1/j.

    That gives each mask a step that is uniform among those left (Sahoo et al., 2024).
    """
    step = (uniform(keys, masked.shape[1]) * steps_left[:, None]).astype(jnp.int32)
    first = step.min(axis=1, where=masked, initial=jnp.iinfo(jnp.int32).max)
    count = (masked & (step == first[:, None])).sum(axis=1)
    return Share(count, steps_left - 1 - first)


def entropy(log_probabilities: Float[Array, "few vocabulary"]) -> Float[Array, "few"]:
    """Returns −Σ p log p."""
    return jax.scipy.special.entr(jnp.exp(log_probabilities)).sum(axis=1)


def margin(log_probabilities: Float[Array, "few vocabulary"]) -> Float[Array, "few"]:
    """Returns the difference between the two largest probabilities (Kim et al., 2025)."""
    first, second = jnp.exp(jax.lax.top_k(log_probabilities, 2)[0]).T
    return first - second


def best_places(scores: Scores, among: Places, count: Counts) -> Places:
    """Returns the `count` places of `among` that score highest."""
    ranks = jnp.where(among, -scores, jnp.inf).argsort(axis=1).argsort(axis=1)
    return among & (ranks < count[:, None])


def within_entropy_bound(scores: Scores, among: Places, entropies: Scores, bound: float) -> Counts:
    """Returns the most places, best first, for which Σ H − max H ≤ `bound` (Ben-Hamu et al., 2025).

    That sum bounds the error of drawing their tokens independently.
    """
    order = jnp.where(among, -scores, jnp.inf).argsort(axis=1)
    ordered = jnp.take_along_axis(entropies, order, axis=1)
    excess = ordered.cumsum(axis=1) - jax.lax.cummax(ordered, axis=1)
    return ((excess <= bound) & jnp.take_along_axis(among, order, axis=1)).sum(axis=1)
