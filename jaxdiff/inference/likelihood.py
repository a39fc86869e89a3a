"""−log p(target | source): exact, or the mean of draws whose expectation is a bound on it."""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Key, UInt

from jaxdiff.data.encoding import chunks, pad_rows
from jaxdiff.distributed import sharding
from jaxdiff.inference.generation import padded_width
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.networks import for_sampling
from jaxdiff.types import Batch, Estimate, HasLikelihood, Keys, Params
from jaxdiff.utils.integers import round_up
from jaxdiff.utils.randomness import fold, root_key, row_keys, uniform

Pair = tuple[Sequence[int], Sequence[int]]  # a source and a target

DRAWS = 32
_BATCHES_SORTED_TOGETHER = 32


class Likelihood(NamedTuple):
    """Of one text. Unless it is `exact`, `nll` estimates an upper bound."""

    nll: float  # in nats
    tokens: int  # with the end token
    standard_error: float  # of `nll`
    exact: bool


def stratified_mean(
    estimate: Estimate, keys: Keys, strata: int
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """The mean over levels in (0, 1), and its standard error.

    Each of S equal strata gets two draws a and b, so the mean's variance is Σ (a − b)² / (2S)².
    """

    def draw(number: Array) -> Float[Array, "batch"]:
        own = fold(keys, number)
        level = (number // 2 + uniform(fold(own, "level"))) / strata
        return estimate(own, level)

    draws = jax.lax.map(draw, jnp.arange(2 * strata))
    differences = draws[::2] - draws[1::2]
    return draws.mean(axis=0), jnp.linalg.norm(differences, axis=0) / (2 * strata)


def of_rows(
    model_spec: ModelSpec, params: Params, batch: Batch, keys: Keys, draws: int
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """Each row's NLL or bound, and its standard error."""
    method: Any = model_spec.method
    estimate = method.likelihood(model_spec.task, model_spec.network(params), batch)
    if method.is_exact:
        return estimate(keys, jnp.zeros(len(keys))), jnp.zeros(len(keys))
    return stratified_mean(estimate, keys, draws // 2)


@functools.partial(jax.jit, static_argnames=("model_spec", "mesh", "draws"))
def score_batch(
    model_spec: ModelSpec,
    mesh: Mesh,
    draws: int,
    params: Params,
    batch: Batch,
    key: Key[Array, ""],
    hashes: UInt[Array, "batch"],
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """`of_rows` on all devices. A row's draws follow from `key` and the hash of its tokens."""

    def score(shared: tuple[Params, Array], rows: tuple[Batch, Array]) -> tuple[Array, Array]:
        return of_rows(model_spec, shared[0], rows[0], row_keys(shared[1], rows[1]), draws)

    precision = "highest" if model_spec.runtime.dtype == "float32" else None
    with jax.default_matmul_precision(precision):
        shared = for_sampling(model_spec.network_spec, model_spec.runtime, params), key
        results = sharding.on_each_device(mesh, score, shared, (batch, hashes))
    return jax.lax.with_sharding_constraint(
        jax.tree.map(jnp.ravel, results), sharding.replicated(mesh)
    )


@dataclass(frozen=True)
class Scorer:
    """A model with a seed and a number of draws, which turns pairs into likelihoods."""

    model_spec: ModelSpec
    params: Params
    mesh: Mesh
    seed: int
    batch_size: int
    draws: int
    max_source_len: int

    def __call__(self, pairs: Iterable[Pair]) -> Iterator[Likelihood]:
        """In their order."""
        return in_batches(self._score, pairs, self.batch_size, self.mesh)

    def _score(self, pairs: Sequence[Pair]) -> list[Likelihood]:
        method = self.model_spec.method
        assert isinstance(method, HasLikelihood)
        batch = padded(self.model_spec, pairs, self.max_source_len)
        hashes = np.array([zlib.crc32(repr(pair).encode()) for pair in pairs], np.uint32)
        batch, hashes = sharding.place((batch, hashes), sharding.by_rows(self.mesh))
        static = self.model_spec, self.mesh, self.draws
        key = root_key(self.seed, "score")
        nlls, errors = sharding.to_host(score_batch(*static, self.params, batch, key, hashes))
        return [
            Likelihood(float(nll), len(target) + 1, float(error), method.is_exact)
            for nll, error, (_, target) in zip(nlls, errors, pairs, strict=True)
        ]


def padded(model_spec: ModelSpec, pairs: Sequence[Pair], max_source_len: int) -> Batch:
    """To one of a few widths, so that few programs are compiled."""
    task = model_spec.task
    sources, targets = zip(*pairs, strict=True)
    source_width = padded_width(max(map(len, sources)), max_source_len)
    target_width = padded_width(max(1, *map(len, targets)), task.room)
    if model_spec.method.needs.full_canvas:
        target_width = task.room
    pad = task.vocabulary.pad
    return Batch(pad_rows(sources, source_width, pad), pad_rows(targets, target_width, pad))


def in_batches(
    function: Callable[[Sequence[Pair]], Sequence[Any]],
    pairs: Iterable[Pair],
    batch_size: int,
    mesh: Mesh,
) -> Iterator[Any]:
    """`function`'s result for each pair in order, from batches of one size and of like lengths."""
    rows = 0
    for group in chunks(pairs, batch_size * _BATCHES_SORTED_TOGETHER):
        rows = rows or min(batch_size, 1 << (len(group) - 1).bit_length())
        order = sorted(range(len(group)), key=lambda number: tuple(map(len, group[number])))
        results: dict[int, Any] = {}
        for numbers in chunks(order, rows):
            filled = numbers + numbers[-1:] * (round_up(rows, mesh.size) - len(numbers))
            results |= zip(numbers, function([group[number] for number in filled]), strict=False)
        yield from (results[number] for number in range(len(group)))


def perplexity(nll: float, tokens: float) -> float:
    """exp(Σ nll / Σ tokens). That of a model which has diverged stays a number that JSON holds."""
    return math.exp(min(nll / tokens, 700.0))


def perplexity_name(method: HasLikelihood) -> str:
    """The key under which logs and results hold it."""
    return "perplexity" if method.is_exact else "perplexity_bound"
