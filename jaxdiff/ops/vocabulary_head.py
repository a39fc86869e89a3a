"""The vocabulary projection, logits = hidden·tableᵀ + bias, fused with what follows.

That way no large [batch, length, vocabulary] array exists.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.ops import head_kernels, projection, rounded
from jaxdiff.types import Frozen, Head, Hidden, Matrix
from jaxdiff.utils.integers import ceil_divide, round_up

CHUNK = 4096  # vocabulary entries at a time
# A device may hold this many at once, which saves copying the table and a matmul in training.
SMALL_LOGITS = 2**25
_PART_LOGITS = 2**22  # of many positions: so few stay in a CPU's cache until they are reduced
_FEW_POSITIONS = 32
_TOP_BLOCK = 128


def logits(hidden: Float[Array, "*rows width"], head: Head) -> Float[Array, "*rows vocabulary"]:
    """Returns the plain projection, for a few positions."""
    if head.packed is not None:
        return projection.project_table(hidden, head.packed, head.bias, head.dtype)
    if head.rounded:
        return rounded.matmul(hidden, head.table, head.rounded, transposed=True) + head.bias
    if hidden[..., 0].size <= _FEW_POSITIONS:  # A CPU repacks the right operand for each matmul.
        return jnp.moveaxis(_matmul("vd,...d->v...", head.table, hidden, head), 0, -1) + head.bias
    return _matmul("...d,vd->...v", hidden, head.table, head) + head.bias


def forbid(head: Head, ids: Sequence[int]) -> Head:
    """Returns a head for sampling, which never gives these tokens.

    Its table is converted once, outside the loop.
    """
    table = head.table.astype(head.dtype)
    bias = head.bias.at[jnp.array(ids, jnp.int32)].set(-jnp.inf)
    return replace(head, table=table, bias=bias, packed=head.packed or Matrix(table))


def rows(head: Head, ids: Int[Array, "*ids"]) -> Float[Array, "*ids width"]:
    """Returns table[ids]."""
    return projection.rows(head.table if head.packed is None else head.packed, ids)


def logits_at(
    hidden: Hidden, head: Head, ids: Int[Array, "batch length"]
) -> Float[Array, "batch length"]:
    """Returns each position's logit for its own token."""
    return _matmul("bld,bld->bl", hidden, rows(head, ids), head) + head.bias[ids]


def logits_among(
    hidden: Hidden, head: Head, ids: Int[Array, "batch labels"]
) -> Float[Array, "batch length labels"]:
    """Returns every position's logits for the row's tokens."""
    return _matmul("bld,bkd->blk", hidden, rows(head, ids), head) + head.bias[ids][:, None]


def cross_entropy(
    hidden: Hidden,
    head: Head,
    ids: Int[Array, "batch length"],
    counted: Bool[Array, "batch length"] | None = None,
) -> Float[Array, "batch length"]:
    """Returns −log softmax(logits)[id] for each position, or 0 where it is not `counted`."""
    if counted is None:
        return log_normalizer(hidden, head) - logits_at(hidden, head, ids)
    hidden = jnp.where(counted[..., None], hidden, 0)  # The CPU kernels skip a state of zeros.
    return jnp.where(counted, cross_entropy(hidden, head, ids), 0.0)


def log_normalizer(hidden: Hidden, head: Head) -> Float[Array, "batch length"]:
    """Returns the log-sum-exp of the logits."""
    if isinstance(head.packed, Frozen) or (_is_small(hidden, head) and not head.kernel):
        return jax.nn.logsumexp(logits(hidden, head), axis=-1)
    if _is_whole(head):
        return peak(hidden, head)[1]
    return _chunked_log_normalizer(hidden, head)


def argmax(hidden: Hidden, head: Head) -> Int[Array, "batch length"]:
    """Returns the likeliest token at each position."""
    return _peak(hidden, head, normalized=False)[0]


def likeliest(scores: Float[Array, "*rows vocabulary"]) -> Int[Array, "*rows"]:
    """Returns the argmax by two plain reductions, which a CPU runs faster than a joint one."""
    size = scores.shape[-1]
    is_best = scores == scores.max(axis=-1, keepdims=True)
    return jnp.where(is_best, jnp.arange(size), size - 1).min(axis=-1)


