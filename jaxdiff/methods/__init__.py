"""The methods, by the word that selects them."""

from jaxdiff.methods.arm import Arm
from jaxdiff.methods.dilm_m import DilmM
from jaxdiff.methods.dilm_s import DilmS
from jaxdiff.methods.ilm import Ilm
from jaxdiff.methods.mdm import Mdm
from jaxdiff.methods.two_step import TwoStep
from jaxdiff.types import Method

METHODS: dict[str, type[Method]] = {
    "two_step": TwoStep,
    "dilm_s": DilmS,
    "dilm_m": DilmM,
    "ilm": Ilm,
    "mdm": Mdm,
    "arm": Arm,
}
