"""Forms and sizes that were chosen for one processor. None of them changes a result."""

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxdiff.distributed import sharding

CPU_CORE_FLOPS = 5e10  # what a training step sustains on one recent x86 core, roughly


def exact_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """x·Φ(x). That of `jax.nn.gelu` goes through erfc, which is several times slower on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def unfused(product: Array) -> Array:
    """Keeps XLA from fusing a matmul with what follows, forwards or backwards.

    A CPU is slower with a matrix and its adapter fused. For a GPU, XLA cannot tile a matmul's
    gradient once that of a split is fused into it.
    """
    return jax.lax.optimization_barrier(product)


def busy_positions() -> int:
    """About how many positions at a time keep one device's matmuls busy."""
    return 128 if sharding.on_cpu() else 1024


def default_microbatch_size(mesh: Mesh) -> int:
    """Rows on one device at a time. A CPU gains more from less padding than from larger matmuls."""
    return 2 if sharding.on_cpu(mesh) else 32
