"""A network's raw logits for one row of tokens."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdiff.data.encoding import pad_rows, padded_width
from jaxdiff.errors import require
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.ops import vocabulary_head
from jaxdiff.storage.lengths import positions_of
from jaxdiff.types import Params, Tokens
from jaxdiff.utils import token_rows
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.values import convert


def checked_ids(loaded: LoadedModel, ids: Any) -> list[int]:
    """Returns a list or an array of ids as a list, if the network can read them."""
    spec = loaded.metadata.network_spec
    array = np.asarray(ids)
    require(
        array.ndim == 1 and (array.dtype.kind in "iu" or not array.size),
        "The ids must be one row of whole numbers.",
    )
    require(
        all(0 <= token < spec.vocabulary for token in array),
        f"The ids must be from 0 to {spec.vocabulary - 1:,}.",
    )
    positions = positions_of(spec, loaded.settings.data)
    require(len(array) <= positions, f"There are {len(array):,} ids, and {positions:,} positions.")
    return array.astype(int).tolist()


def logits_of(loaded: LoadedModel, ids: Sequence[int], block_size: int | None) -> np.ndarray:
    """Returns an array of shape [len(ids), vocabulary], as `Model.logits` explains."""
    spec = loaded.metadata.network_spec
    method = loaded.settings.method
    require(
        not (spec.has_encoder or spec.timed),
        "logits needs a network that reads one sequence, with no encoder and no time.",
    )
    ids = checked_ids(loaded, ids)
    require(ids, "There are no ids.")
    if block_size is None:
        block_size = 1 if spec.causal else getattr(method, "block_size", 0)
    block_size = convert("block_size", block_size, int)
    require(block_size >= 0, "block_size must not be negative.")
    check_limit("sample.block_size", block_size, called="block_size")
    width = padded_width(len(ids), positions_of(spec, loaded.settings.data))
    tokens = pad_rows([ids], width, loaded.tokenizer.vocabulary.pad)
    logits = _logits(loaded.sampling_spec, loaded.packed(), tokens, block_size or width)
    stock = loaded.metadata.task.stock
    own_tokens = stock.own_tokens if stock and stock.own_tokens else spec.vocabulary
    return np.asarray(logits)[: len(ids), :own_tokens]


@functools.partial(jax.jit, static_argnames="model_spec")
def _logits(
    model_spec: ModelSpec, params: Params, tokens: Tokens, block_size: int
) -> Float[Array, "length vocabulary"]:
    positions = jnp.arange(tokens.ids.shape[1])
    block = positions // block_size
    mask = token_rows.in_use(tokens)[:, None] & (block <= block[:, None])
    with model_spec.matmul_precision():
        net: Any = model_spec.network(params)
        hidden, _ = net(
            net.encode(token_rows.empty_like(tokens)), tokens.ids, positions[None], mask
        )
        return vocabulary_head.logits(hidden[0], net.head())
