"""Multi-head attention. Heads come before positions, so a sampling loop transposes nothing."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.ops.cpu import attention as cpu
from jaxdiff.ops.tuned import unfused
from jaxdiff.types import Mask, Prefix

Heads = Float[Array, "batch heads length depth"]
Bias = Float[Array, "#batch heads queries keys"]
Visible = Mask | Prefix
Kernel = Literal["plain", "cudnn", "cudnn_training", "cpu", "cpu_training"]


class KeysValues(NamedTuple):
    """What queries attend to. It may have fewer heads than they do, each shared by a group."""

    keys: Heads
    values: Heads

    @property
    def length(self) -> int:
        """How many keys a row has."""
        return self.keys.shape[2]

    def write(self, new: "KeysValues", slot: Int[Array, "#batch"] | int) -> "KeysValues":
        """Returns the cache with `new` in the slots from `slot` on: one for all rows, or each."""
        if new.keys.shape[2] != 1:
            return jax.tree.map(lambda old, x: write_rows(old, x, slot, axis=2), self, new)
        # For the slice of a single token, XLA would copy the whole cache.
        batch, heads, _, _ = self.keys.shape
        where = jnp.arange(batch)[:, None], jnp.arange(heads), jnp.reshape(slot, (-1, 1))
        return jax.tree.map(lambda old, x: old.at[where].set(x[:, :, 0]), self, new)


class Paged(NamedTuple):
    """Keys and values in a pool that all rows share. It stands in for a KeysValues."""

    keys: Float[Array, "1 heads pool depth"]
    values: Float[Array, "1 heads pool depth"]
    slots: Int[Array, "batch length"]  # in the pool, of each row's positions

    @property
    def length(self) -> int:
        """How many keys a row has."""
        return self.slots.shape[1]

    def write(self, new: KeysValues, first: Int[Array, "#batch"]) -> "Paged":
        """Returns the pool with `new` from position `first` on. Past a row's end is slot 0."""
        positions = jnp.reshape(first, (-1, 1)) + jnp.arange(new.length)
        slots = jnp.take_along_axis(self.slots, positions, axis=1, mode="fill", fill_value=0)
        where = 0, jnp.arange(self.keys.shape[1])[:, None], slots[:, None]
        keys = self.keys.at[where].set(new.keys)
        values = self.values.at[where].set(new.values)
        return Paged(keys, values, self.slots)

    def gathered(self) -> KeysValues:
        """Returns a copy of each row's keys and values, in the order of its positions."""
        return KeysValues(*(x[0][:, self.slots].swapaxes(0, 1) for x in (self.keys, self.values)))


class Encoded(NamedTuple):
    """An encoder's memory. `length` may repeat each row for its beams, which share the keys."""

    layers: list[KeysValues]  # for each decoder layer's cross-attention
    length: Int[Array, "batch"]

    def empty_cache(self, slots: int) -> list[KeysValues]:
        """Returns a cache for the decoder's self-attention, which has the same heads."""

        def empty(like: Heads) -> Heads:
            _, heads, _, depth = like.shape
            return jnp.zeros((len(self.length), heads, slots, depth), like.dtype)

        return jax.tree.map(empty, self.layers)


def write_rows(buffer: Array, new: Array, start: Int[Array, "#batch"] | int, axis: int) -> Array:
    """Puts `new` into `buffer` along `axis`, from each row's `start` on. It must fit there."""
    if jnp.size(start) == 1:  # One slice is faster than a scatter.
        return jax.lax.dynamic_update_slice_in_dim(buffer, new, jnp.squeeze(start), axis)
    write_row = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=axis - 1)
    return jax.vmap(write_row)(buffer, new, start)


