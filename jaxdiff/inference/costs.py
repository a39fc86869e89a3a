"""The matrix FLOPs of training and sampling, for profiles and plans. Lengths are in tokens."""

from collections.abc import Iterable
from typing import Any

from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import NetworkSpec
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.options import Choice
from jaxdiff.utils.integers import ceil_divide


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
    if isinstance(choice.sampler, BlockSampler):
        size = choice.sampler.size(model_spec.method, model_spec.task)
        return ceil_divide(one_a_token, size) * min(size, choice.sampler.steps)
    passes = choice.options["steps"] or one_a_token
    return min(passes, one_a_token) if _has_cache(model_spec, choice) else passes


def sampling_flops(model_spec: ModelSpec, choice: Choice, source: int, output: int) -> float:
    """Returns the FLOPs of the source and every pass. Skipped work counts; rejected does not."""
    flops = model_spec.network_spec.forward_flops
    if _has_cache(model_spec, choice):
        return flops(source, output + 2)
    if isinstance(choice.sampler, BlockSampler):
        return _unmasking_flops(model_spec, choice, source, output)
    width = model_spec.task.room + 2 if model_spec.method.needs.full_canvas else output / 2 + 1
    if model_spec.method.needs.gap_slots:
        width = output + 3
    encoding = 0 if model_spec.network_spec.is_masked_lm else flops(source, 0)
    each_pass = flops(source, width) - encoding
    return encoding + sampling_passes(model_spec, choice, output) * each_pass


def _unmasking_flops(model_spec: ModelSpec, choice: Choice, source: int, output: int) -> float:
    """Each pass projects one block, and reads as much as its cache leaves."""
    sampler: Any = choice.sampler
    flops = model_spec.network_spec.forward_flops
    size = sampler.size(model_spec.method, model_spec.task)
    passes = sampling_passes(model_spec, choice, output)
    blocks = ceil_divide(output + 1, size)
    rest = output + 1 - size + source * getattr(model_spec.method, "joint", False)
    mode = sampler.mode(model_spec.method)
    whole_passes = {"none": passes, "prefix": blocks, "dual": blocks}.get(mode, 1)
    beside_the_block = output / 2 if mode == "prefix" else 0
    return passes * flops(beside_the_block, size) + whole_passes * flops(max(rest, 0), 0)


def _has_cache(model_spec: ModelSpec, choice: Choice) -> bool:
    return bool(model_spec.method.needs.causal) or isinstance(choice.sampler, LeftToRight)
