"""A whole run, for the command line and for Python: settle the config, train, score."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.distributed import hardware
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.model import Model, load
from jaxdiff.storage.checkpoint import saved_steps
from jaxdiff.storage.ownership import Owner
from jaxdiff.storage.workdir import exclusive, saved_settings
from jaxdiff.training.loop import train
from jaxdiff.utils.files import local_path

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def fit(
    config: PathLike | ConfigDict, workdir: PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> Model:
    """Trains, or resumes, and then scores, as the command line does.

    `config` is a config or `FILE.py:WORDS`, and `overrides` maps keys such as `train.steps` to values.
    """
    hardware.check_not_on_cpu_by_mistake()
    return train_and_score(*settle(config, workdir, overrides or {}))[0]


def settle(
    config: PathLike | ConfigDict, workdir: PathLike | None, overrides: Mapping[str, Any], needs_data: bool = True
) -> tuple[ConfigDict, Path]:
    """A run's settings and its folder. A shipped config gives way to the settings with which the run began."""
    if isinstance(config, ConfigDict):
        settings, name, is_preset = copy.deepcopy(config), config.method.name, False
    else:
        settings, name = configs.load_file(os.fspath(config))
        is_preset = configs.is_shipped(os.fspath(config))
    folder = local_path(workdir or f"runs/{name}", "--workdir")
    settings.preset = name.replace(f"-{settings.method.name}", "") if is_preset else ""
    saved = saved_settings(folder) if is_preset and saved_steps(folder) else None
    if saved and _is_same_preset(saved, settings):
        _tell_differences(saved, settings, overrides, folder)
        saved.preset = settings.preset
        settings = saved
    configs.override_by_user(settings, overrides)
    settings = configs.finalize(settings, needs_data)
    # Plain text turns greedy choice off, which is not to undo the user's word.
    configs.override(settings, {key: value for key, value in overrides.items() if key == "sample.greedy"})
    return settings, folder


def _is_same_preset(saved: ConfigDict, preset: ConfigDict) -> bool:
    """Another preset on this workdir is a mistake, which resuming then refuses by its keys."""
    return saved.method.name == preset.method.name and saved.preset in ("", preset.preset)


def _tell_differences(saved: ConfigDict, preset: ConfigDict, overrides: Mapping[str, Any], folder: Path) -> None:
    today = dict(configs.flatten(preset))
    unremarkable = {*overrides, "preset", "data.tokenizer"}
    kept = [
        f"{key}={value}" for key, value in configs.flatten(saved) if value != today[key] and key not in unremarkable
    ]
    if kept:
        log.info("The run in %s keeps its own settings: %s.", folder, ", ".join(kept))


def train_and_score(config: ConfigDict, workdir: Path) -> tuple[Model, Evaluation | None]:
    folder = Owner.of(config).workdir(workdir)
    data = eval_set(config)  # A fault in it should show before the training, not after.
    with exclusive(folder):
        train(config, folder)
        model = load(folder)
        return model, evaluate(model, data, folder, None, None, {})
