"""Beam search, with the scoring and stopping rules of Hugging Face's `generate`.

An ended text of n tokens, counting `<s>` and `</s>`, scores log p(text) / n^length_penalty.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.ops.vocabulary_head import logits
from jaxdiff.sampling.left_to_right import Decoding, first_cache
from jaxdiff.types import Cache, Keys, Sampler, Tokens, Vocabulary
from jaxdiff.utils import token_rows


class Beams(NamedTuple):
    """Each row's texts, best first."""

    ids: Int[Array, "batch beams steps+1"]  # from <s> on
    scores: Float[Array, "batch beams"]


class State(NamedTuple):
    """The cache has a row for each beam that is alive."""

    alive: Beams  # by log-probability
    ended: Beams  # by their score
    cache: Cache
    done: Bool[Array, "batch"]


def sampler(decoding: Decoding, beams: int, length_penalty: float) -> Sampler:
    """`decoding` has `beams` rows in turn for each of the prompt's."""
    vocabulary = decoding.task.vocabulary
    return Sampler(
        steps=decoding.num_steps,
        init=functools.partial(init, decoding, beams),
        step=functools.partial(step, decoding, length_penalty),
        finish=lambda state: token_rows.read_output(state.ended.ids[:, 0], vocabulary),
        done=lambda state: state.done,
        draft=functools.partial(best_so_far, vocabulary),
    )


def init(decoding: Decoding, beams: int) -> State:
    """One beam is alive, or the first step would give each the same token."""
    batch = decoding.rows // beams
    ids = jnp.full((batch, beams, decoding.num_steps + 1), decoding.task.vocabulary.bos, jnp.int32)
    none = Beams(ids, jnp.full((batch, beams), -jnp.inf))
    alive = Beams(ids, none.scores.at[:, 0].set(0))
    return State(alive, none, first_cache(decoding), jnp.zeros(batch, bool))


def step(
    decoding: Decoding, length_penalty: float, state: State, index: Int[Array, ""], _: Keys
) -> State:
    """Extends every beam by every token, and keeps the best that end and the best that go on."""
    batch, beams = state.alive.scores.shape
    last_tokens = state.alive.ids[:, :, index].ravel()
    hidden, cache = decoding.net.extend(decoding.memory, state.cache, last_tokens, index + 1)
    log_probabilities = jax.nn.log_softmax(logits(hidden, decoding.head)).reshape(batch, beams, -1)
    extended = state.alive.scores[..., None] + log_probabilities

    # Each beam can end only once, so twice as many candidates leave enough that go on.
    scores, choice = jax.lax.top_k(extended.reshape(batch, -1), 2 * beams)
    parent, token = jnp.divmod(choice, extended.shape[-1])
    ids = jnp.take_along_axis(state.alive.ids, parent[..., None], axis=1)
    ids = ids.at[:, :, index + 1].set(token)

    ends = (token == decoding.task.vocabulary.eos) | (index == decoding.num_steps - 1)
    scale = (index + 2.0) ** length_penalty
    is_admitted = ends & (jnp.arange(2 * beams) < beams) & ~state.done[:, None]
    newly_ended = Beams(ids, jnp.where(is_admitted, scores / scale, -jnp.inf))
    all_ended = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), state.ended, newly_ended)
    ended = best_of(all_ended, beams)[0]
    alive, order = best_of(Beams(ids, jnp.where(ends, -jnp.inf, scores)), beams)

    cache_rows = beams * jnp.arange(batch)[:, None] + jnp.take_along_axis(parent, order, axis=1)
    cache = jax.tree.map(lambda x: x[cache_rows.ravel()], cache)
    cannot_improve = alive.scores[:, 0] / scale <= ended.scores[:, -1]
    return State(alive, ended, cache, state.done | cannot_improve)


def best_of(candidates: Beams, count: int) -> tuple[Beams, Int[Array, "batch count"]]:
    """The `count` best, and where they stood."""
    scores, order = jax.lax.top_k(candidates.scores, count)
    return Beams(jnp.take_along_axis(candidates.ids, order[..., None], axis=1), scores), order


def best_so_far(vocabulary: Vocabulary, state: State) -> Tokens:
    """For replays."""
    ids = jnp.where(state.done[:, None], state.ended.ids[:, 0], state.alive.ids[:, 0])
    return token_rows.read_text(ids, vocabulary)
