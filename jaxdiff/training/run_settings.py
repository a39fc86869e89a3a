"""A run's settings, in layers: the defaults, a preset, the pretrained model's, and the user's."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.config import files, presets, resolution
from jaxdiff.data.in_memory import Data
from jaxdiff.methods.drafter import Drafter
from jaxdiff.networks import NETWORKS
from jaxdiff.networks.llama import LlamaSpec
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.networks.t5 import T5Spec
from jaxdiff.settings import BUDGETS, Settings
from jaxdiff.storage import hub, published, stock
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.workdir import saved_settings
from jaxdiff.training import drafter, lengths
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.initialization import form_of, stored_spec
from jaxdiff.training.rows_in_memory import with_rows
from jaxdiff.utils.files import local_path
from jaxdiff.utils.values import convert

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def settle(
    config: PathLike | ConfigDict,
    workdir: PathLike | None,
    overrides: Mapping[str, Any],
    needs_data: bool = True,
    splits: Mapping[str, Data] | None = None,
) -> tuple[Settings, Path]:
    """Returns a run's settings and its folder."""
    written, folder, saved = _open(config, workdir)
    base = _base(written, overrides, saved)
    edited = copy.deepcopy(base)
    configs.override(edited, presets.edits(written))
    overrides = with_rows(edited, overrides, splits or {})
    settings = resolution.resolve(written, overrides, saved, needs_data, base)
    if saved and _is_same_preset(saved, written):
        _tell_differences(saved, written, overrides, folder)
    origin_of(settings).refuse_overruled_keys(overrides, saved)
    keys = resolution.open_lengths(edited, overrides)
    if keys and needs_data and not saved:
        settings = lengths.fitted(settings, keys)
    return settings, folder


def origins(
    config: PathLike | ConfigDict, workdir: PathLike | None, overrides: Mapping[str, Any]
) -> list[tuple[str, Any, str]]:
    """Returns each key of a run, with its value and the layer that gave it. No rows are read."""
    settings, _ = settle(config, workdir, overrides, needs_data=False)
    written, _, saved = _open(config, workdir)
    is_resumed = saved and _is_same_preset(saved, written)
    layers = {
        "default": configs.defaults(written.method.name),
        "preset": presets.unedited(written),
        "saved run" if is_resumed else "suits the model": _base(written, overrides, saved),
        "config file": presets.edits(written),
    }
    values: dict[str, Any] = {}
    origin: dict[str, str] = {}
    for name, layer in layers.items():
        changes = {key: x for key, x in configs.flatten(layer) if values.get(key) != x}
        values |= changes
        origin |= dict.fromkeys(changes, name)
    values |= {key: convert(key, x, type(values[key])) for key, x in overrides.items()}
    origin |= dict.fromkeys(overrides, "flag")

    resolved = dict(configs.flatten(settings.to_dict()))
    origin |= {key: "derived" for key, x in resolved.items() if x != values[key]}
    for key in (f"data.{length}" for length in BUDGETS):
        if not values[key]:
            origin[key] = "saved run" if saved else "at most this, from the rows"
    if not values["train.batch_size"]:
        origin["train.batch_size"] = "saved run" if saved else "will come from the rows"
    return [(key, value, origin[key]) for key, value in resolved.items()]


def _open(
    config: PathLike | ConfigDict, workdir: PathLike | None
) -> tuple[ConfigDict, Path, Settings | None]:
    """Returns the config, the run's folder, and the settings of any run there that can resume."""
    if isinstance(config, ConfigDict):
        written, name = config, config.method.name
    else:
        written, name = files.load_file(os.fspath(config))
    folder = local_path(workdir or f"runs/{name}", "--workdir")
    return written, folder, saved_settings(folder) if saved_steps(folder) else None


