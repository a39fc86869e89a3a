"""log p(x_i | x_<i) for each token of a text, beside the likeliest tokens at its place."""

import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxdiff.data.encoding import pad_rows, padded_width
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.ops import vocabulary_head
from jaxdiff.storage.lengths import positions_of
from jaxdiff.types import Params, Tokens
from jaxdiff.utils import token_rows

MOST_ALTERNATIVES = 20
_PLACES_AT_A_TIME = 16
_ONE_AT_A_TIME = threading.Lock()  # so that many callers take no more memory than one


class TokenScores(NamedTuple):
    """Of each token but a text's first."""

    log_probabilities: Float[np.ndarray, "length"]
    top_ids: Int[np.ndarray, "length alternatives"]
    top_log_probabilities: Float[np.ndarray, "length alternatives"]


def can_score(loaded: LoadedModel) -> bool:
    """Returns whether the model reads its source and its output as one text, from left to right."""
    return bool(loaded.settings.method.needs.causal) and loaded.metadata.task.continues_source


def token_scores(loaded: LoadedModel, ids: Sequence[int]) -> TokenScores:
    """Returns the scores of `ids[1:]`, from one pass."""
    positions = positions_of(loaded.metadata.network_spec, loaded.settings.data)
    width = padded_width(max(len(ids) - 1, 1), positions)
    pad = loaded.tokenizer.vocabulary.pad
    read, labels = (pad_rows([row], width, pad) for row in (ids[:-1], ids[1:]))
    params = loaded.packed(loaded.configure().sampler.quantize)
    with _ONE_AT_A_TIME:
        scores = jax.device_get(_scores(loaded.sampling_spec, params, read, labels.ids[0]))
    return TokenScores(*(each[: len(ids) - 1] for each in scores))


@functools.partial(jax.jit, static_argnames="model_spec")
def _scores(
    model_spec: ModelSpec, params: Params, read: Tokens, labels: Int[Array, "length"]
) -> list[Array]:
    with model_spec.matmul_precision():
        net = model_spec.network(params)
        added = model_spec.task.added_tokens
        head = vocabulary_head.forbid(net.head(), added) if added else net.head()
        hidden = net.decode(net.encode(token_rows.empty_like(read)), read)[0]

        def score(places: Int[Array, "few"]) -> list[Array]:
            scores = jax.nn.log_softmax(vocabulary_head.logits(hidden[places], head))
            top, top_ids = jax.lax.top_k(scores, min(MOST_ALTERNATIVES, scores.shape[1]))
            return [token_rows.take(scores, labels[places, None])[:, 0], top_ids, top]

        places = jnp.pad(jnp.arange(len(labels)), (0, -len(labels) % _PLACES_AT_A_TIME))
        in_parts = jax.lax.map(score, places.reshape(-1, _PLACES_AT_A_TIME))
    return [jax.lax.collapse(each, 0, 2) for each in in_parts]
