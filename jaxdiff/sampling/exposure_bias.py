"""For the methods whose drafts line up with the gold text: what their own mistakes cost them."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxdiff.sampling import driver
from jaxdiff.types import Keys, Prompt, Sampler, Task, Tokens
from jaxdiff.utils.randomness import fold

STEPS = 8


def blank_prompt(task: Task, source: Tokens) -> Prompt:
    rows = len(source.ids)
    given = Tokens(jnp.full((rows, task.room), task.vocabulary.pad), jnp.zeros(rows, jnp.int32))
    return Prompt(source, given, jnp.tile(jnp.arange(task.room + 1) == 0, (rows, 1)), jnp.zeros(rows))


def random_draft(sampler: Sampler, keys: Keys) -> Int[Array, "batch length"]:
    """For each row, the draft at one of the sampler's steps."""
    drafts = driver.run_recorded(sampler, fold(keys, "path"))[1].ids
    step = jax.vmap(lambda key: jax.random.randint(key, (), 0, sampler.steps))(fold(keys, "step"))
    return jnp.take_along_axis(drafts, step[None, :, None], axis=0)[0]
