"""`sampler=ddim`: the sampler of Asada and Miwa (2025), after DDIM (Song et al., 2021)."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from jaxdiff.diffusion import noising, schedules
from jaxdiff.sampling.base import has_sampler
from jaxdiff.sampling.canvas import CanvasSampler, Denoiser
from jaxdiff.types import Canvas, Index, Keys
from jaxdiff.utils.randomness import fold


@dataclass(frozen=True)
class Ddim(CanvasSampler, algorithm="ddim"):
    """At each of N evenly spaced times t, predicts every token and keeps it with probability ᾱ_t.

    The others are masked afresh, so any token may change until the last step.
    """

    greedy: bool = True

    def step(self, model: Denoiser, state: Canvas, index: Index, keys: Keys) -> Canvas:
        timesteps = model.method.timesteps
        keep_probability = schedules.keep_probabilities(timesteps, model.method.final_mask_rate)
        next_time = jnp.ravel(schedules.strided_time(timesteps, index + 1, self.steps))
        # The mask is drawn first, so as not to predict tokens that it would hide.
        kept = noising.survivors(keys, keep_probability[next_time], state.shape[1])
        kept &= model.given == model.mask
        tokens = model.choose(self, fold(keys, "token"), kept, model.read(state))
        return jnp.where(kept, tokens, model.given)

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        if not has_sampler(method, Ddim):
            return "follows the noise schedule of two_step, and so needs such a model"
        return super().cannot_run(method, causal)
