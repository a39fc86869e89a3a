"""Forms and sizes that were chosen for one processor. They change only how a result is rounded."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxdiff.distributed import hardware, sharding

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


def by_columns(multiply: Callable[[Array], Array], tokens: Array) -> Array:
    """multiply(tokensᵀ)ᵀ, for a product that has the weights on its left.

    A CPU repacks a matmul's right operand each time, which for a few tokens costs more than the
    products. The barriers keep XLA from folding the transposes back in.
    """
    count = len(tokens)
    if count == 1 and tokens.dtype != jnp.float32:  # That would take a far slower path.
        tokens = jnp.pad(tokens, ((0, 1), (0, 0)))
    return unfused(multiply(unfused(tokens.T))).T[:count]


def draft_window(rows: int, masks: int, skips: bool) -> int:
    """The most drafts that a pass should verify, with `masks` masks after each token.

    A network that `skips` pays only for the drafts that are worth reading, but XLA's small
    operations still take the whole window.
    """
    if sharding.on_cpu() and not skips:
        return 3
    cheap_tokens, most = (32, 7) if skips else (256, 15)
    return min(max(cheap_tokens // (rows * (masks + 1)) - 1, 3), most)


def affords_masks(rows: int) -> bool:
    """Whether a network's own guesses save more than their masks cost. On a CPU they do not."""
    return rows <= 16 and not sharding.on_cpu()


def busy_positions() -> int:
    """About how many positions at a time keep one device's matmuls busy."""
    return 128 if sharding.on_cpu() else 1024


def rounds(width: int, mesh: Mesh | None) -> bool:
    """Whether training gains from `ops.rounded`: on a CPU with AMX, unless products are small."""
    return sharding.on_cpu(mesh) and width >= 512 and hardware.has_amx()


def default_microbatch_size(mesh: Mesh) -> int:
    """Rows on one device at a time. A CPU gains more from less padding than from larger matmuls."""
    return 2 if sharding.on_cpu(mesh) else 32
