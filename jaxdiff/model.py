"""A trained model: text in, text out. docs/python.md is made of the public docstrings."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdiff import export, networks
from jaxdiff.data import in_memory
from jaxdiff.data.columns import cell
from jaxdiff.data.conversations import is_conversation
from jaxdiff.data.encoding import chunks
from jaxdiff.data.examples import Reading
from jaxdiff.data.in_memory import Data, is_one
from jaxdiff.data.infilling import Draft
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import hardware, hosts, sharding
from jaxdiff.errors import UserError, require, require_choice
from jaxdiff.inference import generation, likelihood, logits
from jaxdiff.inference.likelihood import DRAWS
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.replays import Replay
from jaxdiff.inference.requests import Job
from jaxdiff.inference.results import Result
from jaxdiff.settings import Settings
from jaxdiff.storage import hub, stock, weights
from jaxdiff.storage.lengths import widest_task
from jaxdiff.storage.migrate import are_of_these_weights
from jaxdiff.storage.ownership import Owner, is_workdir
from jaxdiff.storage.workdir import ModelMetadata, read_metadata
from jaxdiff.types import Params
from jaxdiff.utils import model_files, swap
from jaxdiff.utils.files import local_path, read_json
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.values import convert, memory_size

log = logging.getLogger(__name__)


class Model:
    """Made by `jaxdiff.load` or `jaxdiff.fit`. Threads may share one.

    `results` holds the saved scores of its weights, as in `results.json`, or `None`. Many rows come
    as a list, a pandas or Polars frame or a `datasets.Dataset`; one string gives one result.
    `options` are the sampler's, such as `steps`, `temperature` or `max_length`; `sampler` is a name
    or a sampler object. They and `batch_size` default to the run's own. `stop` is a string, or a
    list of them, before which a text ends. `chat=False` makes a chat model go on from a string as
    plain text, and `chat_template_kwargs` holds variables for its template, such as
    `enable_thinking`. With no `seed`, tokens are drawn afresh in each call; scores use the run's.
    """

    def __init__(self, loaded: LoadedModel, results: dict[str, Any] | None = None) -> None:
        self.loaded = loaded
        self.results = results

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @property
    def params(self) -> Params:
        return self.loaded.params

    @property
    def tokenizer(self) -> Tokenizer:
        return self.loaded.tokenizer

    @property
    def step(self) -> int:
        return self.loaded.step

    def generate(
        self,
        texts: Data | None = None,
        *,
        num_samples: int | None = None,
        prefix: str | Sequence[str] | None = None,
        num_return_sequences: int | None = None,
        lazy: bool = False,
        seed: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Returns a `Result` for each of `texts`, or `num_samples` if the model takes no source.

        A source is a string, a list of messages with `role` and `content`, the first of a pair, or
        a mapping with the columns that training read.
        Every text begins with `prefix`, of which there may be one for each source. With
        `num_return_sequences`, each source gets a list of so many drawn texts. With `lazy=True` the
        result is an iterator, which reads and answers `batch_size` sources at a time.
        """
        config = self.loaded.configure_afresh(seed, batch_size, options, num_return_sequences)
        lazy = convert("lazy", lazy, bool)
        jobs = _with_prefixes(sources_of(self.loaded, texts, num_samples), prefix)
        results = generation.generate(self.loaded, jobs, config, lazy=lazy, strict=True)
        grouped = results if num_return_sequences is None else chunks(results, config.sequences)
        return grouped if lazy else _one_or_all(texts, grouped)

    def infill(
        self,
        drafts: Data,
        sources: Data | None = None,
        *,
        tokens: int | Sequence[int] | None = None,
        num_return_sequences: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Completes each draft, and keeps every character of it.

        A draft is a string with gaps marked `___`, or a list of keywords. A model that was trained
        on pairs needs `sources` too, unless each row is a pair of a source and a draft, or has the
        column `draft` beside the source's. For an insertion model, `tokens` says about how many to
        add. `mdm` and `two_step` need it, and add exactly so many: a number for each gap, or one to
        share out.
        """
        rows = list(in_memory.each(drafts, "Draft", lambda record: record))
        are_texts = sources is None and all(isinstance(row, str) for row in rows)
        if are_texts and self.loaded.prompt_format.fills_plain_text:
            sources = [""] * len(rows)
            options = {"chat": False} | options
        sequences = num_return_sequences
        config = self.loaded.configure_afresh(seed, batch_size, options, sequences, fills_gaps=True)
        are_pairs = bool(self.settings.data.source) and sources is None
        if are_pairs:
            require(not any(isinstance(row, str) for row in rows), "This model needs sources.")
        num_samples = None if self.settings.data.source else len(rows)
        texts = list(sources_of(self.loaded, rows if are_pairs else sources, num_samples))
        require(len(texts) == len(rows), f"There are {len(rows)} drafts but {len(texts)} sources.")
        found = in_memory.each(rows, "Draft", functools.partial(_draft_of, are_pairs))
        jobs = (Job(text, draft, tokens) for text, draft in zip(texts, found, strict=True))
        results = generation.generate(self.loaded, jobs, config, strict=True)
        grouped = results if sequences is None else chunks(results, config.sequences)
        return _one_or_all(drafts, grouped)

    def stream(
        self,
        source: Any = None,
        *,
        prefix: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Yields the text after each pass of the network. The last is what `generate` gives.

        Each is a `Result`, whose `settled` grows. Leaving the loop stops the work.
        """
        return generation.stream(
            self.loaded,
            self._one_job(source, prefix),
            self.loaded.configure_afresh(seed, 1, options),
        )

    def replay(
        self,
        source: Any = None,
        *,
        prefix: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> Replay:
        """Returns how one text comes about, with the result as `text`. A notebook shows it."""
        config = self.loaded.configure_afresh(seed, 1, options)
        [replay] = generation.replays(self.loaded, [self._one_job(source, prefix)], config)
        return replay

    def score(
        self,
        targets: Data,
        sources: Data | None = None,
        *,
        draws: int = DRAWS,
        chat: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Returns each target's `nll` in nats, `tokens`, `standard_error`, and if it is `exact`.

        The end token counts. Under `mdm`, `dilm_s` and `dilm_m` it is an upper bound, estimated
        from so many `draws` of noise. A model that was trained on pairs needs `sources` too, unless
        each row is a pair, has the columns that training read, or is a list of messages, whose last
        is then scored.
        """
        scorer = likelihood.scorer(self.loaded, seed, batch_size, draws)
        read = functools.partial(self._to_score, sources is None)
        rows = list(in_memory.each(targets, "Target", read))
        if sources is not None:
            require(self.settings.data.source, "This model takes no sources.")
            texts = list(sources_of(self.loaded, sources, None))
            require(
                len(texts) == len(rows), f"There are {len(rows)} targets but {len(texts)} sources."
            )
            rows = [(text, target) for text, (_, target) in zip(texts, rows, strict=True)]
        options = {"chat": chat, "chat_template_kwargs": chat_template_kwargs}
        encoder = self.loaded.encoder(self.loaded.configure(options=options))
        task = widest_task(self.loaded.metadata)
        pairs = [
            likelihood.encode_pair(task, encoder, f"Target {number}", source, target)
            for number, (source, target) in enumerate(rows, 1)
        ]
        for remark in encoder.remarks():
            log.warning(remark)
        return _one_or_all(targets, scorer(pairs))

    def logits(self, ids: Sequence[int], block_size: int | None = None) -> np.ndarray:
        """Returns the network's raw logits for one row of ids, as an array [len(ids), vocabulary].

        Nothing is added, shifted or suppressed. Attention is the model's own, or with a
        `block_size` causal over such blocks from the first id on. A size of 0 is full attention.
        """
        return logits.logits_of(self.loaded, ids, block_size)

    def generate_ids(
        self, prompt_ids: Sequence[int], *, seed: int | None = None, **options: Any
    ) -> list[int]:
        """Returns the ids that follow a prompt, up to any end token. No template is applied."""
        config = self.loaded.configure_afresh(seed, 1, options)
        return generation.generate_ids(
            self.loaded, logits.checked_ids(self.loaded, prompt_ids), config
        )

    def evaluate(
        self, data: Data, *, seed: int | None = None, batch_size: int | None = None, **options: Any
    ) -> dict[str, Any]:
        """Generates for every row, and returns the scores as `results.json` would hold them.

        `data` is what `fit` takes, or a file's name. Nothing is written.
        """
        from jaxdiff.evaluation import loop  # The scorers are slow to import.

        return loop.scores_of(self.loaded, data, self.loaded.configure(seed, batch_size, options))

    def warm_up(
        self, batch_size: int = 1, *, longest: int = 1024, stream: bool = False, **options: Any
    ) -> None:
        """Compiles ahead, for batches of this size and sources of up to `longest` tokens.

        Afterwards no seed, prefix, source length, temperature, threshold or number of steps
        compiles anything, and short lists are answered in such batches. Give any other `options`
        that the calls will have, such as `top_k`, `top_p`, `min_length` or `num_return_sequences`.
        Naming `sampler` and `greedy` saves compiling the others. `stream=True` also compiles for
        `stream`.
        """
        sequences = options.pop("num_return_sequences", None)
        configure = functools.partial(self.loaded.configure, None, batch_size, sequences=sequences)
        configs = {configure(options).sampler: configure(options)}
        # A temperature turns `greedy` off, and a number of steps may choose another sampler.
        numbers: Any = {
            key: configure(options).options.get(key) for key in ("temperature", "steps")
        }
        if numbers["steps"]:  # At its default, a sampler may know that they cannot run out.
            numbers["steps"] += 1
        for keys in (["temperature"], ["steps"], ["temperature", "steps"]):
            with contextlib.suppress(UserError):  # No call could have these together either.
                config = configure({key: numbers[key] for key in keys} | options)
                configs[config.sampler] = config
        generation.warm_up(
            self.loaded, list(configs.values()), convert("longest", longest, int), stream
        )

    def export(self, folder: str | os.PathLike[str], *, push_to_hub: str | None = None) -> None:
        """Writes a Hugging Face folder, and uploads it if `push_to_hub` is a USER/NAME."""
        require(
            push_to_hub is None or hub.is_id(push_to_hub),
            "push_to_hub must name a repository, as USER/NAME.",
        )
        if hosts.is_writer():
            path = local_path(folder, "An export")
            if self._is_the_export_in(path):
                export.renew(path)
                log.info("%s is this export already.", path)
            else:
                claimed = Owner.of(self.settings, self.loaded.folder).export(path)
                metadata, source = self.loaded.metadata, self.loaded.folder
                export.write(claimed, metadata, self.params, self.step, self.results, source)
                log.info("Wrote %s.", path)
            if push_to_hub:
                log.info("Pushed to %s.", hub.push(path, export.FILES, push_to_hub))

    def _is_the_export_in(self, folder: Path) -> bool:
        """As when a push is tried again. Writing would put the only copy of the weights at risk."""
        own = self.loaded.folder
        if not (own and hub.is_export(folder) and own.samefile(folder)):
            return False
        return export.read_metadata(folder).settings.sample == self.settings.sample

    def _one_job(self, source: Any, prefix: str | None) -> Job:
        require(
            source is None or is_one(source),
            "Give one source: a string, a list of messages, or a mapping.",
        )
        prompt_format = self.loaded.prompt_format
        require(source is not None or not prompt_format.needs_source, "This model needs a source.")
        require(source is None or prompt_format.takes_source, "This model takes no source.")
        sources = sources_of(self.loaded, source, 1 if source is None else None)
        [job] = _with_prefixes(sources, prefix)
        return job

    def _to_score(self, holds_source: bool, record: Any) -> tuple[str | None, str]:
        """A source, or None for none, and a target."""
        reading = Reading.of(self.settings.data)
        require(
            not is_conversation(record) or record[-1]["role"] == "assistant",
            "a conversation to score must end with a message of the assistant's.",
        )
        require(
            holds_source or is_one(record),
            f"beside sources, a target is a string or a mapping, not a {type(record).__name__}.",
        )
        if not holds_source or (
            self.loaded.metadata.task.continues_source and isinstance(record, str)
        ):
            reading = reading._replace(source="")
        require(not (reading.source and isinstance(record, str)), "This model needs sources.")
        row = in_memory.row_of(reading, record)
        require(len(row.references) == 1, "it has several targets. Give each a row of its own.")
        return row.source if reading.source else None, row.references[0]


def sources_of(loaded: LoadedModel, texts: Data | None, num_samples: int | None) -> Iterable[str]:
    """Returns the source of each text to write. A model that takes none gets empty strings."""
    settings, prompt_format = loaded.settings, loaded.prompt_format
    is_unprompted = texts is None and num_samples and not prompt_format.needs_source
    if prompt_format.takes_source and not is_unprompted:
        require(
            texts is not None and num_samples is None,
            "This model needs sources, and takes no num_samples.",
        )
        read = functools.partial(in_memory.source_of, settings.data.source)
        return in_memory.each(texts, "Source", read)
    require(
        texts is None and num_samples is not None,
        "This model takes no source: give it num_samples.",
    )
    count = convert("num_samples", num_samples, int)
    require(count >= 0, "num_samples must not be negative.")
    check_limit("num_samples", count)
    return itertools.repeat("", count)


def _one_or_all(asked: Any, results: Iterable[Any]) -> Any:
    results = list(results)
    return results[0] if is_one(asked) else results


def _with_prefixes(sources: Iterable[str], prefix: Any) -> Iterator[Job]:
    prefix = "" if prefix is None else prefix
    require(
        isinstance(prefix, Iterable), "prefix must be a string, or a list with one for each text."
    )
    prefixes = list(in_memory.each(prefix, "Prefix", in_memory.text_of))
    if isinstance(prefix, str):
        return (Job(source, prefix=prefix) for source in sources)

    def job(source: str | None, prefix: str | None) -> Job:
        require(None not in (source, prefix), "Give one prefix, or one for each text.")
        return Job("" if source is None else source, prefix=prefix or "")

    return itertools.starmap(job, itertools.zip_longest(sources, prefixes))


def _draft_of(is_pair: bool, record: Any) -> Draft:
    if isinstance(record, Mapping):
        return cell(record, "draft")
    return record[1] if is_pair else record


def load(
    path: str | os.PathLike[str],
    checkpoint: str | int | None = None,
    *,
    dtype: str | None = None,
    drafter: str | os.PathLike[str] | None = None,
    max_memory: int | str | None = None,
) -> Model:
    """Opens a workdir, an export, a stock model or a published diffusion model.

    All but a workdir may be named by a Hub id. A workdir gives its newest readable checkpoint,
    unless `checkpoint` is a step or `"best"`, by validation loss. `dtype` is `"float32"` or
    `"bfloat16"`. By default another's model runs in float32, or on an accelerator in bfloat16 if it
    was so saved. `drafter` names a DFlash model, or a `drafter` run for this model, from which
    `verified` then takes its drafts. `max_memory`, in bytes or as `"2GB"`, limits the KV cache on
    each device: texts that do not fit beside the others wait for them.
    """
    budget = 0 if max_memory is None else memory_size("max_memory", max_memory)
    require_choice("dtype", dtype or "auto", ("auto", "float32", "bfloat16"))
    hardware.check_not_on_cpu_by_mistake()
    hardware.use_compilation_cache()
    name = os.fspath(path)
    folder = _locate(name)
    params: Mapping[str, Any]
    if stock.is_stock(folder):
        require(checkpoint is None, f"{name} is a stock model, and has no checkpoints.")
        metadata, step, results = stock.read_metadata(folder, name), 0, None
        params = weights.read_hugging_face(folder, metadata.network_spec, is_stock=True)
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
    here = metadata.settings.model
    if not sharding.on_gpu() and here.kernels != "none":
        # Kernels are a way to run the weights, and no part of them.
        here = dataclasses.replace(here, kernels="auto")
    here = dataclasses.replace(here, dtype=dtype or here.dtype)
    metadata = metadata._replace(settings=dataclasses.replace(metadata.settings, model=here))
    loaded = LoadedModel.of(metadata, params, step, folder, weights.fingerprint(params))
    loaded = dataclasses.replace(loaded, max_memory=budget)
    if drafter is not None:
        require(metadata.settings.method_name == "arm", "Only an arm model takes a drafter.")
        own = hub.fetch(os.fspath(drafter), hub.CONFIG_FILES)
        if is_workdir(own) or hub.is_export(own):
            return _with_trained_drafter(loaded, os.fspath(drafter), dtype)
        opened = stock.read_drafter(os.fspath(drafter), loaded.metadata.network_spec)
        # DFlash's drafters were trained on answers without thinking.
        tokenizer = loaded.tokenizer.with_template_variables({"enable_thinking": False})
        metadata = loaded.metadata._replace(tokenizer=tokenizer)
        loaded = dataclasses.replace(loaded, metadata=metadata, drafter=opened)
    if isinstance(results, dict) and not hub.is_export(folder):  # An export's are part of it.
        results = results if are_of_these_weights(results, step, loaded.fingerprint) else None
    return Model(loaded, results if isinstance(results, dict) else None)


def _with_trained_drafter(base: LoadedModel, name: str, dtype: str | None) -> Model:
    """Returns the `drafter` run `name`, which holds the weights of `base` beside its adapters."""
    model = load(name, dtype=dtype, max_memory=base.max_memory or None)
    method = model.settings.method_name
    require(method == "drafter", f"{name} was trained with {method}, and is no drafter.")
    matrices = networks.weight_roles(base.metadata.network_spec).layer_matrices
    ours, theirs = (
        weights.fingerprint({key: x.weights[key] for key in matrices if key in x.weights})
        for x in (base, model.loaded)
    )
    require(ours == theirs, f"{name} drafts for another model: {model.settings.model.pretrained}.")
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
        not (folder.is_file() and folder.suffix.lower() == ".gguf"),
        f"{name} is in llama.cpp's format GGUF, which is not supported. Name the Hugging Face "
        "model that it was made from, and for a smaller one pass quantize=int8.",
    )
    require(
        folder.is_dir(), f"There is no model at {folder}: name a workdir, an export or a Hub id."
    )
    require(
        hub.is_export(folder) or not (folder / swap.STAGE).exists(),
        f"The first export to {folder} has not finished. Export the model again.",
    )
    return hub.fetch(name, stock.FILES) if model_files.is_adapter(folder) else folder
