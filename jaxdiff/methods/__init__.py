"""The methods, a file each: a loss and a sampler, which see a network only through a protocol."""

from jaxdiff.methods.registry import METHODS

METHODS.import_built_in(__name__)
