"""From a config and a user's overrides to checked `Settings`."""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.config import (
    defaults,
    flatten,
    freeze,
    from_dict,
    override,
    presets,
    sampler_for,
    thaw,
)
from jaxdiff.config.checks import check, idle_keys
from jaxdiff.data import damage, examples, locations
from jaxdiff.errors import require
from jaxdiff.methods.drafter import Drafter
from jaxdiff.sampling.ddim import Ddim
from jaxdiff.settings import BUDGETS, FEATURE_KEYS, SIZE_KEYS, DataSettings, ModelSettings, Settings
from jaxdiff.utils.values import convert

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any]

_BATCH_SIZE_BEFORE_ROWS = 16  # stands for a batch size of 0, until `training.lengths` has seen them


def resolve(
    written: ConfigDict,
    overrides: Overrides,
    saved: Settings | None = None,
    needs_data: bool = True,
    base: ConfigDict | None = None,
) -> Settings:
    """Returns a run's settings: `base`, then the edits in `written`, then the overrides.

    Args:
        written: The config, which stays as it is.
        overrides: Values for dotted keys.
        saved: The settings of the run that is being resumed, if one is.
        needs_data: Whether the data must be named, and is to be looked for.
        base: What holds where the user has set nothing, if not the config's own preset.
    """
    base = base or presets.unedited(written)
    unchanged = dict(flatten(base))
    edits = {key: x for key, x in presets.edits(written).items() if x != unchanged.get(key)}
    config = copy.deepcopy(base)
    _apply(config, edits, overrides)
    for key, budget in BUDGETS.items():
        if not config.data[key]:
            config.data[key] = getattr(saved.data, key) if saved else config.data[budget]
    if not config.train.batch_size:
        config.train.batch_size = saved.train.batch_size if saved else _BATCH_SIZE_BEFORE_ROWS
    given = edits.keys() | overrides.keys()
    if "sample.threshold" in given and "eval.tune_threshold" not in given:
        config.eval.tune_threshold = False
    check(freeze(config))
    require(
        config.data.train or not needs_data, "Name the training data with --config.data.train=FILE."
    )
    require(
        not (config.model.attention_dropout and config.model.kernels in ("attention", "all")),
        "cuDNN attention has no dropout: set model.attention_dropout=0, or model.kernels=auto.",
    )
    _derive_values(config, needs_data, overrides)
    # An edit is not at fault if only an override makes it idle.
    at_fault = {*overrides, *edits.keys() & idle_keys(freeze(from_dict(written.to_dict())))}
    _refuse_idle_keys(freeze(config), at_fault, [base, *([thaw(saved)] if saved else [])])
    if "method.draft_masks" in idle_keys(freeze(config)):  # A preset's must not reach the loss.
        config.method.draft_masks = 0
    return freeze(config)


def open_lengths(written: ConfigDict, overrides: Overrides) -> list[str]:
    """Returns the maximum lengths and any `batch_size` that are 0, and so left to the rows."""
    values = dict(flatten(written)) | dict(overrides)
    keys = *(f"data.{key}" for key in BUDGETS), "train.batch_size"
    return [key.partition(".")[2] for key in keys if convert(key, values[key], int) == 0]


def changed(settings: Settings, overrides: Overrides) -> Settings:
    """Returns a trained model's settings, with overrides."""
    config = thaw(settings)
    _apply(config, overrides)
    check(freeze(config))
    _refuse_idle_keys(freeze(config), overrides, [thaw(settings)])
    return freeze(config)


def reads_targets(config: ConfigDict, overrides: Overrides) -> bool:
    """Returns whether the training rows must hold targets, which no model is to write for them."""
    has_teacher = overrides.get("data.teacher", config.data.teacher)
    return not (has_teacher or isinstance(freeze(config).method, Drafter))


