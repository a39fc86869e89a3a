"""A model's weights at work: it samples and scores. `jaxdiff.Model` gives it its public face."""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxdiff import networks
from jaxdiff.config import change_options, convert
from jaxdiff.config.checks import check_sampler
from jaxdiff.data import in_memory
from jaxdiff.data.encoding import Encoder, chunks
from jaxdiff.data.infilling import token_kinds
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.generation import Generator, Request, arranged
from jaxdiff.inference.jobs import Job, Prediction, Translator, Update, has_sized_gaps
from jaxdiff.inference.likelihood import DRAWS, Pair, Scorer
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
from jaxdiff.inference.trajectories import Replay, frames, verified_frames
from jaxdiff.networks import lora
from jaxdiff.sampling.drafts import is_verified, settles_from_the_left
from jaxdiff.sampling.token_choice import TokenChoice
from jaxdiff.settings import Settings
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import HasLikelihood, Params
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

_REPLAYS_AT_A_TIME = 4


class Engine:
    """Nothing of it is public."""

    def __init__(
        self, metadata: ModelMetadata, params: Params, step: int, folder: Path | None = None
    ) -> None:
        if not metadata.settings.method.needs.drafts_only:  # A drafter's act at some tokens only.
            spec = networks.without_adapters(metadata.network_spec)
            metadata = metadata._replace(network_spec=spec)
            params = lora.merge(params)
        self.metadata = metadata
        self.tokenizer = metadata.tokenizer
        self.params = params
        self.step = step
        self.folder = folder
        self.results: dict[str, Any] | None = None  # of these weights, as in results.json
        self.fingerprint = ""  # of the saved weights, by which results name them
        self._arranged: tuple[Any, Params] = None, {}  # for the last sampler, with what decided it
        self.warm_rows: frozenset[int] = frozenset()  # sizes of a batch that are compiled

    @property
    def settings(self) -> Settings:
        """Those of the run, unless they have been replaced."""
        return self.metadata.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self.metadata = self.metadata._replace(settings=settings)

    @property
    def model_spec(self) -> ModelSpec:
        """For sampling on the devices that are here."""
        spec = self.metadata.network_spec
        runtime = choose_runtime(self.settings.model, spec, training=False)
        return ModelSpec(self.settings.method, self.metadata.task, spec, runtime)

    def options(self, changes: Mapping[str, Any]) -> Any:
        """The sampler's options: the run's, with these changes."""
        options = change_options(self.settings.sample, changes, self.settings.method_name)
        check_sampler(self.settings, options)
        return options

    def encoder(self) -> Encoder:
        """Turns texts into tokens as training did, with counts of its own."""
        return Encoder(self.settings.data, self.tokenizer, self.metadata.task.framing)

    def steering(
        self, given: Mapping[str, Any], *names: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Parts these `names` from the sampler's options, unless a user's method has such."""
        own = {field.name for field in dataclasses.fields(self.settings.sample)}
        steering = {name: given[name] for name in names if name in given.keys() - own}
        return steering, {name: value for name, value in given.items() if name not in steering}

    def for_drafts(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`verified` and `jacobi` fill no gaps, and so give way unless they are asked for."""
        gives_way = has_sized_gaps(self.settings) and settles_from_the_left(self.settings.sample)
        return {"sampler": "confidence", **options} if gives_way else dict(options)

    @property
    def is_language_model(self) -> bool:
        """Whether it is a stock model that can also read a text with no source before it."""
        return self.metadata.task.continues_source

    def pair_to_score(self, where: str, source: str | None, target: str, encoder: Encoder) -> Pair:
        """Refuses a target that does not fit, since a cut one would have another likelihood."""
        require(isinstance(target, str), f"{where} is not a string.")
        target = in_memory.text_of(target)
        task = self.metadata.task
        before = [] if source is None else encoder.sources([source])[0]
        goes_on = bool(source) and task.continues_source and not self.tokenizer.chat
        [ids] = (
            self.tokenizer.encode_continuations([target]) if goes_on else encoder.whole([target])
        )
        room = self.room_after(before)
        require(
            len(ids) <= room, f"{where} has {len(ids):,} tokens, and there is room for {room:,}."
        )
        return before, ids

    def room_after(self, source: Sequence[int]) -> int:
        """The most tokens that a target may have. In a stock decoder the source takes some."""
        task = self.metadata.task
        if task.stock and task.continues_source:
            return min(task.room, task.stock.positions - len(source))
        return task.room

    def scorer(self, seed: int | None, batch_size: int | None, draws: int = DRAWS) -> Scorer:
        """What scores texts under these weights."""
        require(
            isinstance(self.settings.method, HasLikelihood),
            f"{self.settings.method_name} has no likelihood, and no bound on one. "
            "arm, mdm, dilm_s and dilm_m can score texts.",
        )
        draws = convert("draws", draws, int)
        require(draws >= 2 and draws % 2 == 0, "draws must be an even number, at least 2.")
        check_limit("draws", draws)
        seed, batch_size = self.seed_and_batch_size(seed, batch_size)
        width = self.settings.data.max_source_len
        return Scorer(self.model_spec, self.params, self.mesh, seed, batch_size, draws, width)

    def sources(self, texts: in_memory.Data | None, num_samples: int | None) -> Iterable[str]:
        """The source of each text to write. A model that takes none gets empty strings."""
        if not self.settings.data.source:
            require(
                texts is None and num_samples is not None,
                "This model takes no source: give it num_samples.",
            )
            count = convert("num_samples", num_samples, int)
            require(count >= 0, "num_samples must not be negative.")
            check_limit("num_samples", count)
            return ("" for _ in range(count))
        require(
            texts is not None and num_samples is None,
            "This model needs sources, and takes no num_samples.",
        )
        read = functools.partial(in_memory.source_of, self.settings.data.source)
        return in_memory.each(texts, "Source", read)

    def predict(
        self,
        jobs: Iterable[Job],
        counts: Counter[str],
        seed: int | None,
        batch_size: int | None,
        options: Mapping[str, Any],
        *,
        sequences: Any = 1,
        sorts: bool = True,
        timed: bool = False,
        show_progress: bool = False,
        total: int | None = None,
    ) -> Iterator[Prediction]:
        """Checks the settings, then yields `sequences` predictions for each job.

        What was cut or left unfinished is logged and added to `counts`.
        """
        generator = self.generator(seed, batch_size, options, sequences)
        generator = dataclasses.replace(generator, sorts=sorts, timed=timed)
        return self._predictions(generator, jobs, counts, show_progress, total)

    def updates(self, job: Job, seed: int | None, options: Mapping[str, Any]) -> Iterator[Update]:
        """Checks the job, then yields its text after each pass."""
        generator = self.generator(seed, 1, options)
        encoder = self.encoder()
        [request] = self._requests(generator, [job], encoder)
        for remark in encoder.remarks():
            log.warning(remark)
        update = functools.partial(self._translator(generator).update, job)
        return map(update, generator.steps(request))

    def replays(
        self, jobs: Iterable[Job], seed: int | None, options: Mapping[str, Any]
    ) -> Iterator[Replay]:
        """Each job's text, with the frames that show how it came about."""
        generator = self.generator(seed, _REPLAYS_AT_A_TIME, options)
        generator = dataclasses.replace(generator, record=True, warm_rows=())
        jobs, echoed = itertools.tee(jobs)
        answers = generator(self._requests(generator, jobs, self.encoder()))
        for (ids, _, passes, drafts, _), job in zip(answers, echoed, strict=True):
            if is_verified(generator.options):
                shown = verified_frames(self.tokenizer, drafts[:passes], ids)
            else:
                shown = frames(self.tokenizer, drafts, ids)
            yield Replay(self._translator(generator).text(job, ids), shown)

    def generator(
        self,
        seed: int | None,
        batch_size: int | None,
        options: Mapping[str, Any],
        sequences: Any = 1,
    ) -> Generator:
        """What samples from these weights. A seed or a batch size of None means the run's own."""
        seed, batch_size = self.seed_and_batch_size(seed, batch_size)
        sequences = convert("num_return_sequences", sequences, int)
        require(sequences >= 1, "num_return_sequences must be at least 1.")
        check_limit("num_return_sequences", sequences)
        chosen = self._varying(options) if sequences > 1 else self.options(options)
        mesh = self.mesh
        spec = self.model_spec
        key = id(self.params), spec.runtime, getattr(chosen, "quantize", "")
        kept = self._arranged
        if kept[0] != key:
            kept = self._arranged = key, arranged(spec, self.params, chosen, mesh)
        return Generator(
            *(spec, kept[1], mesh, chosen, seed, batch_size, self.settings.data.max_source_len),
            token_kinds=functools.partial(token_kinds, self.tokenizer),
            sequences=sequences,
            warm_rows=self.warm_rows,
        )

    def seed_and_batch_size(self, seed: int | None, batch_size: int | None) -> tuple[int, int]:
        """Checked, and the run's own where they are None."""
        seed = self.settings.seed if seed is None else convert("seed", seed, int)
        if batch_size is None:
            batch_size = self.settings.eval.batch_size
        else:
            batch_size = convert("batch_size", batch_size, int)
        require(0 <= seed < 2**32, "seed must be from 0 to 2^32 - 1.")
        require(batch_size >= 1, "batch_size must be at least 1.")
        check_limit("eval.batch_size", batch_size, called="batch_size")
        return seed, batch_size

    @property
    def mesh(self) -> Mesh:
        """Weights that are still being trained lie on the trainer's mesh."""
        layout = next(iter(self.params.values())).sharding
        return getattr(layout, "mesh", None) or sharding.make_mesh()

    def _varying(self, changes: Mapping[str, Any]) -> Any:
        """Options under which several texts can differ: the model's own greedy choice gives way."""
        own = self.settings.sample
        if isinstance(own, TokenChoice) and "greedy" not in changes:
            changes = {"temperature": own.temperature, **changes}
        options = self.options(changes)
        follows_one_text = getattr(options, "sampler", "") in ("plain", "verified", "jacobi")
        require(
            getattr(options, "beams", 1) == 1 and not (follows_one_text and options.greedy),
            "Beam search and greedy decoding give one text. num_return_sequences draws its texts, "
            "and takes temperature, top_k and top_p.",
        )
        return options

    def _translator(self, generator: Generator) -> Translator:
        return Translator(self.settings, self.tokenizer, self.metadata.task, generator.options)

    def _predictions(
        self,
        generator: Generator,
        jobs: Iterable[Job],
        counts: Counter[str],
        show_progress: bool,
        total: int | None,
    ) -> Iterator[Prediction]:
        encoder = self.encoder()
        translator = self._translator(generator)
        jobs, echoed = itertools.tee(jobs)
        repeated = (job for job in echoed for _ in range(generator.sequences))
        with progress_bar("Generating", total, shown=show_progress) as bar:
            answers = generator(self._requests(generator, jobs, encoder), bar.update)
            for answer, job in zip(answers, repeated, strict=True):
                encoder.counts["unfinished"] += answer.unfinished
                yield translator.prediction(job, answer)
        for remark in encoder.remarks():
            log.warning(remark)
        counts.update(encoder.counts)

    def _requests(
        self, generator: Generator, jobs: Iterable[Job], encoder: Encoder
    ) -> Iterator[Request]:
        translator = self._translator(generator)
        for chunk in chunks(enumerate(jobs, 1), 256 if generator.sorts else 1):
            sources = encoder.sources([job.source for _, job in chunk])
            for (number, job), source in zip(chunk, sources, strict=True):
                request = translator.request(number, job, source)
                encoder.count_unknown([list(request.given)])
                yield request
