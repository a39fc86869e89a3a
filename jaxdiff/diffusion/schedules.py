"""How much noise there is at each time."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiff.types import Count, Index, Keys
from jaxdiff.utils.randomness import uniform

Time = Float[Array, "batch"]

SMALLEST_TIME = 1e-4  # in training, where the losses are weighted by 1/t


def keep_probabilities(timesteps: int, final_rate: float) -> Float[Array, "timesteps+1"]:
    """Returns ᾱ_t for t = 0…T, when step t masks a token with probability γ_t = final_rate·t/T."""
    return jnp.asarray(np.cumprod(1 - np.linspace(0, final_rate, timesteps + 1)), jnp.float32)


def strided_time(timesteps: int, index: Int[Array, "..."], steps: Count) -> Int[Array, "..."]:
    """Returns T − ⌊i·T/N⌋, where step i of N begins. The product is split to fit 32 bits."""
    high, low = jnp.divmod(index, 256)
    quotient, remainder = jnp.divmod(high * timesteps, steps)
    return timesteps - 256 * quotient - (256 * remainder + low * timesteps) // steps


@dataclass(frozen=True)
class PowerNoise:
    """σ̄(t) = final·t^power."""

    final: float
    power: float

    def total(self, t: Time) -> Time:
        """Returns σ̄(t), the noise up to time t."""
        return self.final * t**self.power

    def rate(self, t: Time) -> Time:
        """Returns σ(t) = dσ̄/dt = final·power·t^(power − 1)."""
        return self.final * self.power * t ** (self.power - 1)

    def time_of(self, total: Time) -> Time:
        """Returns the inverse of `total`: t = (σ̄/final)^(1/power)."""
        return (total / self.final) ** (1 / self.power)


@dataclass(frozen=True)
class GeometricNoise:
    """σ(t) = low·(high/low)^t, and σ̄ its integral from 0."""

    low: float
    high: float

    @property
    def final(self) -> float:
        """σ̄(1) = (high − low)/g, where g = log(high/low)."""
        return (self.high - self.low) / self._growth

    @property
    def _growth(self) -> float:
        return math.log(self.high / self.low)

    def total(self, t: Time) -> Time:
        """Returns σ̄(t) = low·(exp(g·t) − 1)/g."""
        return self.low * jnp.expm1(self._growth * t) / self._growth

    def rate(self, t: Time) -> Time:
        """Returns σ(t) = low·exp(g·t)."""
        return self.low * jnp.exp(self._growth * t)

    def time_of(self, total: Time) -> Time:
        """Returns the inverse of `total`: t = log(1 + σ̄·g/low)/g."""
        return jnp.log1p(total * self._growth / self.low) / self._growth


Noise = PowerNoise | GeometricNoise


def noise_to_empty(length: int) -> float:
    """Returns a Poisson mean four standard deviations above `length`."""
    return length + 4 * math.sqrt(length)


def training_time(keys: Keys, *shape: int) -> Float[Array, "batch ..."]:
    """Returns t ~ Uniform(SMALLEST_TIME, 1], for each row."""
    return 1 - uniform(keys, *shape) * (1 - SMALLEST_TIME)


def scoring_time(level: Float[Array, "batch"]) -> tuple[Time, Time]:
    """Returns t = level² and dt/dlevel. Weighted by 1/t, a uniform t has infinite variance."""
    level = jnp.clip(level, 1e-6, 1 - 1e-6)
    return level**2, 2 * level


def step_times(start: Time, index: Index, steps: Count, power: float = 1.0) -> tuple[Time, Time]:
    """Returns where step `index` begins and ends, on a grid from `start` down to 0.

    Step i of N begins at start·((N − i)/N)^power, so the grid is even in t^(1/power).
    """
    begins = start * jnp.ravel(((steps - index) / steps) ** power)
    ends = start * jnp.ravel(((steps - index - 1) / steps) ** power)
    return begins, ends