def _apply(config: ConfigDict, *layers: Overrides) -> None:
    """Sets each layer's keys in turn, and clears those of the config's that would defeat them.

    Its test set would be scored in place of a new data.eval, its generated curriculum would be of
    another task than a new data.train, and its sizes and tokenizer would not fit another model.
    """
    for changes in layers:
        cleared: dict[str, Any] = {"data.test": ""} if "data.eval" in changes else {}
        if "data.train" in changes and config.data.curriculum.startswith("task:"):
            cleared["data.curriculum"] = ""
        if str(changes.get("model.pretrained", "")) not in ("", config.model.pretrained):
            keys = SIZE_KEYS + FEATURE_KEYS
            cleared |= {f"model.{key}": getattr(ModelSettings, key) for key in keys}
            if not any("data.tokenizer" in layer for layer in layers):
                cleared["data.tokenizer"] = ""
        override(copy.deepcopy(config), changes)  # to refuse a wrong `sample` key by its full name
        others = {key: x for key, x in changes.items() if not key.startswith("sample.")}
        override(config, cleared | others)
    for changes in layers:
        options = {key[7:]: x for key, x in changes.items() if key.startswith("sample.")}
        if options or changes is layers[-1]:  # A later layer may name the one that can run.
            _choose_sampler(config, options)


def _choose_sampler(config: ConfigDict, options: Overrides) -> None:
    chosen = sampler_for(freeze(config), options, is_stored=True).options
    if "sampler" not in options and chosen.get("sampler") != config.sample.get("sampler"):
        log.info("The sampler is %s, which suits these settings.", chosen["sampler"])
    config.sample.update(chosen)


def _derive_values(config: ConfigDict, needs_data: bool, overrides: Overrides) -> None:
    data = config.data
    for key in ("train", "eval", "test", "curriculum"):
        if needs_data and data[key]:
            data[key] = locations.settled(data[key], "train" if key == "curriculum" else key)
    reading = examples.Reading.of(data)
    may_be_plain = data.source == "{source}" and reads_targets(config, {})
    is_plain = overrides.get("data.source") == "" or (
        may_be_plain and examples.is_plain_text(data.train, reading)
    )
    if data.damage == "auto":
        data.damage = damage.DEFAULT_MIX if is_plain or not data.source else ""
    if data.damage:
        damage.chances_in(data.damage)  # to refuse a wrong mix before any work
        require(reads_targets(config, {}), "data.damage needs clean texts, which no model writes.")
        data.source = data.source or DataSettings.source
    elif is_plain:
        data.source = ""
        # With no source to tell them apart, greedy samples would all be the same. DDIM's differ.
        is_ddim = isinstance(sampler_for(freeze(config), {}).sampler, Ddim)
        if "greedy" in config.sample and not (is_ddim or "sample.greedy" in overrides):
            _choose_sampler(config, {"greedy": False})
    require(
        not data.teacher or data.eval or not examples.is_plain_text(data.train, reading),
        f"{data.train} holds sources alone, so no row of it can score the student. "
        "Give --config.data.eval a file of sources and targets.",
    )
    require(
        not data.curriculum or data.eval,
        "data.curriculum needs a data.eval: it could hold the rows that data.train holds out.",
    )
    if config.train.lora_rank and not config.model.pretrained:
        # No error, since a preset may have set it.
        log.warning("There is no model.pretrained to adapt, so train.lora_rank is set to 0.")
        config.train.lora_rank = 0
    data.tokenizer = data.tokenizer or config.model.pretrained or "bpe"


def _refuse_idle_keys(settings: Settings, keys: Collection[str], known: list[ConfigDict]) -> None:
    """Refuses any of `keys` that does nothing, unless it is off, or as in a `known` config."""
    values = dict(flatten(settings.to_dict()))
    harmless = [dict(flatten(config)) for config in (*known, defaults(settings.method_name))]
    for key, condition in idle_keys(settings).items():
        value = values[key]
        is_harmless = not value or any(value == others.get(key) for others in harmless)
        require(
            is_harmless or key not in keys,
            f"{key}={value} would do nothing: it applies only {condition}.",
        )
