"""A whole run, for the command line and for Python: settle the config, train, score."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.config import files, resolution
from jaxdiff.data.in_memory import Data
from jaxdiff.distributed import hardware
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.model import Model, load
from jaxdiff.networks import NETWORKS
from jaxdiff.networks.llama import LlamaSpec
from jaxdiff.networks.t5 import T5Spec
from jaxdiff.settings import BUDGETS, Settings
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import Owner
from jaxdiff.storage.workdir import HELD_OUT_OF, exclusive, saved_settings
from jaxdiff.training import distillation, lengths
from jaxdiff.training.initialization import refuse_overruled_keys, stored_spec
from jaxdiff.training.loop import train
from jaxdiff.training.rows_in_memory import with_rows
from jaxdiff.utils.files import local_path
from jaxdiff.utils.progress import reporting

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
    """A run's settings and its folder. A shipped config gives way to what the run began with."""
    if isinstance(config, ConfigDict):
        written = copy.deepcopy(config)
        name = config.method.name
        is_preset = False
    else:
        written, name = files.load_file(os.fspath(config))
        is_preset = files.is_shipped(os.fspath(config))
    folder = local_path(workdir or f"runs/{name}", "--workdir")
    written.preset = name.replace(f"-{written.method.name}", "") if is_preset else ""
    base = str(overrides.get("model.pretrained", written.model.pretrained))
    if base and configs.make_method(written).needs.drafts_only:
        distillation.inherit(written, base)
    saved = saved_settings(folder) if saved_steps(folder) else None
    overrides = with_rows(written, overrides, splits or {})
    if is_preset and saved and _is_same_preset(saved, written):
        _tell_differences(saved, written, overrides, folder)
        written = configs.thaw(dataclasses.replace(saved, preset=written.preset))
    elif is_preset and (family := _family_to_suit(written, base)):
        files.suit(written, str(config), family)
    elif (
        saved and written.method.get("draft_masks") and not getattr(saved.method, "draft_masks", 1)
    ):
        # A config that builds on squad.py:small may be resuming a run from before that set it.
        log.info("The run in %s keeps its own method.draft_masks=0.", folder)
        written.method.draft_masks = 0
    settings = resolution.resolve(written, overrides, saved, needs_data)
    refuse_overruled_keys(settings, overrides, saved)
    keys = resolution.open_lengths(written, overrides)
    if keys and needs_data and not (saved or settings.method.needs.drafts_only):
        settings = lengths.fitted(settings, keys)
    return settings, folder


def train_and_score(settings: Settings, workdir: Path) -> tuple[Model, Evaluation | None]:
    """Only the first host gets the evaluation."""
    folder = Owner.of(settings).workdir(workdir)
    # A fault in these rows should show before the training.
    data = eval_set(distillation.rows_of(settings), settings.eval)
    if settings.method.needs.drafts_only:
        name = settings.data.eval or HELD_OUT_OF + settings.data.train
        data = data._replace(name=name)
        log.info("The references are the model's own greedy outputs.")
    with exclusive(folder):
        train(settings, folder)
        model = load(folder)
        return model, evaluate(model, data, folder, seed=None, batch_size=None, options={})


def _family_to_suit(preset: ConfigDict, base: str) -> str | None:
    """The kind of model that the user gave to a preset, if that was made for another kind."""
    needs = configs.make_method(preset).needs
    if base in ("", preset.model.pretrained) or needs.drafts_only:
        return None
    spec = stored_spec(base)
    if spec.is_masked_lm:
        is_suited = needs.causal or NETWORKS[preset.model.network].is_masked_lm
        return None if is_suited else "masked_lm"
    # T5 can take BART's place as it is.
    if isinstance(spec, LlamaSpec) or (isinstance(spec, T5Spec) and not preset.model.pretrained):
        return "language_model"
    return None


def _is_same_preset(saved: Settings, preset: ConfigDict) -> bool:
    """Another preset on this workdir is a mistake, which resuming then refuses by its keys."""
    return saved.method_name == preset.method.name and saved.preset in ("", preset.preset)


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