def top_k(
    scores: Float[Array, "rows choices"], k: int
) -> tuple[Float[Array, "rows k"], Int[Array, "rows k"]]:
    """Returns what `jax.lax.top_k` does, several times as fast for a vocabulary on a CPU.

    The k largest scores lie in the k blocks that have the largest maxima.
    """
    count, size = scores.shape
    if size <= 4 * k * _TOP_BLOCK:
        return jax.lax.top_k(scores, k)
    padded = jnp.pad(scores, ((0, 0), (0, -size % _TOP_BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(count, -1, _TOP_BLOCK)
    best_blocks = jnp.sort(jax.lax.top_k(blocks.max(axis=2), k)[1])  # so that ties keep their order
    candidates = jnp.take_along_axis(blocks, best_blocks[..., None], axis=1)
    values, places = jax.lax.top_k(candidates.reshape(count, -1), k)
    block, offset = jnp.divmod(places, _TOP_BLOCK)
    return values, jnp.take_along_axis(best_blocks, block, axis=1) * _TOP_BLOCK + offset


def peak(
    hidden: Hidden, head: Head
) -> tuple[Int[Array, "batch length"], Float[Array, "batch length"]]:
    """Returns the likeliest token and the log-sum-exp, from one projection."""
    return _peak(hidden, head, normalized=True)


def _peak(hidden: Hidden, head: Head, normalized: bool) -> tuple[Array, Any]:
    if head.kernel:
        normalizer = head_kernels.log_normalizer(hidden, head) if normalized else None
        return head_kernels.argmax(hidden, head), normalizer
    if _is_small(hidden, head):
        scores = logits(hidden, head)
        normalizer = jax.nn.logsumexp(scores, axis=-1) if normalized else None
        return likeliest(scores), normalizer
    if _is_whole(head):
        return _peak_by_positions(hidden, head, normalized)

    def visit(
        carry: tuple[Array, Array, Any], start: Array, part: Head
    ) -> tuple[Array, Array, Any]:
        best, index, normalizer = carry
        scores = logits(hidden, part)
        top = scores.max(axis=-1)
        if normalized:
            normalizer = jnp.logaddexp(normalizer, jax.nn.logsumexp(scores, axis=-1))
        new_best = jnp.maximum(top, best)
        new_index = jnp.where(top > best, start + scores.argmax(axis=-1), index)
        return new_best, new_index, normalizer

    nothing = jnp.full(hidden.shape[:-1], -jnp.inf)
    initial = (nothing, jnp.zeros(nothing.shape, jnp.int32), nothing if normalized else None)
    _, tokens, normalizer = _fold_chunks(visit, initial, head)
    return tokens, normalizer


def _peak_by_positions(hidden: Hidden, head: Head, normalized: bool) -> tuple[Array, Any]:
    states = hidden.reshape(-1, hidden.shape[-1])
    count = len(states)
    parts = ceil_divide(count, max(1, min(SMALL_LOGITS, _PART_LOGITS) // head.bias.size))
    states = jnp.pad(states, ((0, round_up(count, parts) - count), (0, 0)))
    in_parts = states.reshape(parts, -1, states.shape[1])
    results = jax.lax.map(lambda part: _peak(part, head, normalized), in_parts)
    return jax.tree.map(lambda x: x.ravel()[:count].reshape(hidden.shape[:-1]), results)


def _is_whole(head: Head) -> bool:
    """Returns whether its table cannot be cut into chunks of the vocabulary."""
    return not isinstance(head.packed, Matrix | None)


def _is_small(hidden: Hidden, head: Head) -> bool:
    return head.bias.size <= CHUNK or hidden[..., 0].size * head.bias.size <= SMALL_LOGITS


def _matmul(pattern: str, left: Array, right: Array, head: Head) -> Array:
    return jnp.einsum(
        pattern,
        left.astype(head.dtype),
        right.astype(head.dtype),
        preferred_element_type=jnp.float32,
    )


def _weighted_rows(weights: Float[Array, "batch length vocabulary"], head: Head) -> Hidden:
    if head.rounded:
        return rounded.matmul(weights, head.table, head.rounded)
    return _matmul("...v,vd->...d", weights, head.table, head)


def _fold_chunks(visit: Callable[[Any, Array, Head], Any], carry: Any, head: Head) -> Any:
    size = head.bias.size
    count = ceil_divide(size, CHUNK)
    even_share = ceil_divide(size, count)
    chunk = min(size, round_up(even_share, min(CHUNK, 128)))

    def body(index: Array, carry: Any) -> Any:
        # The last chunk is moved back to fit; the entries that it repeats are switched off.
        start = jnp.minimum(index * chunk, size - chunk)
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, chunk), head)
        is_repeated = start + jnp.arange(chunk) < index * chunk
        return visit(carry, start, replace(part, bias=jnp.where(is_repeated, -jnp.inf, part.bias)))

    return jax.lax.fori_loop(0, count, body, carry)


def _normalizer_and_gradient(
    hidden: Hidden, head: Head
) -> tuple[Float[Array, "batch length"], Hidden]:
    """Returns the log-sum-exp, and its gradient at the hidden states: softmax @ table.

    The gradient comes with the forward pass, so that a frozen table needs no second one.
    """

    def visit(
        carry: tuple[Array, Array, Array], _: Array, part: Head
    ) -> tuple[Array, Array, Array]:
        top, mass, gradient = carry
        scores = logits(hidden, part)
        new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - new_top)
        decay = jnp.exp(top - new_top)
        gradient = gradient * decay + _weighted_rows(weights, part)
        mass = mass * decay + weights.sum(axis=-1, keepdims=True)
        return new_top, mass, gradient

    column = (*hidden.shape[:-1], 1)
    start = jnp.full(column, jnp.finfo(jnp.float32).min), jnp.zeros(column), jnp.zeros(hidden.shape)
    top, mass, gradient = _fold_chunks(visit, start, head)
    return (top + jnp.log(mass))[..., 0], gradient / mass


@jax.custom_vjp
def _chunked_log_normalizer(hidden: Hidden, head: Head) -> Float[Array, "batch length"]:
    return _forward(hidden, head)[0]


def _forward(hidden: Hidden, head: Head) -> tuple[Array, tuple[Hidden, Head, Array, Hidden | None]]:
    if head.kernel:  # A gradient as wide as the network does not fit a kernel's registers.
        normalizer = head_kernels.log_normalizer(hidden, head)
        gradient = None
    else:
        normalizer, gradient = _normalizer_and_gradient(hidden, head)
    return normalizer, (hidden, head, normalizer, gradient)


def _backward(
    saved: tuple[Hidden, Head, Array, Hidden | None], cotangent: Array
) -> tuple[Hidden, Head]:
    hidden, head, normalizer, gradient = saved

    def visit(gradients: tuple[Hidden, Head], start: Array, part: Head) -> tuple[Hidden, Head]:
        def add(total: Array, piece: Array) -> Array:
            before = jax.lax.dynamic_slice_in_dim(total, start, len(piece))
            return jax.lax.dynamic_update_slice_in_dim(total, before + piece, start, axis=0)

        of_hidden, of_head = gradients
        if head.kernel:
            weights = head_kernels.scaled_softmax(hidden, part, normalizer, cotangent)
            of_hidden += _weighted_rows(weights, part)
        else:
            weights = jnp.exp(logits(hidden, part) - normalizer[..., None]) * cotangent[..., None]
        table = _matmul("blv,bld->vd", weights, hidden, head)
        bias = weights.sum(axis=(0, 1), dtype=jnp.float32)
        return of_hidden, jax.tree.map(add, of_head, replace(head, table=table, bias=bias))

    zeros = (jnp.zeros(hidden.shape), jax.tree.map(jnp.zeros_like, head))
    of_hidden, of_head = _fold_chunks(visit, zeros, head)
    if gradient is not None:
        of_hidden = gradient * cotangent[..., None]
    return of_hidden.astype(hidden.dtype), of_head


_chunked_log_normalizer.defvjp(_forward, _backward)
