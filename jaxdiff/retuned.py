"""Values that the shipped presets once had. A run that began with one keeps it, so that its command still resumes."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff import workdir
from jaxdiff.files import read_json

_STARS = {"train.learning_rate": 1e-2}
_TEXT = {"train.learning_rate": 8e-3, "train.steps": 1000, "data.vocabulary_size": 4096}
_INSERTION_ON_BART = {"method.weight_offset": 0.0, "sample.greedy": False, "sample.steps": 1024}
_BEFORE_ADAPTERS = {
    "model.dropout": 0.1,
    "train.lora_rank": 0,
    "train.learning_rate": 2e-4,
    "train.batch_size": 16,
    "train.steps": 260,
    "method.shifted": False,
    "method.own_prediction": "linear",
    "sample.sampler": "paper",
    "sample.steps": 20,
    "sample.lookahead": 0,
    "sample.merge_repeats": False,
}
_SQUAD = {"data.max_source_len": 128, "data.window.words": 30, "train.length_buckets": 2}


def keep_former_values(config: ConfigDict, name: str, folder: Path) -> None:
    """`name` is the config's with its words, as in a default workdir."""
    if not (folder / "checkpoints").is_dir():
        return
    with workdir.opening(folder):
        saved = dict(configs.flatten(configs.from_dict(read_json(folder / "config.json"))))
    if saved["method.name"] == config.method.name:
        for former in _former_values(config, name):
            configs.override(config, {key: value for key, value in former.items() if saved.get(key) == value})


def _former_values(config: ConfigDict, name: str) -> list[dict[str, Any]]:
    stem, *words = name.split("-")
    small, tables = "small" in words, list[dict[str, Any]]()
    if config.model.network == "rotary":
        if small and stem in ("star_easy", "star_medium", "star_hard"):
            tables.append(_STARS)
        if small and stem in ("lm1b", "owt", "custom"):
            tables.append(_TEXT)
        return tables
    if stem in ("squad", "xsum", "msnews", "msqg") and configs.make_method(config).needs.infills:
        tables.append(_INSERTION_ON_BART)
    if small and stem in ("squad", "custom"):
        tables.append(_BEFORE_ADAPTERS)
    if small and stem == "squad":
        tables.append(_SQUAD)
    return tables
