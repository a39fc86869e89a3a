"""What training `drafter` takes from the model that is to learn to draft.

That is its tokenizer, network, weights and way of writing, and its outputs as the targets.
"""

import dataclasses
import heapq
import itertools
import logging
from collections.abc import Collection

import jax
from ml_collections import ConfigDict, FrozenConfigDict

from jaxdiff import config as configs
from jaxdiff.data import examples
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import hosts
from jaxdiff.errors import UserError, require
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.methods.drafter import Drafter
from jaxdiff.model import describe, load
from jaxdiff.networks import NetworkSpec
from jaxdiff.settings import BUDGETS, DataSettings, Settings
from jaxdiff.storage import lengths
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.training import initialization, teacher
from jaxdiff.training.origin import Origin
from jaxdiff.types import Params, Task, Vocabulary
from jaxdiff.utils.integers import ceil_divide

log = logging.getLogger(__name__)

_INHERITED = ("source", "target", "max_source_len", "max_target_len", "cut_sources", "window")
_MOST_HELD_OUT = 200
_GREEDY = {"greedy": True, "beams": 1, "sampler": "plain"}


def origin_of(settings: Settings) -> Origin:
    """Returns what a run with these settings starts from."""
    return (DraftedModel if isinstance(settings.method, Drafter) else Origin)(settings)


class DraftedModel(Origin):
    """The start of a `drafter` run: the model of `model.pretrained`, which stays as it is."""

    @property
    def base(self) -> ModelMetadata:
        return base_of(self.settings.model.pretrained)

    def rows(self) -> DataSettings:
        return _own_outputs(self.settings)

    def tokenizer(self, rows: DataSettings) -> Tokenizer:
        return self.base.tokenizer

    def planned_vocabulary(self) -> Vocabulary:
        return self.base.tokenizer.vocabulary

    def network_spec(self, vocabulary: Vocabulary) -> NetworkSpec:
        spec = self.base.network_spec
        initialization.check_model_keys(self.settings.model, spec)
        return dataclasses.replace(spec, lora_rank=self.settings.train.lora_rank)

    def params(self, spec: NetworkSpec) -> Params:
        stored = jax.device_get(load(self.settings.model.pretrained).params)
        return initialization.with_missing_params(spec, stored, self.settings.seed)

    def base_task(self) -> Task:
        return self.base.task

    def as_scored(self, model: LoadedModel) -> LoadedModel:
        return _within_the_run(model, self.settings)

    def refuse_overruled_keys(self, keys: Collection[str], saved: Settings | None) -> None:
        for key in sorted({"data.tokenizer", "model.network"} & set(keys)):
            name = self.settings.model.pretrained
            raise UserError(f"{key} would do nothing: a drafter keeps that of {name}.")


def base_of(name: str) -> ModelMetadata:
    """Returns the model that is to learn to draft."""
    base = describe(name)
    require(
        base.settings.method_name == "arm" and base.settings.data.source,
        f"drafter needs a stock model, or an arm model that takes sources, and {name} is neither.",
    )
    return base


def inherit(config: ConfigDict, name: str) -> None:
    """Where `config` has a default, it takes the way in which the model `name` reads and writes."""
    model = base_of(name)
    base = model.settings
    if base.sample.beams > 1:
        log.warning("%s searches with beams. The drafter writes what it does with beams=1.", name)
    values = base.to_dict()
    inherited = {"data": {key: values["data"][key] for key in _INHERITED}}
    if model.task.stock:  # Its own are all of its positions, which training need not fill.
        for key in BUDGETS:
            inherited["data"][key] = min(values["data"][key], getattr(DataSettings, key))
    sampler, options = configs.sampler_for(base, {"sampler": "verified"})
    if not lengths.limit_of(sampler):  # The run's own `max_target_len` may be shorter.
        options["max_new_tokens"] = lengths.default_new_tokens(model, sampler)
    inherited["sample"] = options
    own = dict(configs.flatten(config))
    defaults = dict(configs.flatten(configs.defaults(config.method.name)))
    changes = {key: x for key, x in configs.flatten(inherited) if own[key] == defaults[key]}
    configs.override(config, changes)


def _within_the_run(model: LoadedModel, run: Settings) -> LoadedModel:
    """Returns the model, reading and writing no more than the run's lengths."""
    data = dataclasses.replace(run.data, cut_sources=True)
    sample = run.sample
    if not 0 < max(sample.max_new_tokens, sample.max_length) <= data.max_target_len:
        limits = {"max_new_tokens": data.max_target_len, "max_length": 0}
        sample = FrozenConfigDict(sample.to_dict() | limits)
    return model.with_settings(dataclasses.replace(model.settings, data=data, sample=sample))


def _own_outputs(settings: Settings) -> DataSettings:
    """Returns where the sources are read, each with the model's own greedy output for it."""
    data = settings.data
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

    base = _within_the_run(load(settings.model.pretrained).loaded, settings)
    return DataSettings(
        train=str(teacher.outputs_file(base, sources[:wanted], _GREEDY)),
        eval=str(teacher.outputs_file(base, held_out, _GREEDY)),
    )


def _check_lengths(data: DataSettings, name: str) -> None:
    """A stock model stops where its positions end, so each side need only fit alone."""
    base = base_of(name)
    limits = base.network_spec.length_limits(data)
    if stock := base.task.stock:
        keys = "max_source_len", "max_target_len"
        limits = {f"data.{key}": (getattr(data, key), stock.positions) for key in keys}
    for key, (length, limit) in limits.items():
        require(length <= limit, f"{key} must be at most {limit}, the positions of {name}.")
