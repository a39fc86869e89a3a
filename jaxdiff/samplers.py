"""The built-in samplers as objects, to pass as `sampler=` or to derive from."""

from jaxdiff.sampling.beam_search import BeamSearch
from jaxdiff.sampling.confidence import Confidence
from jaxdiff.sampling.ddim import Ddim
from jaxdiff.sampling.insertion_confidence import InsertionConfidence
from jaxdiff.sampling.jacobi import Jacobi
from jaxdiff.sampling.jumps import Jumps
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.unmask import Unmask
from jaxdiff.sampling.verified import Verified

__all__ = [
    "BeamSearch",
    "Confidence",
    "Ddim",
    "InsertionConfidence",
    "Jacobi",
    "Jumps",
    "LeftToRight",
    "Unmask",
    "Verified",
]
