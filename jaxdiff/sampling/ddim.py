"""The sampler of Asada and Miwa (2025), after DDIM (Song et al., 2021).

At each of N evenly spaced times t it masks its guess afresh, keeping a token with probability ᾱ_t,
and takes the network's argmax as the next guess.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.ops.skipping import argmax_where
from jaxdiff.types import Canvas, Head, Hidden, Keys, Output, Sampler
from jaxdiff.utils import token_rows


def sampler(
    read: Callable[[Canvas], Hidden],
    head: Head,
    masks: Canvas,
    keep_probability: Float[Array, "timesteps+1"],
    read_output: Callable[[Canvas], Output],
    num_steps: int,
    candidates: int,
) -> Sampler:
    """Starts from the canvas `masks`. `keep_probability` is ᾱ_t, and `read` is a pass."""
    times = schedules.strided_times(len(keep_probability) - 1, num_steps)
    keep_next = jnp.append(keep_probability[times[1:]], 1.0)
    return Sampler(
        steps=num_steps,
        init=lambda: masks,
        step=functools.partial(step, read, head, masks, keep_next),
        finish=read_output,
        draft=token_rows.whole,
        candidates=candidates,
    )


def step(
    read: Callable[[Canvas], Hidden],
    head: Head,
    masks: Canvas,
    keep_next: Float[Array, "steps"],
    canvas: Canvas,
    index: Int[Array, ""],
    keys: Keys,
) -> Canvas:
    """It draws the next step's mask first, so as not to predict tokens that would be hidden."""
    kept = noising.survivors(keys, keep_next[index], canvas.shape[1])
    return jnp.where(kept, argmax_where(kept, read(canvas), head), masks)
