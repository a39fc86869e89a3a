"""The pure, jittable parts, for research. docs/interface.md lists them."""

from jaxdiff.diffusion.noising import binomial_deletion, gap_counts, poisson_deletion, replace_randomly, survivors
from jaxdiff.methods import METHODS
from jaxdiff.sampling.driver import run as run_sampler
from jaxdiff.sampling.exposure_bias import blank_prompt
from jaxdiff.types import Batch, Deletion, Head, Network, Task, Tokens, Vocabulary
from jaxdiff.utils.randomness import row_keys

__all__ = [
    "METHODS",
    "Batch",
    "Deletion",
    "Head",
    "Network",
    "Task",
    "Tokens",
    "Vocabulary",
    "binomial_deletion",
    "blank_prompt",
    "gap_counts",
    "poisson_deletion",
    "replace_randomly",
    "row_keys",
    "run_sampler",
    "survivors",
]
