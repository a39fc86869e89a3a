"""How much noise there is at each time."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def keep_probabilities(timesteps: int, final_rate: float) -> Float[Array, "timesteps+1"]:
    """ᾱ_t for t = 0…T, when step t masks a token with probability γ_t = final_rate·t/T."""
    return jnp.asarray(np.cumprod(1 - np.linspace(0, final_rate, timesteps + 1)), jnp.float32)


def strided_times(timesteps: int, steps: int) -> Int[Array, "steps"]:
    """Evenly spaced from T down, never reaching 0."""
    return jnp.asarray(timesteps - np.arange(steps) * timesteps // steps)
