"""`sampler=beam`: beam search, with the scoring and stopping rules of Hugging Face's `generate`.

An ended text of n tokens, counting `<s>` and `</s>`, scores log p(text) / n^length_penalty. A
prefix counts in neither.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.ops import skipping
from jaxdiff.ops.attention import Encoded
from jaxdiff.ops.vocabulary_head import logits, top_k
from jaxdiff.sampling.base import Conditioned, SamplerSpec, with_copies
from jaxdiff.sampling.left_to_right import Decoding, LeftToRight, Lengths
from jaxdiff.sampling.token_choice import traced
from jaxdiff.types import Cache, Index, Keys, Output, Sampler, Tokens


class Beams(NamedTuple):
    """Each row's texts."""

    ids: Int[Array, "batch beams length"]  # with the opening
    scores: Float[Array, "batch beams"]


class BeamState(NamedTuple):
    """The cache has a row for each beam that is alive."""

    alive: Beams  # with log-probabilities, in the order of the cache's rows
    ended: Beams  # best first
    cache: Cache
    done: Bool[Array, "batch"]


@dataclass(frozen=True)
class BeamSearch(LeftToRight, algorithm="beam"):
    """Keeps the `beams` likeliest prefixes. Its model has that many rows for each prompt."""

    beams: int = 4
    length_penalty: float = traced(1.0)
    early_stopping: bool = False  # If so, a search ends once `beams` of its texts have.
    exact_stopping: bool = False  # If so, it goes on while a text of the full length could win.

    def init(self, model: Decoding) -> BeamState:
        batch = len(model.end) // self.beams
        ids = model.first_ids().reshape(batch, self.beams, -1)
        none = Beams(ids, jnp.full((batch, self.beams), -jnp.inf))
        # One beam is alive, or the first step would give each the same token.
        alive = Beams(ids, none.scores.at[:, 0].set(0))
        return BeamState(alive, none, model.first_cache(), jnp.zeros(batch, bool))

    def step(self, model: Decoding, state: BeamState, index: Index, keys: Keys) -> BeamState:
        """Extends every beam by every token, and keeps the best that end and that go on."""
        batch, beams = state.alive.scores.shape
        place = jnp.broadcast_to(model.opening_length + index, (batch, 1))
        places = jnp.repeat(place, beams, axis=0)
        rows = jax.lax.collapse(state.alive.ids, 0, 2)
        is_searching = jnp.repeat(~state.done, beams)
        hidden, cache = model.extend(
            state.cache, rows, places if index.ndim else places[0, 0], is_searching
        )
        next_token = jax.nn.log_softmax(logits(hidden[:, None], model.head))
        next_token = self.apply_rules(model, rows, places, next_token)[:, 0]
        next_token = _with_prefix(model, places, next_token)
        extended = state.alive.scores[..., None] + next_token.reshape(batch, beams, -1)

        # Each beam can end once by each end token, so these candidates leave enough that go on.
        candidates = (1 + len(model.ends)) * beams
        scores, choice = top_k(extended.reshape(batch, -1), candidates)
        parent, token = jnp.divmod(choice, extended.shape[-1])
        ids = jnp.take_along_axis(state.alive.ids, parent[..., None], axis=1)
        ids = jnp.where(jnp.arange(ids.shape[2]) == place[..., None], token[..., None], ids)

        ends = jnp.isin(token, model.ends) | (place == model.end[::beams, None] - 1)
        prefix_length = model.fixed.length[::beams, None] - model.opening_length
        length_penalty = jnp.ravel(self.length_penalty)[::beams, None]
        scale = jnp.maximum(place - prefix_length, 1.0) ** length_penalty
        is_admitted = ends & (jnp.arange(candidates) < beams) & ~state.done[:, None]
        newly_ended = Beams(ids, jnp.where(is_admitted, scores / scale, -jnp.inf))
        both = jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), state.ended, newly_ended)
        ended = best_of(both, beams)[0]
        alive, order = best_of(Beams(ids, jnp.where(ends, -jnp.inf, scores)), beams)

        alive, parent = in_parents_rows(alive, jnp.take_along_axis(parent, order, axis=1))
        cache = skipping.copy_rows(cache, (beams * jnp.arange(batch)[:, None] + parent).ravel())

        if self.exact_stopping:
            longest = jnp.maximum(model.end[::beams, None] - 1 - prefix_length, 1.0)
            scale = jnp.where(length_penalty > 0, longest**length_penalty, scale)
        cannot_improve = alive.scores.max(axis=1) / scale[:, 0] <= ended.scores[:, -1]
        has_enough = self.early_stopping & (ended.scores[:, -1] > -jnp.inf)
        return BeamState(alive, ended, cache, state.done | cannot_improve | has_enough)

    def abandon(self, model: Decoding, state: BeamState, rows: Bool[Array, "batch"]) -> BeamState:
        return state._replace(done=state.done | rows)

    def finish(self, model: Decoding, state: BeamState) -> Output:
        return model._replace(end=model.end[:: self.beams]).read_output(state.ended.ids[:, 0])

    def log_probabilities(self, model: Decoding, state: BeamState) -> None:
        return None  # It keeps only their sums.

    def done(self, model: Decoding, state: BeamState) -> Bool[Array, "batch"]:
        return state.done

    def preview(self, model: Decoding, state: BeamState) -> Tokens:
        best_alive = best_of(state.alive, 1)[0]
        best = jnp.where(state.done[:, None], state.ended.ids[:, 0], best_alive.ids[:, 0])
        return model._replace(end=model.end[:: self.beams]).read_output(best).tokens

    def so_far(self, model: Decoding, state: BeamState) -> tuple[Tokens, Lengths]:
        return self.preview(model, state), jnp.zeros(len(state.done), jnp.int32)

    def bind(self, model: Conditioned) -> Sampler:
        sampler, copies = with_copies(self, model, self.beams)
        if isinstance(model.memory, Encoded):
            copies = copies._replace(memory=copies.memory._replace(layers=model.memory.layers))
        return SamplerSpec.bind(sampler, copies)

    def check(self) -> None:
        super().check()
        require(self.beams >= 1, "beams must be at least 1.")
        require(
            not self.reshapes, "temperature, top_k, top_p and min_p do not apply to beam search."
        )

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        return "needs beams above 1" if self.beams == 1 else super().cannot_run(method, causal)


