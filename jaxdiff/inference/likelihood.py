"""−log p(target | source): exact, or the mean of draws whose expectation is a bound on it."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Key, UInt

from jaxdiff.data import in_memory
from jaxdiff.data.encoding import Encoder, chunks, pad_pairs, padded_width, scored_tokens
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.storage.lengths import widest_task
from jaxdiff.types import Batch, Estimate, HasLikelihood, Keys, Params, Task
from jaxdiff.utils.integers import round_up
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.randomness import fold, root_key, row_keys, uniform
from jaxdiff.utils.values import convert

Pair = tuple[Sequence[int], Sequence[int]]  # a source and a target

DRAWS = 32
_BATCHES_SORTED_TOGETHER = 32
_FILLER: Pair = [], [0]  # It completes a last batch, and costs a CPU next to nothing.


class Likelihood(NamedTuple):
    """Of one text. Unless it is `exact`, `nll` estimates an upper bound."""

    nll: float  # in nats
    tokens: int  # with any end token
    standard_error: float  # of `nll`
    exact: bool


def stratified_mean(
    estimate: Estimate, keys: Keys, strata: int
) -> tuple[Float[Array, "batch"], Float[Array, "batch"]]:
    """Returns the mean over levels in (0, 1), and its standard error.

    Each of S equal strata gets two draws a and b, so the mean's variance is Σ (a − b)² / (2S)².
    """

    def draw(number: Array) -> Float[Array, "batch"]:
        own = fold(keys, number)
        level = (number // 2 + uniform(fold(own, "level"))) / strata
        return estimate(own, level)

    draws = jax.lax.map(draw, jnp.arange(2 * strata))
    differences = draws[::2] - draws[1::2]
    return draws.mean(axis=0), jnp.linalg.norm(differences, axis=0) / (2 * strata)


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
    """Returns each row's NLL or bound, and its standard error.

    A row's draws follow from `key` and the hash of its tokens.
    """
    method: Any = model_spec.method

    def score(shared: tuple[Params, Array], rows: tuple[Batch, Array]) -> tuple[Array, Array]:
        keys = row_keys(shared[1], rows[1])
        net = model_spec.network(shared[0])
        estimate = method.likelihood(model_spec.task, net, rows[0])
        if method.is_exact:
            return estimate(keys, jnp.zeros(len(keys))), jnp.zeros(len(keys))
        return stratified_mean(estimate, keys, draws // 2)

    with model_spec.matmul_precision():
        results = sharding.on_each_device(mesh, score, (params, key), (batch, hashes))
    return jax.lax.with_sharding_constraint(
        jax.tree.map(jnp.ravel, results), sharding.replicated(mesh)
    )


def scorer(
    loaded: LoadedModel,
    seed: int | None,
    batch_size: int | None,
    draws: int = DRAWS,
) -> Callable[[Iterable[Pair]], Iterator[Likelihood]]:
    """Checks the arguments, and returns a function that yields each pair's likelihood in turn."""
    score = unordered_scorer(loaded, seed, batch_size, draws)
    return lambda pairs: in_order(score(pairs))


