"""Beam search as a sampler, with the scoring and stopping rules of Hugging Face's `generate`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.types import Cache, Keys, Output, Sampler, Tokens, Vocabulary
from jaxdiff.utils import token_rows


class Beams(NamedTuple):
    ids: Int[Array, "batch beams steps+1"]  # from <s> on
    scores: Float[Array, "batch beams"]  # best first

    def best(self, count: int) -> tuple["Beams", Int[Array, "batch count"]]:
        scores, order = jax.lax.top_k(self.scores, count)
        return Beams(jnp.take_along_axis(self.ids, order[..., None], axis=1), scores), order


class State(NamedTuple):
    alive: Beams  # by log-probability
    ended: Beams  # by log-probability over length^penalty
    cache: Cache
    done: Bool[Array, "batch"]


def beam_search(
    first_cache: Callable[[], Cache],
    predict: Callable[[Cache, Int[Array, "rows"], Int[Array, ""]], tuple[Float[Array, "rows vocabulary"], Cache]],
    shape: tuple[int, int, int],
    vocabulary: Vocabulary,
    length_penalty: float,
) -> Sampler:
    """`shape` is (batch, beams, steps). `predict` gives log-probabilities for batch·beams rows."""
    batch, beams, steps = shape

    def init() -> State:
        nothing = Beams(jnp.full((batch, beams, steps + 1), vocabulary.bos, jnp.int32), jnp.full(shape[:2], -jnp.inf))
        return State(
            nothing._replace(scores=nothing.scores.at[:, 0].set(0)), nothing, first_cache(), jnp.zeros(batch, bool)
        )

    def step(state: State, index: Int[Array, ""], _: Keys) -> State:
        log_probabilities, cache = predict(state.cache, state.alive.ids[:, :, index].ravel(), index)
        extended = state.alive.scores[..., None] + log_probabilities.reshape(batch, beams, -1)
        # Each beam can end only once, so twice as many candidates leave enough that go on.
        scores, choice = jax.lax.top_k(extended.reshape(batch, -1), 2 * beams)
        parent, token = jnp.divmod(choice, extended.shape[-1])
        ids = jnp.take_along_axis(state.alive.ids, parent[..., None], axis=1).at[:, :, index + 1].set(token)

        ends, scale = (token == vocabulary.eos) | (index == steps - 1), (index + 2.0) ** length_penalty
        admitted = ends & (jnp.arange(2 * beams) < beams) & ~state.done[:, None]
        new = Beams(ids, jnp.where(admitted, scores / scale, -jnp.inf))
        ended, _ = jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), state.ended, new).best(beams)
        alive, order = Beams(ids, jnp.where(ends, -jnp.inf, scores)).best(beams)

        rows = (beams * jnp.arange(batch)[:, None] + jnp.take_along_axis(parent, order, axis=1)).ravel()
        done = state.done | (alive.scores[:, 0] / scale <= ended.scores[:, -1])
        return State(alive, ended, jax.tree.map(lambda x: x[rows], cache), done)

    def finish(state: State) -> Output:
        best = state.ended.ids[:, 0]
        return Output(token_rows.read_text(best, vocabulary), ~token_rows.has_end(best, vocabulary))

    def draft(state: State) -> Tokens:
        return token_rows.read_text(
            jnp.where(state.done[:, None], state.ended.ids[:, 0], state.alive.ids[:, 0]), vocabulary
        )

    return Sampler(steps, init, step, finish, lambda state: state.done, draft)
