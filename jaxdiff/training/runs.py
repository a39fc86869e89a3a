"""A whole run, for the command line and for Python: settle the config, train, score."""

import copy
import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.config import files, presets, resolution
from jaxdiff.data import seen
from jaxdiff.data.in_memory import Data
from jaxdiff.distributed import hardware, hosts
from jaxdiff.errors import UserError
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.methods.drafter import Drafter
from jaxdiff.model import Model, load
from jaxdiff.networks import NETWORKS
from jaxdiff.networks.llama import LlamaSpec
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.networks.t5 import T5Spec
from jaxdiff.settings import BUDGETS, DataSettings, Settings
from jaxdiff.storage import hub, published, stock
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import TRAINED_ROWS, Claimed, Owner
from jaxdiff.storage.workdir import HELD_OUT_OF, exclusive, saved_settings
from jaxdiff.training import drafter, lengths
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.initialization import form_of, stored_spec
from jaxdiff.training.loop import train, training_rows
from jaxdiff.training.rows_in_memory import with_rows
from jaxdiff.utils.files import atomic, local_path
from jaxdiff.utils.progress import reporting
from jaxdiff.utils.values import convert

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def fit(
    config: PathLike | ConfigDict,
    workdir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    train: Data | None = None,
    eval: Data | None = None,
) -> Model:
    """Trains, or resumes, and then scores, as the command line does.

    `config` is a config or `"FILE.py:WORDS"`, and `overrides` is like `{"train.steps": 200}`.
    `train` and `eval` stand for `data.train` and `data.eval`: pairs, mappings or for plain text
    strings, in a list, a pandas or Polars frame or a `datasets.Dataset`. The same rows resume a
    run. It reports on the logger `jaxdiff` at INFO, unless that has been given a level.
    """
    hardware.check_not_on_cpu_by_mistake()
    hardware.use_compilation_cache()
    splits = {name: rows for name, rows in (("train", train), ("eval", eval)) if rows is not None}
    with reporting():
        return train_and_score(*settle(config, workdir, overrides or {}, splits=splits))[0]


def settle(
    config: PathLike | ConfigDict,
    workdir: PathLike | None,
    overrides: Mapping[str, Any],
    needs_data: bool = True,
    splits: Mapping[str, Data] | None = None,
) -> tuple[Settings, Path]:
    """Returns a run's settings and its folder."""
    if isinstance(config, ConfigDict):
        written, name = config, config.method.name
    else:
        written, name = files.load_file(os.fspath(config))
    folder = local_path(workdir or f"runs/{name}", "--workdir")
    saved = saved_settings(folder) if saved_steps(folder) else None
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


def train_and_score(settings: Settings, workdir: Path) -> tuple[Model, Evaluation | None]:
    """Only the first host gets the evaluation."""
    folder = Owner.of(settings).workdir(workdir)
    # A fault in these rows should show before the training.
    rows = origin_of(settings).rows()
    data = eval_set(rows, settings.eval)
    if rows != settings.data:
        data = data._replace(name=settings.data.eval or HELD_OUT_OF + settings.data.train)
        log.info("The references are the model's own greedy outputs.")
    with exclusive(folder):
        train(settings, folder)
        _record_trained_rows(settings, rows, folder)
        model = load(folder)
        scored = origin_of(settings).as_scored(model.engine)
        evaluation = evaluate(scored, data, folder, scored.configure())
        return Model(model.engine, evaluation.results if evaluation else None), evaluation


def _record_trained_rows(settings: Settings, rows: DataSettings, folder: Claimed) -> None:
    """Keeps their hashes in the workdir, since a later evaluation may not have the data."""
    try:
        hashes = seen.training_hashes(training_rows(settings, folder) if rows.teacher else rows)
    except UserError as error:  # The data went during the run, which must still be scored.
        log.warning("Scored rows that were trained on cannot be counted: %s", error)
        return
    if hosts.is_writer():
        with hashes.open("rb") as cached, atomic(folder / TRAINED_ROWS, "wb") as file:
            shutil.copyfileobj(cached, file)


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
    kept = [
        f"{key}={value}"
        for key, value in configs.flatten(saved.to_dict())
        if value != today[key] and key not in unremarkable
    ]
    if kept:
        log.info("The run in %s keeps its own settings: %s.", folder, ", ".join(kept))
