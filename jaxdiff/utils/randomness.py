"""One key for each row, so that no draw depends on the devices, the microbatches or the padding."""

import secrets
import zlib

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, Key

from jaxdiff.types import Keys


def _number(label: str | ArrayLike) -> ArrayLike:
    return jnp.uint32(zlib.crc32(label.encode())) if isinstance(label, str) else label


def fresh_seed() -> int:
    """Returns a seed from the operating system."""
    return secrets.randbits(32)


def root_key(seed: ArrayLike, purpose: str) -> Key[Array, ""]:
    """Returns a key that is independent of those that the same seed gives for other purposes."""
    return jax.random.fold_in(jax.random.key(seed), _number(purpose))


def row_keys(key: Key[Array, ""], rows: Int[Array, "batch"]) -> Keys:
    """Returns a key for each of these row numbers."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, rows)


def fold(keys: Keys, label: str | ArrayLike) -> Keys:
    """Returns each row's key for the draw `label`: a word, a number, or a number for each row."""
    number = _number(label)
    if jnp.ndim(number):
        return jax.vmap(jax.random.fold_in)(keys, jnp.ravel(number))
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def varied(keys: Keys, purpose: str, count: int) -> Key[Array, "batch*count"]:
    """Returns `count` keys in turn for each row. The first is its own, as it would be alone."""
    others = [fold(fold(keys, purpose), number) for number in range(1, count)]
    return jnp.stack([keys, *others], axis=1).ravel() if others else keys


def uniform(keys: Keys, *shape: int) -> Float[Array, "batch ..."]:
    """Returns uniform draws for each row. A longer last axis extends those of a shorter one."""
    return jax.vmap(lambda key: jax.random.uniform(key, shape))(keys)


def categorical(keys: Keys, logits: Float[Array, "batch choices"]) -> Int[Array, "batch"]:
    """Returns one draw for each row from softmax(logits)."""
    # The default mode cannot draw a choice whose probability is under 1e-7. The high one draws two
    # rows of bits, so unlike `uniform` its result depends on the number of choices.
    return jax.vmap(lambda key, row: jax.random.categorical(key, row, mode="high"))(keys, logits)


def gumbel(keys: Keys, length: int) -> Float[Array, "batch length"]:
    """Returns noise that gives logits the order of draws without replacement."""
    return jax.vmap(lambda key: jax.random.gumbel(key, (length,), mode="low"))(keys)


def position(keys: Keys, logits: Float[Array, "batch length"]) -> Int[Array, "batch"]:
    """Returns a categorical draw that positions of -inf added on the right leave unchanged."""
    return (logits + gumbel(keys, logits.shape[1])).argmax(axis=1)
