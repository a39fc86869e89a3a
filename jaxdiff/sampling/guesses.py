"""From the logits at a group of masks to the tokens that the network proposes there."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling.left_to_right import Decoding
from jaxdiff.sampling.rules import Logits
from jaxdiff.types import Hidden, MarkovNetwork

CANDIDATES = 32  # of each mask, among which its guess is chosen


class Guesses(NamedTuple):
    """For the places after the settled tokens."""

    tokens: Int[Array, "batch masks"]
    chances: Float[Array, "batch masks"]  # as the network rates them


def no_guesses(rows: int) -> Guesses:
    """Returns the guesses of no masks."""
    return Guesses(jnp.zeros((rows, 0), jnp.int32), jnp.zeros((rows, 0)))


def independent(logits: Logits) -> Guesses:
    """Returns each mask's likeliest token."""
    log_chances = logits.max(axis=2) - jax.nn.logsumexp(logits, axis=2)
    return Guesses(vocabulary_head.likeliest(logits), jnp.exp(log_chances))


def in_order(
    model: Decoding, hidden: Hidden, logits: Logits, previous: Int[Array, "batch 1"]
) -> Guesses:
    """Returns d_j = argmax_v logit_j(v) + E[v]·markov(h_j, E[d_{j−1}]), from d_0 = `previous` on.

    Only the likeliest tokens are candidates, so the vocabulary is not projected again. d_{j−1} is
    none: a mask that is unsure of its place names the token before it.
    """
    head = model.head
    guesses = [no_guesses(len(previous))]
    for mask in range(logits.shape[1]):
        scores, candidates = jax.lax.top_k(logits[:, mask], min(CANDIDATES, logits.shape[2]))
        if model.method.needs.markov_head:
            net = cast(MarkovNetwork, model.net)
            shift = net.markov(hidden[:, mask, None], vocabulary_head.rows(head, previous))
            scores += (vocabulary_head.rows(head, candidates) * shift).sum(axis=2)
        scores = jnp.where(candidates == previous, -jnp.inf, scores)
        previous = jnp.take_along_axis(candidates, scores.argmax(axis=1, keepdims=True), axis=1)
        guesses.append(Guesses(previous, jax.nn.softmax(scores).max(axis=1, keepdims=True)))
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *guesses)
