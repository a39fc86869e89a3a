"""A config as a shipped preset plus the user's edits, whatever file it came from."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.config import defaults, flatten, split_words

GetConfig = Callable[..., ConfigDict]


def preset(name: str) -> Callable[[GetConfig], GetConfig]:
    """Decorates a shipped `get_config`, so that its configs say which preset they came from."""

    def decorate(get_config: GetConfig) -> GetConfig:
        @functools.wraps(get_config)
        def named(words: str = "") -> ConfigDict:
            config = get_config(words)
            config.preset = "-".join([name, *sorted({*split_words(words)} - {config.method.name})])
            return config

        return named

    return decorate


def unedited(config: ConfigDict) -> ConfigDict:
    """Returns the preset that `config` came from, or the defaults if it came from none."""
    name, *words = config.preset.split("-")
    if name not in importlib.import_module("jaxdiff.configs").NAMES:
        return defaults(config.method.name)
    module = importlib.import_module(f"jaxdiff.configs.{name}")
    return module.get_config(",".join([config.method.name, *words]))


def without_small(config: ConfigDict) -> ConfigDict:
    """Returns the full-size preset for the one that `config` came from."""
    named = defaults(config.method.name)
    named.preset = "-".join(word for word in config.preset.split("-") if word != "small")
    return unedited(named)


def edits(config: ConfigDict) -> dict[str, Any]:
    """Returns the values that `config` does not have from its preset or the defaults."""
    original = dict(flatten(unedited(config)))
    return {key: x for key, x in flatten(config) if key not in original or x != original[key]}


def suit(config: ConfigDict, family: str) -> None:
    """Gives a preset the settings for fine-tuning a `masked_lm` or a `language_model`."""
    module = importlib.import_module(f"jaxdiff.configs._{family}")
    getattr(module, f"suit_{family}")(config, small="small" in config.preset.split("-"))
