"""Forms and sizes that were chosen for one processor. They change only how a result is rounded."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxdiff.distributed import hardware, sharding
from jaxdiff.ops import cpu

CPU_CORE_FLOPS = 1.5e11  # what a training step sustains on one recent x86 core, roughly
TINY_TABLE = 2**20  # weights of a vocabulary projection


def exact_gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Returns x·Φ(x). `jax.nn.gelu` goes through erfc, which is several times slower on a CPU."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def unfused(product: Array) -> Array:
    """Keeps XLA from fusing a matmul with what follows, forwards or backwards.

    A CPU is slower with a matrix and its adapter fused. For a GPU, XLA cannot tile a matmul's
    gradient once that of a split is fused into it.
    """
    return jax.lax.optimization_barrier(product)


def by_columns(multiply: Callable[[Array], Array], tokens: Array) -> Array:
    """Returns multiply(tokensᵀ)ᵀ, for a product that has the weights on its left.

    A CPU repacks a matmul's right operand each time, which for a few tokens costs more than the
    products. The barriers keep XLA from folding the transposes back in.
    """
    count = len(tokens)
    if count == 1 and tokens.dtype != jnp.float32:  # That would take a far slower path.
        tokens = jnp.pad(tokens, ((0, 1), (0, 0)))
    return unfused(multiply(unfused(tokens.T))).T[:count]


def draft_window(rows: int, masks: int, skips: bool) -> int:
    """Returns the most drafts that a pass should verify, with `masks` masks after each token.

    A network that `skips` pays only for the drafts that are worth reading, but XLA's small
    operations still take the whole window.
    """
    if sharding.on_cpu() and not skips:
        return 3
    cheap_tokens, most = (32, 7) if skips else (256, 15)
    return min(max(cheap_tokens // (rows * (masks + 1)) - 1, 3), most)


def affords_masks(rows: int) -> bool:
    """Returns whether a network's own guesses save more than their masks cost: never on a CPU."""
    return rows <= 16 and not sharding.on_cpu()


def lookahead(rows: int, most: int, weights: int) -> int:
    """Returns the most guesses k for which a pass of (k + 1)² tokens a row is still cheap.

    A pass is cheap while it waits for its weights, and not for arithmetic. `weights` is the size of
    the vocabulary table: a tiny network waits for neither.
    """
    if weights < TINY_TABLE:
        return most
    cheap_tokens = 16 if sharding.on_cpu() else 512
    return min(max(math.isqrt(cheap_tokens // rows) - 1, 0), most)


def busy_positions() -> int:
    """Returns about how many positions at a time keep one device's matmuls busy."""
    return 128 if sharding.on_cpu() else 1024


def is_wide_on_cpu(width: int, mesh: Mesh | None) -> bool:
    """Returns whether training gains from the CPU's kernels and types, as small products do not."""
    return sharding.on_cpu(mesh) and width >= 512


def rounded_type(has_kernels: bool) -> str:
    """Returns the type of `ops.rounded` that this processor multiplies fastest, or "" for none."""
    if hardware.has_amx():
        return "bfloat16"
    return "int16" if has_kernels and cpu.multiplies_int16() else ""


def default_microbatch_size(mesh: Mesh) -> int:
    """Rows on one device at a time. A CPU gains more from less padding than from larger matmuls."""
    return 2 if sharding.on_cpu(mesh) else 32
