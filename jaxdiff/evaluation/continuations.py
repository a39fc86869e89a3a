"""A left-to-right language model on bare text: no chat template, and no end token after it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from jaxdiff.data.encoding import pad_rows, padded_width
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.engine import Engine
from jaxdiff.inference.likelihood import Pair, in_batches
from jaxdiff.inference.model_spec import ModelSpec
from jaxdiff.inference.requests import Request
from jaxdiff.ops import vocabulary_head
from jaxdiff.types import Params, Tokens
from jaxdiff.utils import token_rows


def reads_any_text(model: Engine) -> bool:
    """Whether it is a stock decoder, or an `arm` that was trained on plain text."""
    is_plain_arm = model.settings.method_name == "arm" and not model.settings.data.source
    return model.metadata.task.continues_source or is_plain_arm


def log_likelihoods(
    model: Engine, pairs: Sequence[tuple[str, str]], batch_size: int | None
) -> list[tuple[float, bool]]:
    """log p(continuation | context), and whether each of its tokens is the likeliest.

    The two are encoded as one text, in which white space belongs to the word after it.
    """
    contexts = model.tokenizer.encode([context.rstrip() for context, _ in pairs])
    texts = model.tokenizer.encode([context + continuation for context, continuation in pairs])
    rows = [
        ([*_opening(model, bool(context)), *context], text[len(context) :])
        for context, text in zip(contexts, texts, strict=True)
    ]
    return _scored(model, rows, batch_size)


def rolling(model: Engine, texts: Sequence[str], batch_size: int | None) -> list[float]:
    """log p(text), in windows as long as the model reads, each after as much as fits before it."""
    opening = _opening(model, has_context=False)
    size = _positions(model) - len(opening) + 1
    windows = [
        [
            ([*opening, *ids[:start]], ids[start : start + size])
            for start in range(0, len(ids), size)
        ]
        for ids in model.tokenizer.encode(texts)
    ]
    scores = iter(_scored(model, [pair for pairs in windows for pair in pairs], batch_size))
    return [sum(next(scores)[0] for _ in pairs) for pairs in windows]


def generate(
    model: Engine,
    contexts: Sequence[str],
    seed: int | None,
    batch_size: int | None,
    options: Mapping[str, Any],
) -> list[str]:
    """What a stock decoder writes after each context, of which it keeps the end."""
    config = model.configure(seed, batch_size, options)
    longest = model.settings.data.max_source_len
    room = max(1, min(longest, _positions(model) - options["max_new_tokens"]))
    rows = ([*_opening(model, bool(ids)), *ids][-room:] for ids in model.tokenizer.encode(contexts))
    requests = (Request(ids, config.sampler, config.seed, row) for row, ids in enumerate(rows))
    answers = model.answers(requests, config)
    return [model.tokenizer.decode_continuation(answer.ids) for answer in answers]


@functools.partial(jax.jit, static_argnames=("model_spec", "mesh"))
def score_batch(
    model_spec: ModelSpec, mesh: Mesh, params: Params, texts: Tokens, given: Array
) -> tuple[Float[Array, "batch"], Bool[Array, "batch"]]:
    """Of each row's tokens after the first `given`."""

    def score(params: Params, rows: tuple[Tokens, Array]) -> tuple[Array, Array]:
        texts, given = rows
        net = model_spec.network(params)
        added = model_spec.task.added_tokens
        head = vocabulary_head.forbid(net.head(), added) if added else net.head()
        read = Tokens(texts.ids[:, :-1], texts.length - 1)
        hidden = net.decode(net.encode(Tokens(texts.ids[:, :0], 0 * given)), read)
        labels = texts.ids[:, 1:]
        counted = token_rows.in_use(read) & (jnp.arange(labels.shape[1]) >= given[:, None] - 1)
        losses = vocabulary_head.cross_entropy(hidden, head, labels)
        is_likeliest = vocabulary_head.argmax(hidden, head) == labels
        return -losses.sum(axis=1, where=counted), is_likeliest.all(axis=1, where=counted)

    with model_spec.matmul_precision():
        results = sharding.on_each_device(mesh, score, params, (texts, given))
    return jax.lax.with_sharding_constraint(
        jax.tree.map(jnp.ravel, results), sharding.replicated(mesh)
    )


def _scored(model: Engine, pairs: Sequence[Pair], batch_size: int | None) -> list[Any]:
    """A context that does not fit loses its beginning."""
    longest = _positions(model) + 1  # The last token is not read.
    for _, continuation in pairs:
        require(
            len(continuation) < longest,
            f"A continuation has {len(continuation):,} tokens; the model reads {longest - 1:,}.",
        )
    cut = [(context[len(ids) - longest :], ids) for context, ids in pairs]
    batch_size = model.configure(batch_size=batch_size).batch_size
    mesh = model.mesh

    def score(batch: Sequence[Pair]) -> list[tuple[float, bool]]:
        rows = [[*context, *ids] for context, ids in batch]
        width = padded_width(max(map(len, rows)), longest)
        texts = pad_rows(rows, width, model.tokenizer.vocabulary.pad)
        given = texts.length - [len(ids) for _, ids in batch]  # type: ignore[operator]
        inputs = sharding.place((texts, given), sharding.by_rows(mesh))
        sums, flags = sharding.to_host(score_batch(model.model_spec, mesh, model.params, *inputs))
        return list(zip(sums.tolist(), flags.tolist(), strict=True))

    return list(in_batches(score, cut, batch_size, mesh))


def _opening(model: Engine, has_context: bool) -> list[int]:
    task = model.metadata.task
    if task.stock and has_context and not model.tokenizer.adds_start:
        return []
    return list(task.opening or [task.decoder_start])


def _positions(model: Engine) -> int:
    task = model.metadata.task
    return task.stock.positions if task.stock else task.room + len(task.opening or [0])
