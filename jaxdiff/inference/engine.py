"""A model's weights at work. `jaxdiff.Model` has an Engine, and gives it its public face.

A text goes one way: Job ─encode→ Request ─Scheduler→ Answer ─decode→ Result. Its sampler comes
from `sampling.options.choose_sampler`, and `sampling.driver` runs that.
"""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxdiff.config import sampler_for
from jaxdiff.data.encoding import Encoder, chunks, padded_width
from jaxdiff.data.infilling import token_kinds
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime, sampled_spec
from jaxdiff.inference.replays import Replay, replay_of
from jaxdiff.inference.requests import Job, Request, with_given_tokens
from jaxdiff.inference.results import Answer, Result
from jaxdiff.inference.scheduler import Scheduler
from jaxdiff.networks import lora
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.settings import Settings
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import Params
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.progress import progress_bar
from jaxdiff.utils.values import convert

log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 32
_REPLAYS_AT_A_TIME = 4
_LONGEST_WARM_PREFIX = 32


class GenerationConfig(NamedTuple):
    """A call's checked settings."""

    sampler: SamplerSpec
    options: dict[str, Any]  # the flat ones that choose it
    seed: int
    batch_size: int
    sequences: int  # texts for each job


@dataclass(frozen=True, eq=False)
class Engine:
    """Weights with their metadata, which turn jobs into results. Nothing of it is public."""

    metadata: ModelMetadata
    params: Params
    step: int = 0
    folder: Path | None = None
    fingerprint: str = ""  # of the saved weights, by which results name them
    _packed: dict[str, Params] = field(default_factory=dict, init=False)  # by `quantize`
    _warm_sizes: set[int] = field(default_factory=set, init=False)  # of a batch

    @classmethod
    def of(cls, metadata: ModelMetadata, params: Params, *rest: Any) -> "Engine":
        """Returns the engine for weights as training left them, with any adapters merged."""
        spec = sampled_spec(metadata.settings.method, metadata.network_spec)
        merged = params if spec.lora_rank else lora.merge(params)
        return cls(metadata._replace(network_spec=spec), merged, *rest)

    def with_settings(self, settings: Settings) -> "Engine":
        """Returns an engine for the same weights under other settings."""
        return dataclasses.replace(self, metadata=self.metadata._replace(settings=settings))

    @property
    def settings(self) -> Settings:
        return self.metadata.settings

    @property
    def tokenizer(self) -> Tokenizer:
        return self.metadata.tokenizer

    @property
    def model_spec(self) -> ModelSpec:
        """The model as it runs on the devices that are here."""
        spec = self.metadata.network_spec
        runtime = choose_runtime(self.settings.model, spec, training=False)
        return ModelSpec(self.settings.method, self.metadata.task, spec, runtime)

    @property
    def mesh(self) -> Mesh:
        """The devices. Weights that are still being trained lie on the trainer's."""
        layout = next(iter(self.params.values())).sharding
        return getattr(layout, "mesh", None) or sharding.make_mesh()

    def encoder(self) -> Encoder:
        """Returns what turns texts into tokens as training did, with counts of its own."""
        return Encoder(self.settings.data, self.tokenizer, self.metadata.task.framing)

    def configure(
        self,
        seed: int | None = None,
        batch_size: int | None = None,
        options: Mapping[str, Any] = {},
        sequences: int | None = None,
        fills_gaps: bool = False,
    ) -> GenerationConfig:
        """Checks a call's arguments. Those that are None are the run's own."""
        seed = convert("seed", self.settings.seed if seed is None else seed, int)
        batch_size = self.settings.eval.batch_size if batch_size is None else batch_size
        batch_size = convert("batch_size", batch_size, int)
        sequences = convert("num_return_sequences", 1 if sequences is None else sequences, int)
        require(0 <= seed < 2**32, "seed must be from 0 to 2^32 - 1.")
        require(batch_size >= 1, "batch_size must be at least 1.")
        require(sequences >= 1, "num_return_sequences must be at least 1.")
        check_limit("eval.batch_size", batch_size, called="batch_size")
        check_limit("num_return_sequences", sequences)
        sampler, chosen = sampler_for(
            self.settings, options, fills_gaps=fills_gaps, draws=sequences > 1
        )
        return GenerationConfig(sampler, chosen, seed, batch_size, sequences)

    def generate(
        self,
        jobs: Iterable[Job],
        config: GenerationConfig,
        *,
        counts: Counter[str] | None = None,
        lazy: bool = False,
        timed: bool = False,
        show_progress: bool = False,
        total: int | None = None,
    ) -> Iterator[Result]:
        """Yields each job's results in turn. If `lazy`, it reads no further ahead than a batch.

        What was cut or left unfinished is logged, and added to any `counts`.
        """
        encoder = self.encoder()
        requests = self._requests(jobs, config, encoder)
        with progress_bar("Generating", total, shown=show_progress) as bar:
            for answer in self.answers(requests, config, lazy, timed, bar):
                encoder.counts["unfinished"] += answer.finish_reason != "end"
                yield Result.of(self.tokenizer, answer)
        for remark in encoder.remarks():
            log.warning(remark)
        if counts is not None:
            counts.update(encoder.counts)

    def answers(
        self,
        requests: Iterable[Request],
        config: GenerationConfig,
        lazy: bool = False,
        timed: bool = False,
        bar: Any = None,
    ) -> Iterator[Answer]:
        """Yields the answers in the order of the requests' numbers, which must differ."""
        most = max(1, config.batch_size // config.sequences)
        scheduler = None
        for group in chunks(requests, most if lazy else most * _BATCHES_SORTED_TOGETHER):
            # A last batch is filled up, to save a compilation.
            size = self._batch_size_for(len(group), most)
            scheduler = scheduler or self._scheduler(config, size, timed)
            ended = {}
            for answer in scheduler.run(group):
                ended[answer.request.number, answer.sequence] = answer
                if bar is not None and not answer.sequence:
                    bar.update()
            yield from (ended[key] for key in sorted(ended))

    def stream(self, job: Job, config: GenerationConfig) -> Iterator[Result]:
        """Checks the job, and returns its text after each pass, which runs when it is asked for."""
        encoder = self.encoder()
        requests = list(self._requests([job], config, encoder))
        for remark in encoder.remarks():
            log.warning(remark)
        steps = self._scheduler(config, 1).run(requests, every_pass=True)
        shown = (answer for answer in steps if answer.passes or answer.finish_reason)
        return (Result.of(self.tokenizer, answer) for answer in shown)

    def replays(self, jobs: Iterable[Job], config: GenerationConfig) -> Iterator[Replay]:
        """Yields each job's text, with the frames that show how it came about."""
        for group in chunks(self._requests(jobs, config, self.encoder()), _REPLAYS_AT_A_TIME):
            histories: dict[int, list[Answer]] = {request.number: [] for request in group}
            scheduler = self._scheduler(config, 1 << (len(group) - 1).bit_length())
            for answer in scheduler.run(group, every_pass=True):
                histories[answer.request.number].append(answer)
            yield from (replay_of(self.tokenizer, history) for history in histories.values())

    def warm_up(self, configs: Sequence[GenerationConfig], longest: int, stream: bool) -> None:
        """Compiles each config for every width to which sources of up to `longest` are padded."""
        task, data = self.metadata.task, self.settings.data
        lengths = range(1, min(longest, data.max_source_len) + 1) if data.source else [0]
        widths = {padded_width(length, data.max_source_len) for length in lengths}
        # A prefix may take a stock model to a larger cache.
        prefixes = {0, min(_LONGEST_WARM_PREFIX, task.room) if task.stock else 0}
        sizes = {configs[0].batch_size, *[1] * stream}
        cases = list(itertools.product(configs, sizes, widths, prefixes))
        pad = task.vocabulary.pad
        with progress_bar("Compiling", len(cases), leave=False) as bar:
            for config, size, width, prefix in cases:
                request = Request([pad] * width, config.sampler, given=[pad] * prefix)
                self._scheduler(config, size).compile(request)
                bar.update()
        self._warm_sizes.add(configs[0].batch_size)

    def _requests(
        self, jobs: Iterable[Job], config: GenerationConfig, encoder: Encoder
    ) -> Iterator[Request]:
        for number, job in enumerate(jobs):
            [source] = encoder.sources([job.source])
            request = Request(source, config.sampler, config.seed, number, job)
            request = with_given_tokens(self.metadata, request)
            encoder.count_unknown([list(request.given)])
            yield request

    def _scheduler(self, config: GenerationConfig, size: int, timed: bool = False) -> Scheduler:
        spec, mesh, quantize = self.model_spec, self.mesh, config.sampler.quantize
        packed = self._packed.get(quantize)
        if packed is None:
            self._packed.clear()  # One copy beside the weights is enough.
            packed = self._packed[quantize] = spec.pack(self.params, mesh, quantize == "int8")
        kinds = functools.partial(token_kinds, self.tokenizer)
        width = self.settings.data.max_source_len
        return Scheduler(spec, packed, mesh, size, width, config.sequences, kinds, timed)

    def _batch_size_for(self, count: int, most: int) -> int:
        """Returns a smaller batch for a few requests, and if there is one a size that is warm."""
        warm = sorted(size for size in self._warm_sizes if size <= most)
        if warm and count <= most:
            return next((size for size in warm if size >= count), warm[-1])
        return min(most, 1 << (count - 1).bit_length())
