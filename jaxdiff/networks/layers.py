"""What the networks have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.networks import rope
from jaxdiff.ops import projection, rounded
from jaxdiff.ops.attention import Heads, Kernel
from jaxdiff.ops.cpu import rows
from jaxdiff.ops.tuned import unfused
from jaxdiff.types import Head, Packed, Positions, Table

T = TypeVar("T")

TIME_FEATURES = 32


@dataclass(frozen=True)
class Runtime:
    """Settings that may change while the weights stay the same."""

    dtype: str = "float32"  # of matmuls; weights, norms and the residual stream stay in float32
    dropout: float = 0.0
    attention_dropout: float = 0.0
    head_kernel: bool = False
    attention: Kernel = "plain"
    rematerialize: bool = False
    rounded: str = ""  # the type, if a float32 network's large products go through `ops.rounded`
    cpu_kernels: bool = False  # those of `ops.cpu`, which have no gradient

    def run_layer(self, layer: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Calls the layer, and under `rematerialize` calls it again in the backward pass."""

        def run() -> T:
            return layer(*arguments, **options)

        return jax.checkpoint(run)() if self.rematerialize else run()

    def head(self, table: Table, bias: Array) -> Head:
        """Returns a vocabulary projection in this type, and with these kernels."""
        if not isinstance(table, Packed):
            return Head(table, bias, self.dtype, self.head_kernel, rounded=self.rounded)
        # The compiler drops the unpacked table, unless a researcher's own code reads it.
        return Head(projection.rows(table, jnp.arange(len(bias))), bias, self.dtype, packed=table)


class GatedFactor(NamedTuple):
    """An adapter's B, for an update that acts at some tokens only."""

    values: Float[Array, "rank outputs"]
    where: Bool[Array, "batch length"]


class Linear(nnx.Linear):
    """`lora.attach` may give it an adapter. Applying the two apart saves the kernel's gradient.

    Its kernel may be packed: see `networks.packing`.
    """

    adapter: nnx.LoRA

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if self.is_packed:
            return apply_each(inputs, self)[0]
        return self.adapted(inputs, super().__call__(inputs, out_sharding))

    @property
    def is_packed(self) -> bool:
        return isinstance(self.kernel.get_value(), Packed)

    def adapted(self, inputs: Array, outputs: Array) -> Array:
        """Adds the update of any adapter to the matrix's own outputs."""
        if not hasattr(self, "adapter"):
            return outputs
        b = self.adapter.lora_b.get_value()
        factors = self.adapter.lora_a[...], b.values if isinstance(b, GatedFactor) else b
        update = inputs.astype(self.dtype)
        for factor in factors:
            contracted = ((update.ndim - 1,), (0,)), ((), ())
            update = self.dot_general(update, factor.astype(self.dtype), contracted)
        if isinstance(b, GatedFactor):
            return unfused(outputs) + jnp.where(b.where[..., None], unfused(update), 0)
        return unfused(outputs) + unfused(update)


def apply_each(inputs: Array, *layers: Linear) -> list[Array]:
    """Returns each layer's outputs for the same inputs. A CPU kernel makes one product of them."""
    if not layers[0].is_packed:
        return [layer(inputs) for layer in layers]
    matrices: Any = [layer.kernel.get_value() for layer in layers]
    biases = [None if layer.bias is None else layer.bias[...] for layer in layers]
    dtype = jnp.dtype(layers[0].dtype).name
    products = projection.project(inputs, matrices, biases, dtype)
    return [x.adapted(inputs, y.astype(dtype)) for x, y in zip(layers, products, strict=True)]


class Embedding(nnx.Embed):
    """Its table may be packed: see `networks.packing`."""

    @property
    def table(self) -> Table:
        return self.embedding.get_value()

    def __call__(self, inputs: Int[Array, "*ids"], out_sharding: Any = None) -> Array:
        if isinstance(self.table, Packed):
            return projection.rows(self.table, inputs)
        return super().__call__(inputs, out_sharding)


def linear(
    inputs: int,
    outputs: int,
    runtime: Runtime,
    rngs: nnx.Rngs,
    scale: float = 1.0,
    bias: bool = True,
) -> Linear:
    """Returns a layer that can take an adapter, and at first scales the spread by `scale`."""
    init = jax.nn.initializers.normal(scale * inputs**-0.5)
    dtype = jnp.dtype(runtime.dtype)

    def rounded_product(inputs: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        return rounded.matmul(inputs, kernel, runtime.rounded)

    return Linear(
        inputs,
        outputs,
        use_bias=bias,
        dtype=dtype,
        kernel_init=init,
        dot_general=rounded_product if runtime.rounded else jax.lax.dot_general,
        rngs=rngs,
    )


class _CpuLayerNorm(nnx.LayerNorm):
    def __call__(self, x: Array, *, mask: None = None) -> Array:  # type: ignore[override]
        bias = None if self.bias is None else self.bias[...]
        return rows.normalize(x, self.scale[...], bias, self.epsilon, centres=True)  # type: ignore[index]


class _CpuRmsNorm(nnx.RMSNorm):
    def __call__(self, x: Array, mask: None = None) -> Array:  # type: ignore[override]
        return rows.normalize(x, self.scale[...], None, self.epsilon, centres=False)  # type: ignore[index]


def layer_norm(
    width: int, runtime: Runtime, rngs: nnx.Rngs, epsilon: float = 1e-5, bias: bool = True
) -> nnx.LayerNorm:
    """Returns a layer norm that computes as PyTorch's does."""
    kind = _CpuLayerNorm if runtime.cpu_kernels else nnx.LayerNorm
    return kind(width, epsilon=epsilon, use_bias=bias, use_fast_variance=False, rngs=rngs)


def rms_norm(width: int, runtime: Runtime, rngs: nnx.Rngs, epsilon: float) -> nnx.RMSNorm:
    """Returns x/√(mean(x²) + ε), times a learned scale."""
    kind = _CpuRmsNorm if runtime.cpu_kernels else nnx.RMSNorm
    return kind(width, epsilon=epsilon, rngs=rngs)


def embedding(count: int, width: int, rngs: nnx.Rngs) -> Embedding:
    """Returns a table whose rows start at about unit length."""
    return Embedding(
        count, width, embedding_init=jax.nn.initializers.normal(width**-0.5), rngs=rngs
    )


def rotate(x: Heads, positions: Positions, runtime: Runtime, base: float = 10_000.0) -> Heads:
    """Applies RoPE (Su et al., 2021) with the frequencies base^(−2i/depth)."""
    return apply_rope(x, positions, runtime, rope.plain(x.shape[-1], base))


def apply_rope(
    x: Heads, positions: Positions, runtime: Runtime, frequencies: rope.Frequencies
) -> Heads:
    """Rotates coordinates i and i + depth/2 by position·frequencies[i]."""
    angles = positions[:, None, :, None] * frequencies
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    if runtime.cpu_kernels:
        return rows.rotate(x, cos[:, 0], sin[:, 0])
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def time_features(time: Float[Array, "batch"]) -> Float[Array, "batch features"]:
    """Returns sines and cosines of log t, since counts follow powers of t."""
    angles = jnp.log(time)[:, None] * jnp.geomspace(0.1, 8.0, TIME_FEATURES // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)
