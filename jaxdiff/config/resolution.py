"""From a config and a user's overrides to checked `Settings`."""

import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.config import (
    convert,
    defaults,
    flatten,
    freeze,
    from_dict,
    giving_way,
    make_method,
    of_other_samplers,
    override,
    thaw,
)
from jaxdiff.config.checks import check, idle_keys
from jaxdiff.config.files import shipped_configs
from jaxdiff.data import examples, locations
from jaxdiff.errors import require
from jaxdiff.sampling.confidence import UNTIL_SETTLED, UnmaskingOptions
from jaxdiff.settings import BUDGETS, FEATURE_KEYS, SIZE_KEYS, ModelSettings, Settings

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any]


def resolve(
    written: ConfigDict,
    overrides: Overrides,
    saved: Settings | None = None,
    needs_data: bool = True,
) -> Settings:
    """A run's settings, with the values that follow from others filled in.

    Args:
        written: The config, which stays as it is.
        overrides: Values for dotted keys.
        saved: The settings of the run that is being resumed, if one is.
        needs_data: Whether the data must be named, and is to be looked for.
    """
    config = from_dict(written.to_dict())
    override_by_user(config, overrides)
    for key in open_lengths(written, overrides):
        config.data[key] = getattr(saved.data, key) if saved else config.data[BUDGETS[key]]
    if not (saved and saved.to_dict()["sample"] == config.sample.to_dict()):
        _leave_verified(config, overrides)
    check(freeze(config))
    require(
        config.data.train or not needs_data, "Name the training data with --config.data.train=FILE."
    )
    require(
        not (config.model.attention_dropout and config.model.kernels in ("attention", "all")),
        "cuDNN attention has no dropout: set model.attention_dropout=0, or model.kernels=auto.",
    )
    _derive_values(config, needs_data, keeps_greedy="sample.greedy" in overrides)
    settings = freeze(config)
    _refuse_idle_keys(settings, written, saved)
    return settings


def open_lengths(written: ConfigDict, overrides: Overrides) -> list[str]:
    """The maximum lengths that are left to the rows. `resolve` gives them their budgets."""
    values = {key: overrides.get(f"data.{key}", written.data[key]) for key in BUDGETS}
    return [key for key, value in values.items() if convert(f"data.{key}", value, int) == 0]


def changed(settings: Settings, overrides: Overrides) -> Settings:
    """A trained model's settings, with overrides."""
    config = thaw(settings)
    override_by_user(config, overrides)
    result = freeze(config)
    check(result)
    _refuse_idle_keys(result, thaw(settings), settings)
    return result


def override_by_user(config: ConfigDict, overrides: Overrides) -> None:
    """An override also clears the settings of the config's own that would defeat it.

    Its test set would be scored in place of a new data.eval, its generated curriculum would be of
    another task than a new data.train, its greedy choice would refuse a temperature, and its sizes
    would refuse a pretrained model.
    """
    cleared = dict(flatten(_giving_way(config, overrides), "sample."))
    if "data.eval" in overrides:
        cleared["data.test"] = ""
    if "data.train" in overrides and config.data.curriculum.startswith("task:"):
        cleared["data.curriculum"] = ""
    reshapes = overrides.keys() & {"sample.temperature", "sample.top_k", "sample.top_p"}
    if reshapes and "greedy" in config.sample:
        cleared["sample.greedy"] = False
    if str(overrides.get("model.pretrained", "")) not in ("", config.model.pretrained):
        cleared |= {f"model.{key}": getattr(ModelSettings, key) for key in SIZE_KEYS + FEATURE_KEYS}
    override(config, {**cleared, **overrides})
    if overrides.get("data.source") == "" and "sample.greedy" not in overrides:
        _draw_samples(config)


def _giving_way(config: ConfigDict, overrides: Overrides) -> dict[str, Any]:
    given = {
        name: convert(f"sample.{name}", overrides[f"sample.{name}"], type(value))
        for name, value in config.sample.items()
        if f"sample.{name}" in overrides
    }
    return giving_way(make_method(config).options, config.sample.to_dict(), given)


def _leave_verified(config: ConfigDict, overrides: Overrides) -> None:
    """A preset's `verified` or `jacobi` gives way to edits that only `confidence` can honour."""
    sample = config.sample
    method = make_method(config)
    verifies = method.needs.verifies and config.model.causal_decoder
    if not verifies and "draft_masks" in config.method and "method.draft_masks" not in overrides:
        config.method.draft_masks = 0
    if sample.get("sampler") == "jacobi" and not verifies and "sample.sampler" not in overrides:
        log.info("The sampler is confidence, since jacobi cannot run with these settings.")
        sample.update(sampler="confidence", tolerance=0.0)
    if sample.get("sampler") != "verified" or "sample.sampler" in overrides:
        return
    default = method.options()
    if not isinstance(default, UnmaskingOptions):
        sample.sampler = "plain" if sample.get("beams", 1) > 1 else sample.sampler
        return
    of_the_canvas = {name: sample[name] for name in default.of_the_canvas if name in sample}
    untouched = {name: getattr(default, name) for name in of_the_canvas}
    if not verifies or of_the_canvas not in (untouched, untouched | UNTIL_SETTLED):
        log.info("The sampler is confidence, since verified cannot run with these settings.")
        sample.sampler = "confidence"


def _derive_values(config: ConfigDict, needs_data: bool, keeps_greedy: bool) -> None:
    data = config.data
    for split in ("train", "eval", "test"):
        if needs_data and data[split]:
            data[split] = locations.settled(data[split], split)
    if needs_data and data.curriculum:
        data.curriculum = locations.settled(data.curriculum, "train")
    holds_targets = not (make_method(config).needs.drafts_only or data.teacher)
    reading = examples.Reading.of(data)
    if holds_targets and data.source == "{source}" and examples.is_plain_text(data.train, reading):
        data.source = ""
        if not keeps_greedy:
            _draw_samples(config)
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


def _refuse_idle_keys(settings: Settings, written: ConfigDict, saved: Settings | None) -> None:
    """Refuses a key that the user set, and that does nothing.

    A value asks for nothing if it is the default, turns something off, or is what the resumed run
    had. A config may hold a value that came with a preset, or that only an override made idle.
    """
    values = dict(flatten(settings.to_dict()))
    as_written = dict(flatten(from_dict(written.to_dict())))
    harmless = [dict(flatten(defaults(settings.method_name)))]
    harmless += [dict(flatten(saved.to_dict()))] if saved else []
    for key, condition in idle_keys(settings).items():
        value = values[key]
        if not value or any(value == others.get(key) for others in harmless):
            continue
        was_overridden = value != as_written[key]
        is_the_users = was_overridden or _is_idle_as_written(written, key, value)
        require(not is_the_users, f"{key}={value} would do nothing: it applies only {condition}.")


def _is_idle_as_written(written: ConfigDict, key: str, value: Any) -> bool:
    presets = shipped_configs(written.method.name)
    if any(dict(flatten(preset))[key] == value for preset in presets):
        return False
    return key in idle_keys(freeze(from_dict(written.to_dict())))


def _draw_samples(config: ConfigDict) -> None:
    """With no source to tell them apart, greedy samples would all be the same."""
    if (
        "greedy"
        in set(config.sample) - _of_other_samplers(config, config.sample.get("sampler")).keys()
    ):
        config.sample.greedy = False
        if "tolerance" in config.sample:
            config.sample.tolerance = 0.0


def _of_other_samplers(config: ConfigDict, sampler: str | None) -> dict[str, Any]:
    return of_other_samplers(make_method(config).options, sampler)
