"""A whole run, for the command line and for Python: settle the config, train, score."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.config.checks import idle_keys
from jaxdiff.data import seen
from jaxdiff.data.in_memory import Data
from jaxdiff.distributed import hardware, hosts
from jaxdiff.errors import UserError
from jaxdiff.evaluation.loop import Evaluation, eval_set, evaluate
from jaxdiff.model import Model, load
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage.ownership import TRAINED_ROWS, Claimed, Owner
from jaxdiff.storage.workdir import HELD_OUT_OF, exclusive
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.loop import train, training_rows
from jaxdiff.training.run_settings import PathLike, settle
from jaxdiff.training.threshold import with_best_threshold
from jaxdiff.utils.files import atomic, write_json
from jaxdiff.utils.progress import reporting

log = logging.getLogger(__name__)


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
        loaded = load(folder).loaded
        if settings.eval.tune_threshold and "eval.tune_threshold" not in idle_keys(settings):
            loaded = loaded.with_settings(with_best_threshold(loaded))
            if hosts.is_writer():
                write_json(folder / "config.json", loaded.settings.to_dict())
        scored = origin_of(settings).as_scored(loaded)
        evaluation = evaluate(scored, data, folder, scored.configure())
        return Model(loaded, evaluation.results if evaluation else None), evaluation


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
