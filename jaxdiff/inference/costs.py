"""The matrix FLOPs of training and sampling, for profiles and plans. Lengths are in tokens."""

from collections.abc import Iterable
from typing import Any

from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import NetworkSpec
from jaxdiff.sampling.drafts import is_verified


def training_flops(spec: NetworkSpec, sources: Iterable[float], inputs: Iterable[float]) -> float:
    """The FLOPs of one forward and backward pass over some rows.

    Their decoder reads `inputs` tokens after the start token. The backward pass is twice the
    forward one, or as large if adapters spare it the matrices' gradients.
    """
    forward = sum(
        spec.forward_flops(source, read + 1) for source, read in zip(sources, inputs, strict=True)
    )
    return forward * (2 if spec.lora_rank else 3)


def sampling_passes(model_spec: ModelSpec, options: Any, output: int) -> int:
    """How many the sampler may take. Its option `steps` may be 0, for one a token."""
    one_a_token = output + 1
    passes = options.steps or one_a_token
    return min(passes, one_a_token) if _has_cache(model_spec, options) else passes


def sampling_flops(model_spec: ModelSpec, options: Any, source: int, output: int) -> float:
    """Of the source once and of every pass in full, so work that is skipped counts as done.

    Rejected drafts do not count.
    """
    flops = model_spec.network_spec.forward_flops
    if _has_cache(model_spec, options):
        return flops(source, output + 2)
    width = model_spec.task.room + 2 if model_spec.method.needs.full_canvas else output / 2 + 1
    if model_spec.method.needs.gap_slots:
        width = output + 3
    encoding = 0 if model_spec.network_spec.is_masked_lm else flops(source, 0)
    each_pass = flops(source, width) - encoding
    return encoding + sampling_passes(model_spec, options, output) * each_pass


def _has_cache(model_spec: ModelSpec, options: Any) -> bool:
    return bool(model_spec.method.needs.causal) or is_verified(options)
