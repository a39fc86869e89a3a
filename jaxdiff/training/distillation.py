"""The rows that `drafter` learns from: sources, each with what the model itself writes for it."""

import dataclasses
import heapq
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.data import corpus, examples
from jaxdiff.data.examples import Reading, Row
from jaxdiff.distributed import hosts
from jaxdiff.errors import require
from jaxdiff.inference.jobs import Job
from jaxdiff.model import Model, describe, load
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.files import atomic, json_line
from jaxdiff.utils.integers import ceil_divide

log = logging.getLogger(__name__)

_INHERITED = ("source", "target", "max_source_len", "max_target_len", "window")
_MOST_HELD_OUT = 200
_BATCH_SIZE = 32


def base_of(name: str) -> ModelMetadata:
    """The model that is to learn to draft."""
    base = describe(name)
    require(
        base.settings.method_name == "arm" and base.settings.data.source,
        f"drafter needs a stock model, or an arm model that takes sources, and {name} is neither.",
    )
    return base


def inherit(config: ConfigDict, name: str) -> None:
    """Where `config` has a default, it takes the way in which the model `name` reads and writes."""
    base = base_of(name).settings
    if base.sample.beams > 1:
        log.warning("%s searches with beams. The drafter writes what it does with beams=1.", name)
    greedy = base.sample.greedy or config.sample.greedy
    one_text = configs.change_options(base.sample, {"sampler": "verified", "greedy": greedy}, "arm")
    values = dataclasses.replace(base, sample=one_text).to_dict()
    inherited = {"data": {key: values["data"][key] for key in _INHERITED}}
    inherited["sample"] = values["sample"]
    own = dict(configs.flatten(config))
    defaults = dict(configs.flatten(configs.defaults(config.method.name)))
    changes = {key: x for key, x in configs.flatten(inherited) if own[key] == defaults[key]}
    configs.override(config, changes)


def rows_of(settings: Settings) -> DataSettings:
    """Where a run's rows are read: where its settings say, or for a drafter in the cache."""
    data = settings.data
    if not settings.method.needs.drafts_only:
        return data
    require(not hosts.several(), "drafter trains in one process, on as many devices as that has.")
    _check_lengths(data, settings.model.pretrained)
    wanted = settings.method.sources  # type: ignore[attr-defined]
    # By their hashes, so that they are spread over the file.
    chosen = heapq.nsmallest(
        wanted + _MOST_HELD_OUT, _with_sources(data.train, data), key=examples.identity
    )
    sources = list(dict.fromkeys(row.source for row in chosen))
    if data.eval:
        first = itertools.islice(_with_sources(data.eval, data), settings.eval.max_examples or None)
        held_out = [row.source for row in first]
    else:
        count = min(_MOST_HELD_OUT, ceil_divide(len(sources), 20))
        held_out, sources = sources[:count], sources[count:]
    require(sources and held_out, f"{data.train} has too few sources to train on and to score.")

    base = load(settings.model.pretrained)
    task = dataclasses.replace(base.metadata.task, room=data.room)
    base.metadata = base.metadata._replace(task=task)
    base.settings = dataclasses.replace(base.settings, data=data, sample=settings.sample)
    return DataSettings(
        train=str(_own_outputs(base, sources[:wanted])), eval=str(_own_outputs(base, held_out))
    )


def _check_lengths(data: DataSettings, name: str) -> None:
    """A stock model stops where its positions end, so each side need only fit alone."""
    base = base_of(name)
    lengths = base.network_spec.length_limits(data)
    if stock := base.task.stock:
        keys = "max_source_len", "max_target_len"
        lengths = {f"data.{key}": (getattr(data, key), stock.positions) for key in keys}
    for key, (length, limit) in lengths.items():
        require(length <= limit, f"{key} must be at most {limit}, the positions of {name}.")


def _with_sources(location: str, data: DataSettings) -> Iterator[Row]:
    rows = examples.read_rows(location, Reading.of(data)._replace(target=""))
    return (row for row in rows if row.source.strip())


def _own_outputs(base: Model, sources: Sequence[str]) -> Path:
    """A file in the cache, of each source with the model's greedy text for it."""
    options = {"greedy": True, "beams": 1, "sampler": "plain"}

    def build(folder: Path) -> None:
        log.info("The model writes its own outputs for %s sources.", f"{len(sources):,}")
        jobs = map(Job, sources)
        predictions = base.predict(
            jobs, Counter(), None, _BATCH_SIZE, options, show_progress=True, total=len(sources)
        )
        with atomic(folder / "rows.jsonl") as file:
            for source, prediction in zip(sources, predictions, strict=True):
                file.write(json_line({"source": source, "target": prediction.text}))

    data = dataclasses.asdict(base.settings.data)
    reading = [data[key] for key in _INHERITED]
    key = [base.fingerprint, repr(base.metadata.task.stock), repr(base.options(options)), reading]
    return corpus.cached(["own outputs", key, sources], build) / "rows.jsonl"