def _base(written: ConfigDict, overrides: Mapping[str, Any], saved: Settings | None) -> ConfigDict:
    """Returns the values of the keys that the user did not set.

    They are the preset's, suited to the pretrained model, or those that a resumed run began with.
    """
    if saved and _is_same_preset(saved, written):
        return configs.thaw(dataclasses.replace(saved, preset=written.preset))
    base = presets.unedited(written)
    pretrained = str(overrides.get("model.pretrained", written.model.pretrained))
    if pretrained and isinstance(configs.make_method(base), Drafter):
        drafter.inherit(base, pretrained)
    elif base.preset:
        _suit(base, pretrained)
        rank = overrides.get("train.lora_rank", presets.edits(written).get("train.lora_rank"))
        declines_adapters = rank is not None and convert("train.lora_rank", rank, int) == 0
        if base.train.lora_rank and not pretrained:
            base.train.freeze_embeddings = False  # They would stay random.
        elif base.train.lora_rank and declines_adapters:
            # The adapters' rate would wreck the pretrained weights.
            full = _suit(presets.without_small(base), pretrained).train
            base.train.learning_rate = full.learning_rate
            base.train.freeze_embeddings = full.freeze_embeddings
    return base


def _suit(preset: ConfigDict, pretrained: str) -> ConfigDict:
    is_another = pretrained not in ("", preset.model.pretrained)
    if family := _family_to_suit(preset, pretrained):
        presets.suit(preset, family)
    if is_another:
        form = form_of(pretrained)
        preset.method.update({key: form[key] for key in form if key in preset.method})
    if is_another and preset.method.get("joint"):
        _take_published_defaults(preset, pretrained)
    return preset


def _take_published_defaults(preset: ConfigDict, name: str) -> None:
    """It samples as its authors do, on the canvas that it is trained on."""
    spec = stored_spec(name)
    assert isinstance(spec, PublishedSpec)
    with hub.opened(name, [*hub.CONFIG_FILES, stock.GENERATION_CONFIG]) as folder:
        preset.sample.update(published.options_of(spec, folder) | {"max_new_tokens": 0})
        if stock.is_in_bfloat16(folder):
            preset.train.frozen_dtype = "bfloat16"


def _family_to_suit(preset: ConfigDict, base: str) -> str | None:
    """Returns the kind of model that `base` is, if the preset was made for another kind."""
    needs = configs.make_method(preset).needs
    if base in ("", preset.model.pretrained):
        return None
    spec = stored_spec(base)
    if spec.is_masked_lm:
        is_suited = needs.causal or NETWORKS[preset.model.network].is_masked_lm
        return None if is_suited else "masked_lm"
    # T5 can take BART's place as it is.
    if isinstance(spec, LlamaSpec | PublishedSpec) or (
        isinstance(spec, T5Spec) and not preset.model.pretrained
    ):
        return "language_model"
    return None


def _is_same_preset(saved: Settings, preset: ConfigDict) -> bool:
    """Another preset on this workdir is a mistake, which resuming then refuses by its keys."""
    is_same_method = saved.method_name == preset.method.name
    return bool(preset.preset) and is_same_method and saved.preset in ("", preset.preset)


def _tell_differences(
    saved: Settings, preset: ConfigDict, overrides: Mapping[str, Any], folder: Path
) -> None:
    today = dict(configs.flatten(preset))
    unremarkable = {*overrides, "preset", "data.tokenizer"}
    for length, budget in BUDGETS.items():
        unremarkable |= {f"data.{budget}"} | (set() if preset.data[length] else {f"data.{length}"})
    # These presets leave them to the rows.
    unremarkable |= {"train.batch_size"} if not preset.train.batch_size else set()
    unremarkable |= {"data.damage"} if preset.data.damage == "auto" else set()
    unremarkable |= {"sample.threshold"} if preset.eval.tune_threshold else set()
    kept = [
        f"{key}={value}"
        for key, value in configs.flatten(saved.to_dict())
        if value != today[key] and key not in unremarkable
    ]
    if kept:
        log.info("The run in %s keeps its own settings: %s.", folder, ", ".join(kept))
