"""Values that the shipped presets once had. A run that began with one keeps it, so that its command still resumes."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxdiff import config as configs
from jaxdiff import workdir
from jaxdiff.files import read_json

_STARS = {"train.learning_rate": 1e-2}
_TEXT = {"train.learning_rate": 8e-3, "train.steps": 1000, "data.vocabulary_size": 4096}
_FORMER_SMALL = dict.fromkeys(("star_easy", "star_medium", "star_hard"), _STARS)
_FORMER_SMALL |= dict.fromkeys(("lm1b", "owt", "custom"), _TEXT)


def keep_former_values(config: ConfigDict, name: str, folder: Path) -> None:
    """`name` is the config's with its words, as in a default workdir."""
    stem, *words = name.split("-")
    if "small" not in words or config.model.network != "rotary" or not (folder / "checkpoints").is_dir():
        return
    with workdir.opening(folder):
        saved = dict(configs.flatten(read_json(folder / "config.json")))
    for key, former in _FORMER_SMALL.get(stem, {}).items():
        if saved.get(key) == former:
            configs.override(config, {key: former})
