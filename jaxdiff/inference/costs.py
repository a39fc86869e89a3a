"""The matrix FLOPs of training and sampling, for profiles and plans. Lengths are in tokens."""

from collections.abc import Iterable

from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import NetworkSpec
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.options import Choice


def training_flops(spec: NetworkSpec, sources: Iterable[float], inputs: Iterable[float]) -> float:
    """Returns the FLOPs of one forward and backward pass over some rows.

    Their decoder reads `inputs` tokens after the start token. The backward pass is twice the
    forward one, or as large if adapters spare it the matrices' gradients.
    """
    forward = sum(
        spec.forward_flops(source, read + 1) for source, read in zip(sources, inputs, strict=True)
    )
    return forward * (2 if spec.lora_rank else 3)


def sampling_passes(model_spec: ModelSpec, choice: Choice, output: int) -> int:
    """Returns how many the sampler may take. Its option `steps` may be 0, for one a token."""
    one_a_token = output + 1
    passes = choice.options["steps"] or one_a_token
    return min(passes, one_a_token) if _has_cache(model_spec, choice) else passes


def sampling_flops(model_spec: ModelSpec, choice: Choice, source: int, output: int) -> float:
    """Returns the FLOPs of the source and every pass. Skipped work counts; rejected does not."""
    flops = model_spec.network_spec.forward_flops
    if _has_cache(model_spec, choice):
        return flops(source, output + 2)
    width = model_spec.task.room + 2 if model_spec.method.needs.full_canvas else output / 2 + 1
    if model_spec.method.needs.gap_slots:
        width = output + 3
    encoding = 0 if model_spec.network_spec.is_masked_lm else flops(source, 0)
    each_pass = flops(source, width) - encoding
    return encoding + sampling_passes(model_spec, choice, output) * each_pass


def _has_cache(model_spec: ModelSpec, choice: Choice) -> bool:
    return bool(model_spec.method.needs.causal) or isinstance(choice.sampler, LeftToRight)
