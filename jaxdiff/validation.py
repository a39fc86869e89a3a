"""The loss on held-out rows during training, with the same noise each time and no dropout."""

import dataclasses
import itertools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxdiff import sharding
from jaxdiff.data import corpus
from jaxdiff.data.encoding import Encoder, pad_rows
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require
from jaxdiff.microbatches import Microbatch
from jaxdiff.networks import Params
from jaxdiff.randomness import root_key, row_keys
from jaxdiff.train_step import Stepper, means, summed_loss
from jaxdiff.types import Aligned, Batch, Loss


class Validator:
    def __init__(self, stepper: Stepper, tokenizer: Tokenizer) -> None:
        config, mesh, blueprint = stepper.config, stepper.mesh, stepper.blueprint
        encoder, limit = Encoder(config.data, tokenizer), config.train.validation_examples
        usable = (row for row in corpus.validation_examples(config.data) if row.target.strip())
        self.examples = list(itertools.islice(usable, limit))
        pairs = encoder.pairs(self.examples)[:limit]
        require(pairs, f"{config.data.eval} has no row with a target to validate on.")
        self._rows_hash = zlib.crc32(repr(pairs).encode())  # Losses on other rows are not to be compared.
        rows = sharding.round_up(len(pairs), mesh.size)
        sources, targets = zip(*pairs, *pairs[:1] * (rows - len(pairs)), strict=True)
        width = blueprint.task.room if blueprint.method.needs.full_canvas else max(map(len, targets))
        pad = blueprint.task.vocabulary.pad
        batch = Batch(pad_rows(sources, max(map(len, sources)), pad), pad_rows(targets, width, pad))
        self._inputs = sharding.place((batch, np.arange(rows) < len(pairs)), sharding.by_rows(mesh))

        runtime = dataclasses.replace(blueprint.runtime, dropout=0.0, attention_dropout=0.0)
        blueprint = dataclasses.replace(blueprint, runtime=runtime)
        grouping = dataclasses.replace(stepper.grouping, widths=())
        compares_paths = bool(config.data.source) and isinstance(blueprint.method, Aligned)

        def validate(params: Params, batch: Batch, real: Array) -> dict[str, Array]:
            def compute(part: Microbatch) -> tuple[Loss, Array]:
                net = blueprint.network(sharding.gathered(mesh, params))
                sums, paths = summed_loss(blueprint.method, net, part, jnp.float32(1)), jnp.zeros(2)
                if compares_paths:
                    paths = blueprint.method.path_losses(part.task, net, part.batch, part.keys)  # type: ignore[attr-defined]
                    paths = jnp.where(part.real, paths, 0.0).sum(axis=1)
                return sums, paths

            keys = row_keys(root_key(config.seed, "validation"), jnp.arange(rows))
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                sums, paths = grouping.total(compute, batch, keys, real)
            own, gold = paths / len(pairs)
            gap = {"own_path_loss": own, "gold_path_loss": gold, "path_ratio": own / jnp.maximum(gold, 1e-9)}
            return means(sums) | (gap if compares_paths else {})

        self._compiled = jax.jit(validate, out_shardings=sharding.replicated(mesh))

    def __call__(self, params: Params) -> dict[str, float]:
        return jax.tree.map(float, jax.device_get(self._compiled(params, *self._inputs))) | {
            "rows_hash": self._rows_hash
        }
