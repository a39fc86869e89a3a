"""A whole run, for the command line and for Python: settle the config, train, score."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff.evaluate import Evaluation, eval_set, evaluate
from jaxdiff.model import Model, load
from jaxdiff.retuned import keep_former_values
from jaxdiff.train import train
from jaxdiff.workdir import exclusive

PathLike = str | os.PathLike[str]


def fit(
    config: PathLike | ConfigDict, workdir: PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> Model:
    """Trains, or resumes, and then scores, as the command line does.

    `config` is a config or `FILE.py:WORDS`, and `overrides` maps keys such as `train.steps` to values.
    """
    return train_and_score(*settle(config, workdir, overrides or {}))[0]


def settle(
    config: PathLike | ConfigDict, workdir: PathLike | None, overrides: Mapping[str, Any]
) -> tuple[ConfigDict, Path]:
    if isinstance(config, ConfigDict):
        settings, name = copy.deepcopy(config), config.method.name
    else:
        settings, name = configs.load_file(os.fspath(config))
    folder = Path(workdir or f"runs/{name}").expanduser()
    keep_former_values(settings, name, folder)
    configs.override_by_user(settings, overrides)
    return configs.finalize(settings), folder


def train_and_score(config: ConfigDict, folder: Path) -> tuple[Model, Evaluation | None]:
    data = eval_set(config)  # A fault in it should show before the training, not after.
    with exclusive(folder):
        train(config, folder)
        model = load(folder)
        return model, evaluate(model, data, folder, None, None, {})