def split_heads(x: Float[Array, "batch length width"], heads: int) -> Heads:
    """Cuts the width into `heads` equal parts."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def attend(
    queries: Heads,
    context: KeysValues | Paged,
    visible: Visible,
    drop: Callable[[Array], Array] = lambda weights: weights,
    kernel: Kernel = "plain",
    bias: Bias | None = None,
) -> Float[Array, "batch queries width"]:
    """Returns softmax(QKᵀ/√depth + bias)·V over the visible keys.

    With fewer heads in `context`, consecutive heads of `queries` share one (Ainslie et al., 2023).
    `drop` is applied to the weights. The other kernels have no dropout, and only `cpu` a bias.
    """
    if isinstance(context, Paged):
        if kernel == "cpu":
            mask = _for_cpu(visible, context.length)
            mixed = cpu.attend(queries, context.keys, context.values, mask, slots=context.slots)
            return jax.lax.collapse(mixed, 2)
        context = context.gathered()
    if len(queries) > len(context.keys):
        return _attend_to_shared(queries, context, visible, kernel)
    if kernel == "cpu":
        mask = _for_cpu(visible, context.length)
        return jax.lax.collapse(cpu.attend(queries, *context, mask, bias), 2)
    if kernel == "cpu_training" and bias is None:
        by_position = (x.swapaxes(1, 2) for x in (queries, *context))
        mask = _for_cpu(visible, context.length)
        return jax.lax.collapse(cpu.attend_in_training(*by_position, mask), 2)
    if kernel in ("cudnn", "cudnn_training") and bias is None and queries.shape[2] > 1:
        return _fused(queries, context, visible, multiple=2 if kernel == "cudnn_training" else 1)
    batch, heads, length, depth = queries.shape
    _, shared_heads, keys, _ = context.keys.shape
    # A group's heads become further queries, so the keys and values are never copied.
    grouped = batch, shared_heads, heads // shared_heads * length
    queries = (queries * depth**-0.5).reshape(*grouped, depth)
    products = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    if length == 1 and heads > shared_heads:  # A CPU would repack all the keys for a few queries.
        scores = products("bhkd,bhqd->bhkq", context.keys, unfused(queries)).swapaxes(2, 3)
    else:
        scores = products("bhqd,bhkd->bhqk", queries, context.keys)
    scores = scores.reshape(batch, heads, length, keys)
    if bias is not None:
        scores += bias
    scores = jnp.where(as_mask(visible, keys)[:, None], scores, jnp.finfo(jnp.float32).min)
    weights = drop(jax.nn.softmax(scores)).astype(context.values.dtype)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.reshape(*grouped, keys), context.values)
    return jax.lax.collapse(mixed.reshape(batch, heads, length, depth).swapaxes(1, 2), 2)


def as_mask(visible: Visible, keys: int) -> Mask:
    """Returns either kind of mask as an array."""
    if not isinstance(visible, Prefix):
        return visible
    in_use = (jnp.arange(keys) < visible.length[:, None])[:, None]
    return in_use & jnp.tri(keys, dtype=bool) if visible.causal else in_use


def _attend_to_shared(
    queries: Heads, context: KeysValues, visible: Visible, kernel: Kernel
) -> Float[Array, "batch queries width"]:
    """Returns `attend` for rows that share an `Encoded` source, as further queries of one row."""
    assert isinstance(visible, Prefix)
    batch, heads, length, depth = queries.shape
    sources = len(context.keys)
    together = queries.reshape(sources, -1, heads, length, depth).swapaxes(1, 2)
    in_use = Prefix(visible.length[:: batch // sources])
    mixed = attend(jax.lax.collapse(together, 2, 4), context, in_use, kernel=kernel)
    return mixed.reshape(batch, length, heads * depth)


def _for_cpu(visible: Visible, keys: int) -> Mask:
    """Returns a mask under which a causal row's padding sees nothing, and so costs nothing."""
    mask = as_mask(visible, keys)
    if isinstance(visible, Prefix) and visible.causal:
        return mask & (jnp.arange(keys) < visible.length[:, None])[..., None]
    return mask


def _fused(
    queries: Heads, context: KeysValues, visible: Visible, multiple: int
) -> Float[Array, "batch queries width"]:
    """Returns cuDNN's attention, over lengths that are padded to a `multiple`.

    It has no gradient at odd lengths. In generation, padding would copy the KV cache at each pass.
    """

    def padded(x: Heads) -> Float[Array, "batch length heads depth"]:
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, x.shape[2] % multiple), (0, 0), (0, 0)))

    batch, _, asking, _ = queries.shape
    keys = context.keys.shape[2]
    if not keys:
        return jnp.zeros_like(jax.lax.collapse(queries.swapaxes(1, 2), 2))
    masking: dict[str, Any]
    if isinstance(visible, Prefix):
        masking = {
            "is_causal": visible.causal,
            "key_value_seq_lengths": visible.length.astype(jnp.int32),
        }
    else:  # cuDNN broadcasts a mask over the heads only.
        mask = jnp.broadcast_to(visible, (batch, asking, keys))
        mask = jnp.pad(mask, ((0, 0), (0, 0), (0, keys % multiple)))
        mask = jnp.pad(mask, ((0, 0), (0, asking % multiple), (0, 0)), mode="edge")
        masking = {"mask": mask[:, None]}
    mixed = jax.nn.dot_product_attention(
        *map(padded, (queries, *context)), **masking, implementation="cudnn"
    )
    return jax.lax.collapse(mixed[:, :asking], 2)
