"""All of a model but its weights and tokenizer. It is hashable, and keys compiled functions."""

from dataclasses import dataclass

from jax.sharding import Mesh

from jaxdiff import networks
from jaxdiff.distributed import sharding
from jaxdiff.networks import NetworkSpec
from jaxdiff.networks.gating import Gated
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops import kernel_choice, tuned
from jaxdiff.settings import ModelSettings
from jaxdiff.types import Method, Network, Params, Task


@dataclass(frozen=True)
class ModelSpec:
    """A method on a network, for a task."""

    method: Method
    task: Task
    network_spec: NetworkSpec
    runtime: Runtime

    def network(self, params: Params) -> Network:
        """The network with these weights."""
        if self.method.needs.drafts_only:
            return Gated(self.network_spec, self.runtime, params, self.task.vocabulary.pad)
        return networks.bind(self.network_spec, self.runtime, params)


def choose_runtime(
    model: ModelSettings,
    network_spec: NetworkSpec,
    mesh: Mesh | None = None,
    *,
    training: bool,
    rematerialize: bool = False,
    check_kernels: bool = True,
) -> Runtime:
    """The type and the kernels for the devices of `mesh`, or else for those that are here.

    With `check_kernels`, each kernel first runs against its plain version.
    """
    dtype = model.dtype
    if dtype == "auto":
        dtype = "float32" if sharding.on_cpu(mesh) else "bfloat16"
    attention_dropout = model.attention_dropout if training else 0.0
    depth = network_spec.attention_depth()
    use = kernel_choice.Use(dtype, network_spec.width, network_spec.heads, attention_dropout, depth)
    fused = kernel_choice.choose(model.kernels, use, sharding.on_gpu(mesh), check_kernels)
    return Runtime(
        dtype=dtype,
        dropout=model.dropout if training else 0.0,
        attention_dropout=attention_dropout,
        head_kernel="head" in fused,
        cudnn="attention" in fused,
        rematerialize=rematerialize,
        rounded=training and model.dtype == "auto" and tuned.rounds(network_spec.width, mesh),
    )