def unordered_scorer(
    loaded: LoadedModel,
    seed: int | None,
    batch_size: int | None,
    draws: int = DRAWS,
) -> Callable[..., Iterator[tuple[int, Likelihood]]]:
    """Checks the arguments, and returns `in_batches` for the likelihoods of pairs."""
    spec = dataclasses.replace(loaded.sampling_spec, task=widest_task(loaded.metadata))
    mesh = loaded.mesh
    method: Any = spec.method
    require(
        isinstance(method, HasLikelihood),
        f"{loaded.settings.method_name} has no likelihood, and no bound on one. "
        "arm, mdm, dilm_s and dilm_m can score texts.",
    )
    draws = convert("draws", draws, int)
    require(draws >= 2 and draws % 2 == 0, "draws must be an even number, at least 2.")
    check_limit("draws", draws)
    config = loaded.configure(loaded.settings.seed if seed is None else seed, batch_size)
    key = root_key(config.seed, "score")

    def score(pairs: Sequence[Pair]) -> list[Likelihood]:
        batch = padded(spec, pairs, loaded.longest_source)
        hashes = np.array([zlib.crc32(repr(pair).encode()) for pair in pairs], np.uint32)
        batch, hashes = sharding.place((batch, hashes), sharding.by_rows(mesh))
        scores = score_batch(spec, mesh, draws, loaded.packed(), batch, key, hashes)
        return [
            Likelihood(float(nll), scored_tokens(target), float(error), method.is_exact)
            for nll, error, (_, target) in zip(*sharding.to_host(scores), pairs, strict=True)
        ]

    return functools.partial(in_batches, score, batch_size=config.batch_size, mesh=mesh)


def encode_pair(task: Task, encoder: Encoder, where: str, source: str | None, target: str) -> Pair:
    """Refuses a target that does not fit, since a cut one would have another likelihood."""
    require(isinstance(target, str), f"{where} is not a string.")
    text = in_memory.text_of(target)
    text = text.strip() if encoder.tokenizer.rules.strips else text
    if source is not None:
        before, ids = encoder.with_continuation(source, text)
    else:
        before, ids = [], encoder.tokenizer.encode([text])[0]
    encoder.count_unknown([ids])
    room = task.room_after(len(before))
    require(len(ids) <= room, f"{where} has {len(ids):,} tokens, and there is room for {room:,}.")
    return before, ids


def padded(model_spec: ModelSpec, pairs: Sequence[Pair], max_source_len: int) -> Batch:
    """Returns the pairs padded to one of a few widths, so that few programs are compiled."""
    task = model_spec.task
    sources, targets = zip(*pairs, strict=True)
    source_width = padded_width(max(map(len, sources)), max_source_len)
    longest = max(1, *map(len, targets))
    target_width = padded_width(longest, max(longest, task.room))
    if model_spec.method.needs.full_canvas and not task.stock:
        target_width = task.room
    return pad_pairs(pairs, (source_width, target_width), task.vocabulary.pad)


def in_batches(
    function: Callable[[Sequence[Pair]], Sequence[Any]],
    pairs: Iterable[Pair],
    batch_size: int,
    mesh: Mesh,
    done: Callable[[int], bool] = lambda number: False,
) -> Iterator[tuple[int, Any]]:
    """Yields each pair's number with `function`'s result, from batches of like lengths.

    A batch whose pairs are all `done` is left out.
    """
    rows = 0
    for group in chunks(enumerate(pairs), batch_size * _BATCHES_SORTED_TOGETHER):
        rows = rows or min(batch_size, 1 << (len(group) - 1).bit_length())
        group.sort(key=lambda numbered: tuple(map(len, numbered[1])))
        for numbered in chunks(group, rows):
            numbers, batch = zip(*numbered, strict=True)
            if not all(map(done, numbers)):
                fillers = [_FILLER] * (round_up(rows, mesh.size) - len(batch))
                yield from zip(numbers, function([*batch, *fillers]), strict=False)


def in_order(numbered: Iterable[tuple[int, Any]]) -> Iterator[Any]:
    """Yields the results numbered 0, 1, 2…, each as soon as it has come."""
    waiting = {}
    turn = 0
    for number, result in numbered:
        waiting[number] = result
        while turn in waiting:
            yield waiting.pop(turn)
            turn += 1


def perplexity(nll: float, tokens: float) -> float:
    """Returns exp(Σ nll / Σ tokens), capped so that JSON can hold that of a diverged model."""
    return math.exp(min(nll / tokens, 700.0))


def perplexity_name(method: HasLikelihood) -> str:
    """Returns the key under which logs and results hold it."""
    return "perplexity" if method.is_exact else "perplexity_bound"