def best_of(candidates: Beams, count: int) -> tuple[Beams, Int[Array, "batch count"]]:
    """Returns the `count` best, and where they stood."""
    scores, order = jax.lax.top_k(candidates.scores, count)
    return Beams(jnp.take_along_axis(candidates.ids, order[..., None], axis=1), scores), order


def in_parents_rows(
    children: Beams, parent: Int[Array, "batch beams"]
) -> tuple[Beams, Int[Array, "batch beams"]]:
    """Returns the children and their parents, in an order that moves few rows of the cache.

    A beam's first child stays in its row. The others take the rows of beams that have no child.
    """
    beams = parent.shape[1]
    is_child_of = parent[..., None] == jnp.arange(beams)
    first_child = is_child_of.argmax(axis=1)
    is_first = jnp.take_along_axis(first_child, parent, axis=1) == jnp.arange(beams)
    later_children = jnp.argsort(is_first, axis=1, stable=True)
    is_free = ~is_child_of.any(axis=1)
    newcomer = jnp.take_along_axis(later_children, jnp.cumsum(is_free, axis=1) - 1, axis=1)
    order = jnp.where(is_free, newcomer, first_child)
    ids = jnp.take_along_axis(children.ids, order[..., None], axis=1)
    scores = jnp.take_along_axis(children.scores, order, axis=1)
    return Beams(ids, scores), jnp.take_along_axis(parent, order, axis=1)


def _with_prefix(
    model: Decoding, places: Int[Array, "rows 1"], scores: Float[Array, "rows vocabulary"]
) -> Float[Array, "rows vocabulary"]:
    """Returns the scores, with the prefix's token certain wherever it has one."""
    token = model.or_fixed(places, jnp.full_like(places, -1))
    certain = jnp.where(jnp.arange(scores.shape[1]) == token, 0.0, -jnp.inf)
    return jnp.where(token >= 0, certain, scores)
