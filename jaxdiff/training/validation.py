"""The loss on held-out rows during training, with the same noise each time and no dropout."""

import dataclasses
import itertools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdiff import networks
from jaxdiff.data import corpus
from jaxdiff.data.encoding import Encoder, pad_pairs, scored_tokens
from jaxdiff.data.examples import examples_of
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.likelihood import perplexity, perplexity_name
from jaxdiff.settings import DataSettings, TrainSettings
from jaxdiff.training.microbatches import Rows
from jaxdiff.training.step import TrainStep, means, summed_loss
from jaxdiff.types import Aligned, Batch, HasLikelihood, Loss, Params, Task
from jaxdiff.utils.integers import ceil_divide, round_up
from jaxdiff.utils.progress import progress_bar
from jaxdiff.utils.randomness import fold, root_key, row_keys, uniform

_MOST_ROWS = 256
_TRAINED_ROWS_FOR_EACH = 32  # A row costs about as much to validate as to train on.

# And the losses on the model's own path and on the gold one, and the NLL or its bound.
Sums = tuple[Loss, Float[Array, "2"], Float[Array, ""]]


def row_count(train: TrainSettings) -> int:
    """How many rows to validate on: `train.validation_examples`.

    There -1 takes a small share of the rows trained on between two checkpoints.
    """
    if train.validation_examples >= 0:
        return train.validation_examples
    trained = min(train.checkpoint_every, train.steps) * train.batch_size
    return min(_MOST_ROWS, ceil_divide(trained, _TRAINED_ROWS_FOR_EACH))


class Validator:
    """Encodes the held-out rows once. A call gives a line of validation.jsonl, less the step.

    They are read as `rows` says, if that is given, and encoded as `data` says.
    """

    def __init__(
        self,
        step: TrainStep,
        data: DataSettings,
        tokenizer: Tokenizer,
        rows: DataSettings | None = None,
    ) -> None:
        mesh = step.mesh
        task = step.model_spec.task
        limit = row_count(step.train)
        held_out = examples_of(corpus.validation_rows(rows or data))
        usable = (row for row in held_out if row.target.strip())
        self.examples = list(itertools.islice(usable, limit))
        pairs = Encoder(data, tokenizer, task.framing).pairs(self.examples)[:limit]
        name = data.eval or f"The part of {data.train} that is held out"
        cause = " The teacher's outputs for them are empty." * bool(data.teacher or task.stock)
        require(pairs, f"{name} has no row with a target to validate on.{cause}")
        # Losses on other rows are not to be compared.
        self._rows_hash = zlib.crc32(repr(pairs).encode())
        self._count = len(pairs)
        self._tokens = sum(scored_tokens(target) for _, target in pairs)
        self._mesh = mesh
        self._seed = step.seed

        sources, targets = zip(*pairs, strict=True)
        width = task.room if step.model_spec.method.needs.full_canvas else max(map(len, targets))
        self._rows = pad_pairs(pairs, (max(map(len, sources)), width), task.vocabulary.pad)
        self._at_a_time = mesh.size * step.bucketer.rows_a_device(round_up(len(pairs), mesh.size))

        runtime = dataclasses.replace(step.model_spec.runtime, dropout=0.0, attention_dropout=0.0)
        spec = step.model_spec.network_spec
        if step.train.ema_decay:  # Averaged weights come with their adapters merged.
            spec = networks.without_adapters(spec)
        self._model_spec = dataclasses.replace(step.model_spec, network_spec=spec, runtime=runtime)
        self._bucketer = dataclasses.replace(step.bucketer, widths=())
        is_aligned = isinstance(step.model_spec.method, Aligned) and not task.stock
        self._compares_paths = bool(data.source) and is_aligned
        self._jitted = jax.jit(self._sums, out_shardings=sharding.replicated(mesh))

    def __call__(self, params: Params) -> dict[str, float]:
        parts = []
        with progress_bar("Validating", self._count, leave=False) as bar:
            for start in range(0, self._count, self._at_a_time):
                numbers = start + np.arange(self._at_a_time)
                real = numbers < self._count
                inputs = sharding.place(
                    (self._batch(numbers), numbers, real), sharding.by_rows(self._mesh)
                )
                parts.append(jax.device_get(self._jitted(params, *inputs)))
                bar.update(int(real.sum()))
        sums, paths, nll = jax.tree.map(lambda *values: np.sum(values, axis=0), *parts)
        figures = {name: float(value) for name, value in means(sums).items()}
        if isinstance(method := self._model_spec.method, HasLikelihood):
            figures[perplexity_name(method)] = perplexity(float(nll), self._tokens)
        if self._compares_paths:
            own, gold = (paths / self._count).tolist()
            figures |= {
                "own_path_loss": own,
                "gold_path_loss": gold,
                "path_ratio": own / max(gold, 1e-9),
            }
        return figures | {"rows_hash": self._rows_hash}

    def _batch(self, numbers: np.ndarray) -> Batch:
        """The first row fills the places past the last."""
        return jax.tree.map(lambda x: x[np.where(numbers < self._count, numbers, 0)], self._rows)

    def _sums(
        self, params: Params, batch: Batch, numbers: Int[Array, "batch"], real: Bool[Array, "batch"]
    ) -> Sums:
        keys = row_keys(root_key(self._seed, "validation"), numbers)
        return self._bucketer.total(self._own_sums, params, Rows(batch, keys, real))

    def _own_sums(self, params: Params, task: Task, rows: Rows) -> Sums:
        method = self._model_spec.method
        net = self._model_spec.network(params)
        sums = summed_loss(method, net, task, rows, jnp.float32(1))
        paths = jnp.zeros((2, len(rows.real)))
        if self._compares_paths:
            assert isinstance(method, Aligned)
            paths = method.path_losses(task, net, rows.batch, rows.keys)
        nll = jnp.zeros(len(rows.real))
        if isinstance(method, HasLikelihood):
            # One draw a row: the rows average its noise out.
            estimate = method.likelihood(task, net, rows.batch)
            nll = estimate(fold(rows.keys, "score"), uniform(fold(rows.keys, "level")))
        paths, nll = (jnp.where(rows.real, x, 0.0).sum(axis=-1) for x in (paths, nll))
        return sums, paths, nll
