"""A trained model: text in, text out."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxdiff import networks, sharding
from jaxdiff.blueprint import Blueprint
from jaxdiff.checkpoint import Checkpoints, saved_steps
from jaxdiff.config import convert, make_options
from jaxdiff.data.encoding import Encoder, chunks, remarks
from jaxdiff.data.examples import select_cells
from jaxdiff.data.templates import Template
from jaxdiff.errors import require
from jaxdiff.generation import Generator, Request
from jaxdiff.networks import Params
from jaxdiff.workdir import Description, read_description

log = logging.getLogger(__name__)

Source = str | Mapping[str, Any]


class Prediction(NamedTuple):
    text: str
    unfinished: bool  # the sampler ran out of steps or room


class Model:
    """Made by `jaxdiff.load`."""

    def __init__(self, description: Description, params: Params, step: int) -> None:
        self.config, self.tokenizer, self.params, self.step = description.config, description.tokenizer, params, step
        self.blueprint = Blueprint.of(self.config, description.task, description.spec)

    def generate(
        self,
        texts: Iterable[Source] | None = None,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[str]:
        """One text for each of `texts`, in order, or `num_samples` texts from a model that takes no source.

        A source is a string, or a mapping with the columns that training read. `options` are the sampler's,
        such as `steps`; they, the seed and the batch size default to the run's own.
        """
        predictions = self.predict(self.sources(texts, num_samples), seed=seed, batch_size=batch_size, **options)
        return [prediction.text for prediction in predictions]

    def sources(self, texts: Iterable[Source] | None, num_samples: int | None) -> Iterable[str]:
        if not self.config.data.source:
            require(texts is None and num_samples is not None, "This model takes no source: give it num_samples.")
            count = convert("num_samples", num_samples, int)
            require(count >= 0, "num_samples must not be negative.")
            return ("" for _ in range(count))
        require(texts is not None and num_samples is None, "This model needs sources, and takes no num_samples.")
        require(not isinstance(texts, str | Mapping), "Give a list of sources, even for one.")
        return (self._source_text(number, text) for number, text in enumerate(texts, 1))  # type: ignore[arg-type]

    def predict(self, sources: Iterable[str], counts: Counter[str] | None = None, **settings: Any) -> Iterator[Prediction]:
        """Streams. What was cut or left unfinished is logged at the end, and added to `counts`."""
        generator, encoder = self._generator(**settings), Encoder(self.config.data, self.tokenizer)
        requests = (Request(source) for chunk in chunks(sources, 256) for source in encoder.sources(chunk))
        for answer in generator(requests):
            encoder.counts["unfinished"] += answer.unfinished
            yield Prediction(self.tokenizer.decode(answer.ids), answer.unfinished)
        for remark in remarks(encoder.counts):
            log.warning(remark)
        if counts is not None:
            counts.update(encoder.counts)

    def _generator(self, seed: int | None = None, batch_size: int | None = None, **options: Any) -> Generator:
        seed = self.config.seed if seed is None else convert("seed", seed, int)
        batch_size = self.config.eval.batch_size if batch_size is None else convert("batch_size", batch_size, int)
        require(0 <= seed < 2**32, "seed must be from 0 to 2^32 - 1.")
        require(batch_size >= 1, "batch_size must be at least 1.")
        mesh, width = sharding.make_mesh(), self.config.data.max_source_len
        return Generator(self.blueprint, self.params, mesh, make_options(self.config, options), seed, batch_size, width)

    def _source_text(self, number: int, text: Source) -> str:
        require(isinstance(text, str | Mapping), f"Source {number} is neither a string nor a mapping of columns.")
        template = Template("text" if isinstance(text, str) else self.config.data.source)
        row = {"text": text} if isinstance(text, str) else text
        return template.fill(select_cells(f"Source {number}", row, template.columns))


def load(path: str | os.PathLike[str]) -> Model:
    """Opens the newest checkpoint of a workdir, on whatever devices are here."""
    folder = Path(path).expanduser()
    require(folder.is_dir(), f"There is no model at {folder}: name the workdir of a run.")
    description = read_description(folder)
    require(saved_steps(folder), f"{folder} has no checkpoint yet.")
    layout = sharding.replicated(sharding.make_mesh())
    like = jax.tree.map(lambda x: x.update(sharding=layout), networks.param_shapes(description.spec))
    with Checkpoints(folder) as checkpoints:
        step, items, _ = checkpoints.restore({"params": like})
    return Model(description, items["params"], step)
