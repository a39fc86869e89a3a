"""The pure, jittable parts, and the means to add a method, a network or a sampler.

docs/interface.md lists them, and docs/extending.md shows them in use.
"""

from jaxdiff.data.damage import register_damage
from jaxdiff.diffusion.noising import (
    binomial_deletion,
    gap_counts,
    poisson_deletion,
    replace_randomly,
    survivors,
)
from jaxdiff.methods.registry import METHODS, register_method
from jaxdiff.networks.base import Decoder, NetworkRequest, NetworkSpec, register_network
from jaxdiff.networks.layers import Runtime, linear
from jaxdiff.ops.vocabulary_head import cross_entropy, forbid
from jaxdiff.sampling.base import SamplerSpec, register_sampler
from jaxdiff.sampling.canvas import CanvasSampler
from jaxdiff.sampling.driver import run as run_sampler
from jaxdiff.sampling.token_choice import TokenChoice, traced
from jaxdiff.types import (
    Batch,
    Deletion,
    Framing,
    Head,
    Loss,
    Needs,
    Network,
    Output,
    Prefix,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils.randomness import fold, row_keys, uniform
from jaxdiff.utils.token_rows import blank_prompt, read_output, terminate

__all__ = [
    "METHODS",
    "Batch",
    "CanvasSampler",
    "Decoder",
    "Deletion",
    "Framing",
    "Head",
    "Loss",
    "Needs",
    "Network",
    "NetworkRequest",
    "NetworkSpec",
    "Output",
    "Prefix",
    "Prompt",
    "Runtime",
    "Sampler",
    "SamplerSpec",
    "Task",
    "TokenChoice",
    "Tokens",
    "Vocabulary",
    "binomial_deletion",
    "blank_prompt",
    "cross_entropy",
    "fold",
    "forbid",
    "gap_counts",
    "linear",
    "poisson_deletion",
    "read_output",
    "register_damage",
    "register_method",
    "register_network",
    "register_sampler",
    "replace_randomly",
    "row_keys",
    "run_sampler",
    "survivors",
    "terminate",
    "traced",
    "uniform",
]
