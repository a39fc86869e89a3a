"""Beam search, with the scoring and stopping rules of Hugging Face's `generate`.

An ended text of n tokens, counting `<s>` and `</s>`, scores log p(text) / n^length_penalty. A
prefix counts in neither.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.ops.vocabulary_head import logits
from jaxdiff.sampling import left_to_right
from jaxdiff.sampling.left_to_right import Decoding
from jaxdiff.types import Cache, Keys, Sampler, Tokens


class Beams(NamedTuple):
    """Each row's texts, best first."""

    ids: Int[Array, "batch beams length"]  # with the opening
    scores: Float[Array, "batch beams"]


class State(NamedTuple):
    """The cache has a row for each beam that is alive."""

    alive: Beams  # by log-probability
    ended: Beams  # by their score
    cache: Cache
    done: Bool[Array, "batch"]


class Search(NamedTuple):
    """`early_stopping` ends a row's search once `beams` of its texts have ended."""

    beams: int
    length_penalty: float
    early_stopping: bool


def sampler(decoding: Decoding, search: Search) -> Sampler:
    """`decoding` has `beams` rows in turn for each of the prompt's."""
    of_the_best = decoding._replace(end=decoding.end[:: search.beams])
    return Sampler(
        steps=decoding.num_steps,
        init=functools.partial(init, decoding, search.beams),
        step=functools.partial(step, decoding, search),
        finish=lambda state: left_to_right.read_output(of_the_best, state.ended.ids[:, 0]),
        done=lambda state: state.done,
        draft=functools.partial(best_so_far, of_the_best),
        so_far=lambda state: (best_so_far(of_the_best, state), jnp.zeros_like(of_the_best.end)),
    )


def init(decoding: Decoding, beams: int) -> State:
    """One beam is alive, or the first step would give each the same token."""
    batch = len(decoding.end) // beams
    ids = left_to_right.first_ids(decoding).reshape(batch, beams, -1)
    none = Beams(ids, jnp.full((batch, beams), -jnp.inf))
    alive = Beams(ids, none.scores.at[:, 0].set(0))
    return State(alive, none, left_to_right.first_cache(decoding), jnp.zeros(batch, bool))


def step(decoding: Decoding, search: Search, state: State, index: Int[Array, ""], _: Keys) -> State:
    """Extends every beam by every token, and keeps the best that end and the best that go on."""
    batch, beams = state.alive.scores.shape
    place = decoding.given + index
    rows = jax.lax.collapse(state.alive.ids, 0, 2)
    hidden, cache = decoding.net.extend(decoding.memory, state.cache, rows[:, place - 1], place - 1)
    log_probabilities = jax.nn.log_softmax(logits(hidden[:, None], decoding.head))
    places = jnp.full((len(rows), 1), place)
    log_probabilities = left_to_right.ruled(decoding, rows, places, log_probabilities)
    log_probabilities = _with_prefix(decoding, places, log_probabilities[:, 0])
    extended = state.alive.scores[..., None] + log_probabilities.reshape(batch, beams, -1)

    # Each beam can end once by each end token, so these candidates leave enough that go on.
    candidates = (1 + len(decoding.ends)) * beams
    scores, choice = jax.lax.top_k(extended.reshape(batch, -1), candidates)
    parent, token = jnp.divmod(choice, extended.shape[-1])
    ids = jnp.take_along_axis(state.alive.ids, parent[..., None], axis=1)
    ids = ids.at[:, :, place].set(token)

    ends = jnp.isin(token, decoding.ends) | (place == decoding.end[::beams, None] - 1)
    prefix_length = decoding.fixed.length[::beams, None] - decoding.given
    scale = jnp.maximum(place - prefix_length, 1.0) ** search.length_penalty
    is_admitted = ends & (jnp.arange(candidates) < beams) & ~state.done[:, None]
    newly_ended = Beams(ids, jnp.where(is_admitted, scores / scale, -jnp.inf))
    all_ended = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), state.ended, newly_ended)
    ended = best_of(all_ended, beams)[0]
    alive, order = best_of(Beams(ids, jnp.where(ends, -jnp.inf, scores)), beams)

    cache_rows = beams * jnp.arange(batch)[:, None] + jnp.take_along_axis(parent, order, axis=1)
    cache = jax.tree.map(lambda x: x[cache_rows.ravel()], cache)
    cannot_improve = alive.scores[:, 0] / scale[:, 0] <= ended.scores[:, -1]
    has_enough = search.early_stopping & (ended.scores[:, -1] > -jnp.inf)
    return State(alive, ended, cache, state.done | cannot_improve | has_enough)


def best_of(candidates: Beams, count: int) -> tuple[Beams, Int[Array, "batch count"]]:
    """The `count` best, and where they stood."""
    scores, order = jax.lax.top_k(candidates.scores, count)
    return Beams(jnp.take_along_axis(candidates.ids, order[..., None], axis=1), scores), order


def best_so_far(decoding: Decoding, state: State) -> Tokens:
    """For replays."""
    ids = jnp.where(state.done[:, None], state.ended.ids[:, 0], state.alive.ids[:, 0])
    return left_to_right.read_output(decoding, ids).tokens


def _with_prefix(
    decoding: Decoding, places: Int[Array, "rows 1"], scores: Float[Array, "rows vocabulary"]
) -> Float[Array, "rows vocabulary"]:
    """Where the prefix has a token, that is certain."""
    token = left_to_right.or_fixed(decoding, places, jnp.full_like(places, -1))
    certain = jnp.where(jnp.arange(scores.shape[1]) == token, 0.0, -jnp.inf)
    return jnp.where(token >= 0, certain, scores)
