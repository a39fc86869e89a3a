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
from jaxdiff.data.infilling import Draft, encode_draft
from jaxdiff.data.templates import Template
from jaxdiff.errors import require
from jaxdiff.generation import Generator, Request
from jaxdiff.networks import Params
from jaxdiff.workdir import Description, read_description

log = logging.getLogger(__name__)

Source = str | Mapping[str, Any]


class Job(NamedTuple):
    """One text to write."""

    source: str = ""
    draft: Draft | None = None
    tokens: int | None = None


class Prediction(NamedTuple):
    text: str
    unfinished: bool  # the sampler ran out of steps or room


class Model:
    """Made by `jaxdiff.load`. `generate` and `infill` are public."""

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
        jobs = map(Job, self.sources(texts, num_samples))
        return [prediction.text for prediction in self.predict(jobs, Counter(), seed, batch_size, options)]

    def infill(
        self,
        drafts: Iterable[Draft],
        sources: Iterable[Source] | None = None,
        *,
        tokens: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[str]:
        """Completes each draft, a string with gaps marked `___` or a list of keywords, keeping every given token.

        `tokens` says about how many to add to each. A model that was trained on pairs needs `sources` too.
        """
        require(not isinstance(drafts, str), "Give a list of drafts, even for one.")
        drafts = list(drafts)
        texts = list(self.sources(sources, None if self.config.data.source else len(drafts)))
        require(len(texts) == len(drafts), f"There are {len(drafts)} drafts but {len(texts)} sources.")
        jobs = (Job(text, draft, tokens) for text, draft in zip(texts, drafts, strict=True))
        return [prediction.text for prediction in self.predict(jobs, Counter(), seed, batch_size, options)]

    def sources(self, texts: Iterable[Source] | None, num_samples: int | None) -> Iterable[str]:
        if not self.config.data.source:
            require(texts is None and num_samples is not None, "This model takes no source: give it num_samples.")
            count = convert("num_samples", num_samples, int)
            require(count >= 0, "num_samples must not be negative.")
            return ("" for _ in range(count))
        require(texts is not None and num_samples is None, "This model needs sources, and takes no num_samples.")
        require(not isinstance(texts, str | Mapping), "Give a list of sources, even for one.")
        return (self._source_text(f"Source {number}", text) for number, text in enumerate(texts, 1))  # type: ignore[arg-type]

    def predict(
        self,
        jobs: Iterable[Job],
        counts: Counter[str],
        seed: int | None,
        batch_size: int | None,
        options: Mapping[str, Any],
    ) -> Iterator[Prediction]:
        """Checks the settings, then streams. What was cut or left unfinished is logged and added to `counts`."""
        seed = self.config.seed if seed is None else convert("seed", seed, int)
        batch_size = self.config.eval.batch_size if batch_size is None else convert("batch_size", batch_size, int)
        require(0 <= seed < 2**32, "seed must be from 0 to 2^32 - 1.")
        require(batch_size >= 1, "batch_size must be at least 1.")
        mesh, width = sharding.make_mesh(), self.config.data.max_source_len
        generator = Generator(
            self.blueprint, self.params, mesh, make_options(self.config, options), seed, batch_size, width
        )
        return self._stream(generator, jobs, counts)

    def _stream(self, generator: Generator, jobs: Iterable[Job], counts: Counter[str]) -> Iterator[Prediction]:
        encoder = Encoder(self.config.data, self.tokenizer)
        requests = (
            self._request(number, job, source)
            for chunk in chunks(enumerate(jobs, 1), 256)
            for (number, job), source in zip(chunk, encoder.sources([job.source for _, job in chunk]), strict=True)
        )
        for answer in generator(requests):
            encoder.counts["unfinished"] += answer.unfinished
            yield Prediction(self.tokenizer.decode(answer.ids), answer.unfinished)
        for remark in remarks(encoder.counts):
            log.warning(remark)
        counts.update(encoder.counts)

    def _request(self, number: int, job: Job, source: list[int]) -> Request:
        if job.draft is None:
            return Request(source)
        require(
            self.blueprint.method.needs.infills, f"Infilling needs an insertion model, not {self.config.method.name}."
        )
        tokens, room = 0 if job.tokens is None else convert("tokens", job.tokens, int), self.blueprint.task.room
        require(job.tokens is None or tokens >= 1, "tokens must be at least 1.")
        given, open_gaps = encode_draft(self.tokenizer, job.draft, f"Draft {number}")
        require(given or not tokens, f"Draft {number} gives no text, so the number of tokens cannot be steered.")
        require(
            len(given) + max(tokens, 1) <= room,
            f"Draft {number} has {len(given)} tokens and is to gain {tokens or 'more'}; there is room for {room}.",
        )
        return Request(source, given, open_gaps, tokens)

    def _source_text(self, where: str, text: Source) -> str:
        require(isinstance(text, str | Mapping), f"{where} is neither a string nor a mapping of columns.")
        template = Template("text" if isinstance(text, str) else self.config.data.source)
        return template.fill(select_cells(where, {"text": text} if isinstance(text, str) else text, template.columns))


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
