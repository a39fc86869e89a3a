"""The pure, jittable parts, for research. docs/interface.md lists them."""

from jaxdiff.methods import METHODS
from jaxdiff.methods.own_path import blank_prompt
from jaxdiff.noising import binomial_deletion, gap_counts, poisson_deletion, replace_randomly, survivors
from jaxdiff.randomness import row_keys
from jaxdiff.sampling import run as run_sampler
from jaxdiff.types import Batch, Deletion, Head, Network, Task, Tokens, Vocabulary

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
