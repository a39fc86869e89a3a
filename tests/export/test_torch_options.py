"""An export's sampler has its own code to resolve options, which must stay equal to ours."""

import itertools

import pytest

from jaxdiff import config as configs
from jaxdiff.errors import UserError
from jaxdiff.export import hugging_face, torch_sampler

CHOICES = [
    [{}, *({"sampler": name} for name in ("paper", "confidence", "jacobi", "verified"))],
    [{}, {"temperature": 0}, {"temperature": 0.5}, {"top_k": 3}, {"min_p": 0.1}, {"greedy": True}],
    [{}, {"steps": 3}, {"threshold": 0.9}, {"threshold": 1}, {"tolerance": 1}, {"candidates": 3}],
]
NOT_IN_PYTORCH = {"quantize", "window", "drafts"}
SAVED = [
    {"sampler": "paper"},
    {"sampler": "confidence", "threshold": 0.5, "greedy": False, "temperature": 0.7},
    {"sampler": "jacobi", "tolerance": 2.0, "lookahead": 2},
    {"sampler": "verified"},
]


@pytest.mark.parametrize("saved", SAVED)
def test_an_export_resolves_options_as_jaxdiff_does(saved):
    config = configs.defaults("two_step")
    config.method.update(shifted=True, objective="cross_entropy")
    config.sample.update(saved)
    settings = configs.freeze(config)
    exported = hugging_face.sampling_options(settings)
    for parts in itertools.product(*CHOICES):
        given = {key: x for part in parts for key, x in part.items()}
        try:
            sampler, ours = configs.sampler_for(settings, given)
        except UserError:
            ours = None
        try:
            theirs = torch_sampler._resolved(exported, given)
            torch_sampler._check(theirs)
        except ValueError:
            theirs = None
        assert bool(ours) == bool(theirs), given
        for key in ["sampler", *sampler.defaults().keys() - NOT_IN_PYTORCH] if ours else ():
            assert ours[key] == theirs[key], (given, key)


@pytest.mark.parametrize(
    "given", [{"temperature": -1.0}, {"top_p": 0.0}, {"top_k": -1}, {"sampler": "jacobi"}]
)
def test_an_export_refuses_by_name_an_option_that_mdm_cannot_run(given):
    exported = hugging_face.sampling_options(configs.freeze(configs.defaults("mdm")))
    with pytest.raises(ValueError, match=next(iter(given))):
        torch_sampler._check(torch_sampler._resolved(exported, given))
