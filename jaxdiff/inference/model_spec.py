"""All of a model but its weights and tokenizer. It is hashable, and keys compiled functions."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxdiff import networks
from jaxdiff.distributed import sharding
from jaxdiff.methods.drafter import Drafter
from jaxdiff.networks import NetworkSpec, dflash, packing
from jaxdiff.networks.composed import with_gated_adapters, with_skipping
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.paged import with_paged_cache
from jaxdiff.ops import cpu, kernel_choice, tuned
from jaxdiff.ops.attention import Kernel
from jaxdiff.settings import ModelSettings
from jaxdiff.types import Method, Network, Params, Task


@dataclass(frozen=True)
class ModelSpec:
    """A method on a network, for a task."""

    method: Method
    task: Task
    network_spec: NetworkSpec
    runtime: Runtime
    drafter: dflash.DFlashSpec | None = dataclasses.field(default=None, kw_only=True)
    paged: bool = dataclasses.field(default=False, kw_only=True)  # see `networks.paged`

    @property
    def gates_adapters(self) -> bool:
        """Whether its adapters act at masks alone, so that the model's own text stays as it is."""
        return isinstance(self.method, Drafter)

    def network(self, params: Params) -> Network:
        """Returns the network with these weights, which may be packed."""
        return (
            with_skipping(self._bind, params)
            if packing.PASS_COSTS in params
            else self._bind(params)
        )

    def _bind(self, params: Params) -> Any:
        spec = self.network_spec
        if self.gates_adapters:
            return with_gated_adapters(spec, self.runtime, params, self.task.vocabulary.pad)
        net: Any = networks.bind(spec, self.runtime, params)
        if self.paged:
            return with_paged_cache(net)
        if not self.drafter:
            return net
        drafter: Any = networks.bind(self.drafter, self.runtime, params[dflash.WEIGHTS])  # type: ignore[arg-type]
        return dflash.with_drafter(net, drafter)

    def with_cpu_kernels(self, mesh: Mesh) -> "ModelSpec":
        """Returns the model for sampling alone, on the CPU kernels wherever they apply."""
        if not (sharding.on_cpu(mesh) and self.runtime.dtype == "float32" and cpu.is_built()):
            return self
        return dataclasses.replace(
            self, runtime=dataclasses.replace(self.runtime, cpu_kernels=True, attention="cpu")
        )

    def pack(self, weights: Mapping[str, Array], mesh: Mesh, int8: bool = False) -> Params:
        """Returns the weights as a sampler reads them. They are worth keeping from call to call."""
        spec = self.network_spec
        if int8 or sharding.on_cpu(mesh):
            return packing.pack(spec, self.runtime, weights, int8)
        return networks.for_sampling(spec, self.runtime, dict(weights))

    def matmul_precision(self) -> AbstractContextManager:
        """Returns a context in which a GPU does not round float32 to TF32, unlike a CPU's text."""
        return jax.default_matmul_precision("highest" if self.runtime.dtype == "float32" else None)


def sampled_spec(method: Method, trained: NetworkSpec) -> NetworkSpec:
    """Returns the network that generates: the `trained` one with its adapters merged, if it can."""
    return trained if isinstance(method, Drafter) else networks.without_adapters(trained)


def choose_runtime(
    model: ModelSettings,
    network_spec: NetworkSpec,
    mesh: Mesh | None = None,
    *,
    training: bool,
    rematerialize: bool = False,
    check_kernels: bool = True,
) -> Runtime:
    """Returns the type and the kernels for the devices of `mesh`, or else for those that are here.

    With `check_kernels`, each kernel first runs against its plain version.
    """
    dtype = model.dtype
    if dtype == "auto":
        dtype = "float32" if sharding.on_cpu(mesh) else "bfloat16"
    attention_dropout = model.attention_dropout if training else 0.0
    depth = network_spec.attention_depth()
    use = kernel_choice.Use(dtype, network_spec.width, network_spec.heads, attention_dropout, depth)
    fused = kernel_choice.choose(model.kernels, use, sharding.on_gpu(mesh), check_kernels)
    is_tuned = training and dtype == "float32" and tuned.is_wide_on_cpu(network_spec.width, mesh)
    has_kernels = is_tuned and model.kernels != "none" and cpu.is_built()
    attention: Kernel = "cpu_training" if has_kernels and not attention_dropout else "plain"
    if "attention" in fused:
        attention = "cudnn_training" if training else "cudnn"
    return Runtime(
        dtype=dtype,
        dropout=model.dropout if training else 0.0,
        attention_dropout=attention_dropout,
        head_kernel="head" in fused,
        attention=attention,
        rematerialize=rematerialize,
        rounded=tuned.rounded_type(has_kernels) if is_tuned and model.dtype == "auto" else "",
    )
