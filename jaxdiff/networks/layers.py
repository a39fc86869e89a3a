"""What the networks have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from jaxdiff.networks import rope
from jaxdiff.ops import projection, rounded
from jaxdiff.ops.attention import Heads
from jaxdiff.ops.tuned import unfused
from jaxdiff.types import Head, Matrix, Positions

T = TypeVar("T")

TIME_FEATURES = 32


@dataclass(frozen=True)
class Runtime:
    """Settings that may change while the weights stay the same."""

    dtype: str = "float32"  # of matmuls; weights, norms and the residual stream stay in float32
    dropout: float = 0.0
    attention_dropout: float = 0.0
    head_kernel: bool = False
    cudnn: bool = False
    rematerialize: bool = False
    rounded: bool = False  # whether a float32 network's large products go through `ops.rounded`

    def run_layer(self, layer: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls the layer, and under `rematerialize` calls it again in the backward pass."""

        def run() -> T:
            return layer(*arguments, **options)

        return jax.checkpoint(run)() if self.rematerialize else run()

    def head(self, table: Array, bias: Array) -> Head:
        """A vocabulary projection in this type, and with these kernels."""
        return Head(table, bias, self.dtype, self.head_kernel, rounded=self.rounded)


class GatedFactor(NamedTuple):
    """An adapter's B, for an update that acts at some tokens only."""

    values: Float[Array, "rank outputs"]
    where: Bool[Array, "batch length"]


class Linear(nnx.Linear):
    """`lora.attach` may give it an adapter. Applying the two apart saves the kernel's gradient.

    For sampling, its kernel may be a `Matrix`.
    """

    adapter: nnx.LoRA

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel = self.kernel.get_value()
        if isinstance(kernel, Matrix):
            bias = 0.0 if self.bias is None else self.bias[...]
            outputs = (projection.project(inputs, kernel) + bias).astype(self.dtype)
        else:
            outputs = super().__call__(inputs, out_sharding)
        if not hasattr(self, "adapter"):
            return outputs
        b = self.adapter.lora_b.get_value()
        if not isinstance(b, GatedFactor):
            return unfused(outputs) + unfused(self.adapter(inputs))
        x, a, values = (y.astype(self.dtype) for y in (inputs, self.adapter.lora_a[...], b.values))
        return unfused(outputs) + jnp.where(b.where[..., None], unfused(x @ a @ values), 0)


def linear(
    inputs: int,
    outputs: int,
    runtime: Runtime,
    rngs: nnx.Rngs,
    scale: float = 1.0,
    bias: bool = True,
) -> Linear:
    """A layer that can take an adapter. Its outputs start with `scale` times its inputs' spread."""
    init = jax.nn.initializers.normal(scale * inputs**-0.5)
    dtype = jnp.dtype(runtime.dtype)
    product = _rounded_product if runtime.rounded else jax.lax.dot_general
    return Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        kernel_init=init,
        dot_general=product,
        rngs=rngs,
    )


def _rounded_product(inputs: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    return rounded.matmul(inputs, kernel)


def layer_norm(
    width: int, rngs: nnx.Rngs, epsilon: float = 1e-5, bias: bool = True
) -> nnx.LayerNorm:
    """As PyTorch computes it."""
    return nnx.LayerNorm(width, epsilon=epsilon, use_bias=bias, use_fast_variance=False, rngs=rngs)


def rms_norm(width: int, rngs: nnx.Rngs, epsilon: float) -> nnx.RMSNorm:
    """x/√(mean(x²) + ε), times a learned scale."""
    return nnx.RMSNorm(width, epsilon=epsilon, rngs=rngs)


def embedding(rows: int, width: int, rngs: nnx.Rngs) -> nnx.Embed:
    """A table whose rows start at about unit length."""
    return nnx.Embed(rows, width, embedding_init=jax.nn.initializers.normal(width**-0.5), rngs=rngs)


def rotate(x: Heads, positions: Positions, base: float = 10_000.0) -> Heads:
    """Applies RoPE (Su et al., 2021) with the frequencies base^(−2i/depth)."""
    return apply_rope(x, positions, rope.plain(x.shape[-1], base))


def apply_rope(x: Heads, positions: Positions, frequencies: rope.Frequencies) -> Heads:
    """Rotates coordinates i and i + depth/2 by position·frequencies[i]."""
    angles = positions[:, None, :, None] * frequencies
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def time_features(time: Float[Array, "batch"]) -> Float[Array, "batch features"]:
    """Counts follow powers of t, so the features are of log t."""
    angles = jnp.log(time)[:, None] * jnp.geomspace(0.1, 8.0, TIME_FEATURES // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
