"""A trained model: text in, text out."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxdiff import export, networks
from jaxdiff.config import change_options, convert, freeze, from_dict
from jaxdiff.config.checks import check_sampler
from jaxdiff.data.encoding import Encoder, chunks, remarks
from jaxdiff.data.infilling import Draft, completed, encode_draft, token_kinds, word_ends
from jaxdiff.data.templates import Template
from jaxdiff.distributed import hardware, hosts, sharding
from jaxdiff.errors import UserError, require
from jaxdiff.inference.generation import Generator, Request, arranged
from jaxdiff.inference.likelihood import DRAWS, Likelihood, Pair, Scorer
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
from jaxdiff.inference.trajectories import Frame, frames, verified_frames
from jaxdiff.networks import lora
from jaxdiff.sampling.drafts import is_verified
from jaxdiff.settings import Settings
from jaxdiff.storage import hub, stock, weights
from jaxdiff.storage.ownership import Owner
from jaxdiff.storage.workdir import ModelMetadata, read_metadata
from jaxdiff.types import HasLikelihood, Params
from jaxdiff.utils.files import local_path, read_json
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

Source = str | Mapping[str, Any]
_REPLAYS_AT_A_TIME = 4


class Job(NamedTuple):
    """One text to write."""

    source: str = ""
    draft: Draft | None = None
    tokens: int | None = None


class Prediction(NamedTuple):
    """The text that was written for a job."""

    text: str
    unfinished: bool  # the sampler ran out of steps, or reached the maximum length
    passes: int  # of the network
    tokens: int  # that were written, with the end token if there was one


class Replay(NamedTuple):
    """A text, and the drafts that led to it."""

    text: str
    frames: list[Frame]


class Model:
    """Made by `jaxdiff.load` or `jaxdiff.fit`.

    `generate`, `infill`, `score`, `export` and `results` are public.
    """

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

    def generate(
        self,
        texts: Iterable[Source] | None = None,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> list[str]:
        """One text for each of `texts`, in order, or `num_samples` if the model takes no source.

        A source is a string, or a mapping with the columns that training read; `texts` may be a
        data frame. `options` are the sampler's, such as `steps`; they, the seed and the batch size
        default to the run's own.
        """
        jobs = map(Job, self.sources(texts, num_samples))
        predictions = self.predict(jobs, Counter(), seed, batch_size, options)
        return [prediction.text for prediction in predictions]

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
        """Completes each draft, keeping every given token.

        A draft is a string with gaps marked `___`, or a list of keywords. `tokens` says about how
        many to add to each. A model that was trained on pairs needs `sources` too.
        """
        require(not isinstance(drafts, str), "Give a list of drafts, even for one.")
        drafts = list(_records(drafts))
        num_samples = None if self.settings.data.source else len(drafts)
        texts = list(self.sources(sources, num_samples))
        require(
            len(texts) == len(drafts), f"There are {len(drafts)} drafts but {len(texts)} sources."
        )
        jobs = (Job(text, draft, tokens) for text, draft in zip(texts, drafts, strict=True))
        predictions = self.predict(jobs, Counter(), seed, batch_size, options)
        return [prediction.text for prediction in predictions]

    def score(
        self,
        targets: Iterable[str],
        sources: Iterable[Source] | None = None,
        *,
        draws: int = DRAWS,
        seed: int | None = None,
        batch_size: int | None = None,
    ) -> list[Likelihood]:
        """Each target's `nll` in nats, `tokens`, `standard_error` and whether it is `exact`.

        The end token counts. Under `mdm`, `dilm_s` and `dilm_m` it is an upper bound, estimated
        from so many `draws` of noise. A model that was trained on pairs needs `sources` too.
        """
        scorer = self.scorer(seed, batch_size, draws)
        require(not isinstance(targets, str), "Give a list of targets, even for one.")
        targets = list(targets)
        texts: list[str | None] = [None] * len(targets)
        if sources is not None or (self.settings.data.source and not self.is_language_model):
            require(self.settings.data.source, "This model takes no sources.")
            require(sources is not None, "This model needs sources.")
            texts = list(self.sources(sources, None))
        require(
            len(texts) == len(targets),
            f"There are {len(targets)} targets but {len(texts)} sources.",
        )
        encoder = self.encoder()
        pairs = [
            self.pair_to_score(f"Target {number}", source, target, encoder)
            for number, (source, target) in enumerate(zip(texts, targets, strict=True), 1)
        ]
        for remark in remarks(encoder.counts):
            log.warning(remark)
        return list(scorer(pairs))

    @property
    def is_language_model(self) -> bool:
        """Whether it is a stock model that can also read a text with no source before it."""
        return self.metadata.task.continues_source

    def pair_to_score(self, where: str, source: str | None, target: str, encoder: Encoder) -> Pair:
        """Refuses a target that does not fit, since a cut one would have another likelihood."""
        require(isinstance(target, str), f"{where} is not a string.")
        target = Template("text").text({"text": target})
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

    def export(self, folder: str | os.PathLike[str], *, push_to_hub: str | None = None) -> None:
        """Writes a Hugging Face folder.

        It is uploaded too if `push_to_hub` names a repository, as USER/NAME.
        """
        require(
            push_to_hub is None or hub.is_id(push_to_hub),
            "push_to_hub must name a repository, as USER/NAME.",
        )
        if hosts.is_writer():
            path = local_path(folder, "An export")
            if self._is_the_export_in(path):
                log.info("%s is this export already, and stays as it is.", path)
            else:
                claimed = Owner.of(self.settings, self.folder).export(path)
                export.write(claimed, self.metadata, self.params, self.step, self.results)
                log.info("Wrote %s.", path)
            if push_to_hub:
                log.info("Pushed to %s.", hub.push(path, export.FILES, push_to_hub))

    def _is_the_export_in(self, folder: Path) -> bool:
        """As when a push is tried again. Writing would put the only copy of the weights at risk."""
        if not (self.folder and hub.is_export(folder) and self.folder.samefile(folder)):
            return False
        saved = freeze(from_dict(read_json(folder / export.MARKER)["settings"]))
        return saved.sample == self.settings.sample

    def sources(self, texts: Iterable[Source] | None, num_samples: int | None) -> Iterable[str]:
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
        require(not isinstance(texts, str | Mapping), "Give a list of sources, even for one.")
        return (
            self._source_text(f"Source {number}", text)
            for number, text in enumerate(_records(texts), 1)
        )

    def predict(
        self,
        jobs: Iterable[Job],
        counts: Counter[str],
        seed: int | None,
        batch_size: int | None,
        options: Mapping[str, Any],
        *,
        show_progress: bool = False,
        total: int | None = None,
    ) -> Iterator[Prediction]:
        """Checks the settings, then streams a prediction for each job.

        What was cut or left unfinished is logged and added to `counts`.
        """
        generator = self.generator(seed, batch_size, options)
        return self._stream(generator, jobs, counts, show_progress, total)

    def replays(
        self, jobs: Iterable[Job], seed: int | None, options: Mapping[str, Any]
    ) -> Iterator[Replay]:
        """Each job's text, with the frames that show how it came about."""
        generator = self.generator(seed, _REPLAYS_AT_A_TIME, options)
        generator = dataclasses.replace(generator, record=True)
        for ids, _, passes, drafts in generator(self._requests(jobs, self.encoder())):
            if is_verified(generator.options):
                shown = verified_frames(self.tokenizer, drafts[:passes], ids)
            else:
                shown = frames(self.tokenizer, drafts, ids)
            yield Replay(self.tokenizer.decode(ids), shown)

    def generator(
        self, seed: int | None, batch_size: int | None, options: Mapping[str, Any]
    ) -> Generator:
        """What samples from these weights. A seed or a batch size of None means the run's own."""
        seed, batch_size = self.seed_and_batch_size(seed, batch_size)
        mesh = self.mesh
        width = self.settings.data.max_source_len
        spec = self.model_spec
        chosen = self.options(options)
        key = id(self.params), spec.runtime, getattr(chosen, "quantize", "")
        kept = self._arranged
        if kept[0] != key:
            kept = self._arranged = key, arranged(spec, self.params, chosen, mesh)
        kinds = functools.partial(token_kinds, self.tokenizer)
        return Generator(spec, kept[1], mesh, chosen, seed, batch_size, width, token_kinds=kinds)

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

    def _stream(
        self,
        generator: Generator,
        jobs: Iterable[Job],
        counts: Counter[str],
        show_progress: bool,
        total: int | None,
    ) -> Iterator[Prediction]:
        encoder = self.encoder()
        jobs, echoed = itertools.tee(jobs)
        with progress_bar("Generating", total, shown=show_progress) as bar:
            answers = generator(self._requests(jobs, encoder), bar.update)
            for answer, job in zip(answers, echoed, strict=True):
                encoder.counts["unfinished"] += answer.unfinished
                if job.draft is None:
                    text = self.tokenizer.decode(answer.ids)
                else:
                    text = completed(self.tokenizer, job.draft, answer.ids)
                tokens = len(answer.ids) + (not answer.unfinished)
                yield Prediction(text, answer.unfinished, answer.passes, tokens)
        for remark in remarks(encoder.counts):
            log.warning(remark)
        counts.update(encoder.counts)

    def _requests(self, jobs: Iterable[Job], encoder: Encoder) -> Iterator[Request]:
        for chunk in chunks(enumerate(jobs, 1), 256):
            sources = encoder.sources([job.source for _, job in chunk])
            for (number, job), source in zip(chunk, sources, strict=True):
                request = self._request(number, job, source)
                encoder.count_unknown([list(request.given)])
                yield request

    def _request(self, number: int, job: Job, source: list[int]) -> Request:
        if job.draft is None:
            return Request(source)
        require(
            self.model_spec.method.needs.infills,
            f"Infilling needs an insertion model, not {self.settings.method_name}.",
        )
        tokens = 0 if job.tokens is None else convert("tokens", job.tokens, int)
        room = self.model_spec.task.room
        require(job.tokens is None or tokens >= 1, "tokens must be at least 1.")
        given, open_gaps = encode_draft(self.tokenizer, job.draft, f"Draft {number}")
        require(
            given or not tokens,
            f"Draft {number} gives no text, so the number of tokens cannot be steered.",
        )
        require(
            len(given) + max(tokens, 1) <= room,
            f"Draft {number} has {len(given)} tokens and is to gain {tokens or 'more'}; "
            f"there is room for {room}.",
        )
        return Request(source, given, open_gaps, tokens, word_ends(self.tokenizer, job.draft))

    def _source_text(self, where: str, text: Source) -> str:
        require(
            isinstance(text, str | Mapping),
            f"{where} is neither a string nor a mapping of columns.",
        )
        try:
            if isinstance(text, str):
                return Template("text").text({"text": text})
            return Template(self.settings.data.source).text(text)
        except UserError as error:
            raise UserError(f"{where}: {error}") from error


