"""The methods, by the word that selects them."""

from jaxdiff.methods.two_step import TwoStep
from jaxdiff.types import Method

METHODS: dict[str, type[Method]] = {"two_step": TwoStep}
