"""The rows that `drafter` learns from: sources, each with what the model itself writes for it."""

import dataclasses
import heapq
import itertools
import logging

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.data import examples
from jaxdiff.distributed import hosts
from jaxdiff.errors import require
from jaxdiff.model import describe, load
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.training import teacher
from jaxdiff.utils.integers import ceil_divide

log = logging.getLogger(__name__)

_INHERITED = ("source", "target", "max_source_len", "max_target_len", "window")
_MOST_HELD_OUT = 200
_GREEDY = {"greedy": True, "beams": 1, "sampler": "plain"}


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
        wanted + _MOST_HELD_OUT, teacher.sources_of(data.train, data), key=examples.identity
    )
    sources = list(dict.fromkeys(row.source for row in chosen))
    if data.eval:
        rows = teacher.sources_of(data.eval, data)
        first = itertools.islice(rows, settings.eval.max_examples or None)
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
        train=str(teacher.outputs_file(base, sources[:wanted], _GREEDY)),
        eval=str(teacher.outputs_file(base, held_out, _GREEDY)),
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