def _records(rows: Any) -> Iterable[Any]:
    """A data frame iterates over its columns, where its rows are meant."""
    if not hasattr(rows, "columns"):
        return rows
    if hasattr(rows, "notna"):  # pandas, which has several values for a missing one
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    import pyarrow

    return pyarrow.table(rows).to_pylist()


def load(path: str | os.PathLike[str], checkpoint: str | int | None = None) -> Model:
    """Opens a workdir, an export, or a stock model as `arm`, on whatever devices are here.

    The last two may be named by a Hub id. A workdir gives its newest readable checkpoint, unless
    `checkpoint` is a step or "best", by validation loss.
    """
    hardware.check_not_on_cpu_by_mistake()
    name = os.fspath(path)
    folder = _locate(name)
    if stock.is_stock(folder):
        require(checkpoint is None, f"{name} is a stock model, and has no checkpoints.")
        metadata, step, results = stock.read_metadata(folder, name), 0, None
        params = weights.read_hugging_face(folder, metadata.network_spec)
    elif hub.is_export(folder):
        require(
            checkpoint is None, f"{name} is an export, which has no checkpoints to choose from."
        )
        metadata, params, step, results = export.read(folder)
    else:
        metadata = read_metadata(folder)
        step, params = weights.read_final(
            folder, metadata.network_spec, metadata.settings.train, checkpoint
        )
        results = None
        # The weights are of use without their scores.
        with contextlib.suppress(OSError, ValueError):
            results = read_json(folder / "results.json")
    settings = metadata.settings
    if not sharding.on_gpu() and settings.model.kernels != "none":
        # Kernels are a way to run the weights, and no part of them.
        here = dataclasses.replace(settings.model, kernels="auto")
        metadata = metadata._replace(settings=dataclasses.replace(settings, model=here))
    model = Model(metadata, params, step, folder)
    model.fingerprint = _fingerprint(params)
    # An export's scores are part of it. Those of format version 1 name their weights by the step
    # alone.
    if isinstance(results, dict) and results.get("step") == step:
        is_of_these = (
            hub.is_export(folder) or results.get("weights", model.fingerprint) == model.fingerprint
        )
        model.results = results if is_of_these else None
    return model


def describe(name: str) -> ModelMetadata:
    """What `load` would open, without reading its weights."""
    folder = _locate(name)
    if stock.is_stock(folder):
        return stock.read_metadata(folder, name)
    return export.read_metadata(folder) if hub.is_export(folder) else read_metadata(folder)


def _locate(name: str) -> Path:
    """The model's folder, which for a Hub id is fetched."""
    folder = local_path(name, "A model")
    if not folder.exists() and hub.is_id(name) and not folder.parent.is_dir():
        with hub.opened(name, hub.CONFIG_FILES) as configs:
            is_export = hub.is_export(configs)
            if not is_export:  # Refuses another kind of model before its weights are fetched.
                stock.read_spec(configs, name)
        folder = hub.fetch(name, export.FILES if is_export else stock.FILES)
    require(
        folder.is_dir(), f"There is no model at {folder}: name a workdir, an export or a Hub id."
    )
    return folder


def _fingerprint(params: Params) -> str:
    """A hash of a few thousand values from each array."""
    digest = hashlib.sha256()
    for name in sorted(params):
        values = np.asarray(params[name]).ravel()
        digest.update(values[:: values.size // 4096 + 1].astype(np.float32).tobytes())
    return digest.hexdigest()[:16]
