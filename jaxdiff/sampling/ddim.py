"""The sampler of Asada and Miwa (2025), after DDIM (Song et al., 2021).

At each of N evenly spaced times t it masks its guess afresh, keeping a token with probability ᾱ_t,
and takes the network's prediction as the next guess. In the paper that is the argmax.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.diffusion import noising, schedules
from jaxdiff.sampling.forms import FormHead
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.types import Canvas, Head, Hidden, Keys, Output, Places, Sampler
from jaxdiff.utils import token_rows
from jaxdiff.utils.randomness import fold


class Process(NamedTuple):
    """What stays the same from step to step."""

    read: Callable[[Canvas], Hidden]  # a pass
    head: FormHead
    choice: TokenChoice
    given: Canvas  # to start from, with a `mask` at each place to fill
    mask: int
    keep_probability: Float[Array, "timesteps+1"]  # ᾱ_t
    num_steps: int


def sampler(process: Process, read_output: Callable[[Canvas], Output], candidates: int) -> Sampler:
    """Any token may change until the last step."""
    return Sampler(
        steps=process.num_steps,
        init=lambda: process.given,
        step=functools.partial(step, process),
        finish=read_output,
        draft=token_rows.whole,
        candidates=candidates,
    )


def step(process: Process, canvas: Canvas, index: Int[Array, ""], keys: Keys) -> Canvas:
    """It draws the next step's mask first, so as not to predict tokens that would be hidden."""
    read, head, choice, given, mask, keep_probability, num_steps = process
    next_time = schedules.strided_time(len(keep_probability) - 1, index + 1, num_steps)
    kept = noising.survivors(keys, keep_probability[next_time], canvas.shape[1]) & (given == mask)
    hidden = read(canvas)

    def choose(wanted: Places, head: Head) -> Canvas:
        return choice.choose_where(fold(keys, "token"), wanted, hidden, head)

    return jnp.where(kept, head.apply(kept, choose), given)
