"""The likelihood of tokens that go on from others, left to right and with no end token."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.data.encoding import pad_rows, padded_width
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.likelihood import Pair, in_batches, in_order
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.ops import vocabulary_head
from jaxdiff.types import Batch, Params, Tokens
from jaxdiff.utils import token_rows


def log_likelihoods(
    model: LoadedModel, pairs: Sequence[Pair], positions: int, batch_size: int
) -> list[tuple[float, bool]]:
    """Returns log p(continuation | context), and whether each of its tokens is the likeliest.

    A context that does not fit in the `positions` loses its beginning. A pretrained model's
    encoder reads it, if there is one.
    """
    task = model.metadata.task
    pad = task.vocabulary.pad
    encodes = task.stock is not None and not task.continues_source
    for _, ids in pairs:
        require(
            0 < len(ids) <= positions,
            f"A continuation has {len(ids):,} tokens, and must have from 1 to {positions:,}.",
        )

    def padded(rows: Sequence[Sequence[int]], limit: int) -> Tokens:
        return pad_rows(rows, padded_width(max(map(len, rows)), limit), pad)

    def score(batch: Sequence[Pair]) -> list[tuple[float, bool]]:
        sources = padded(
            [context[-positions:] if encodes else [] for context, _ in batch], positions
        )
        rows = [[*(task.opening[:1] if encodes else context), *ids] for context, ids in batch]
        texts = padded(
            [row[-positions - 1 :] for row in rows], positions + 1
        )  # The last is not read.
        given = texts.length - [len(ids) for _, ids in batch]  # type: ignore[operator]
        inputs = sharding.place((Batch(sources, texts), given), sharding.by_rows(model.mesh))
        scores = score_batch(model.sampling_spec, model.mesh, model.packed(), *inputs)
        sums, flags = sharding.to_host(scores)
        return list(zip(sums.tolist(), flags.tolist(), strict=True))

    return list(in_order(in_batches(score, pairs, batch_size, model.mesh)))


@functools.partial(jax.jit, static_argnames=("model_spec", "mesh"))
def score_batch(
    model_spec: ModelSpec, mesh: Mesh, params: Params, batch: Batch, given: Int[Array, "batch"]
) -> tuple[Float[Array, "batch"], Bool[Array, "batch"]]:
    """Returns `log_likelihoods` of each target's tokens after the first `given`."""

    def score(params: Params, rows: tuple[Batch, Array]) -> tuple[Array, Array]:
        (sources, texts, _), given = rows
        net = model_spec.network(params)
        added = model_spec.task.added_tokens
        head = vocabulary_head.forbid(net.head(), added) if added else net.head()
        read = Tokens(texts.ids[:, :-1], texts.length - 1)
        hidden = net.decode(net.encode(sources), read)
        labels = texts.ids[:, 1:]
        counted = token_rows.in_use(read) & (jnp.arange(labels.shape[1]) >= given[:, None] - 1)
        hidden = jnp.where(counted[..., None], hidden, 0)  # The CPU kernels skip a state of zeros.
        likeliest, normalizer = vocabulary_head.peak(hidden, head)
        scores = vocabulary_head.logits_at(hidden, head, labels) - normalizer
        return scores.sum(axis=1, where=counted), (likeliest == labels).all(axis=1, where=counted)

    with model_spec.matmul_precision():
        results = sharding.on_each_device(mesh, score, params, (batch, given))
    return jax.lax.with_sharding_constraint(
        jax.tree.map(jnp.ravel, results), sharding.replicated(mesh)
    )
