"""The config as users edit it, an `ml_collections.ConfigDict`, and its way to and from `Settings`.

Nothing past this package and the config files sees a ConfigDict.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from jaxdiff.errors import UserError, require, require_choice, suggestion
from jaxdiff.methods import METHODS
from jaxdiff.sampling.base import SAMPLERS, SamplerSpec
from jaxdiff.sampling.options import Choice, choose_sampler, default_options
from jaxdiff.settings import (
    BUDGETS,
    DataSettings,
    EvalSettings,
    MeshSettings,
    ModelSettings,
    Settings,
    TrainSettings,
    WindowSettings,
)
from jaxdiff.types import Method
from jaxdiff.utils.values import convert


def defaults(method_name: str) -> ConfigDict:
    """Returns every key that this method has."""
    require_choice("The method", method_name, METHODS)
    method = METHODS[method_name]()
    settings = Settings(
        seed=0,
        preset="",
        method_name=method_name,
        data=DataSettings(),
        model=ModelSettings(causal_decoder=method.needs.causal is not False),
        mesh=MeshSettings(),
        method=method,
        train=TrainSettings(),
        sample=FrozenConfigDict(default_options(method)),
        eval=EvalSettings(),
    )
    return thaw(settings)


def from_words(words: str, method: str, others: Sequence[str] = ()) -> tuple[ConfigDict, bool]:
    """Returns the defaults for a config file, and whether `words` ask for `small`.

    They are for the method that `words` name, or else for `method`. `others` are further words
    that the file understands.
    """
    given = split_words(words)
    for word in given:
        require_choice("A word after the colon in --config", word, [*METHODS, "small", *others])
    methods = [word for word in given if word in METHODS] or [method]
    require(len(methods) == 1, f"--config names several methods: {', '.join(methods)}.")
    return defaults(methods[0]), "small" in given


def split_words(words: str) -> list[str]:
    """Returns the words after the colon in `FILE.py:WORDS`."""
    return [word.strip() for word in words.split(",") if word.strip()]


def limit_lengths(config: ConfigDict, source: int, target: int) -> None:
    """For config files: lowers the maximum lengths, or the budgets of those that are 0."""
    for (length, budget), most in zip(BUDGETS.items(), (source, target), strict=True):
        key = length if config.data[length] else budget
        config.data[key] = min(config.data[key], most)


def from_dict(values: Mapping[str, Any]) -> ConfigDict:
    """Returns saved values as a config, with the defaults of any keys that came later."""
    name = values["method"]["name"]
    METHODS.saved(name)
    config = defaults(name)
    override(config, dict(flatten(values)))
    return config


def freeze(config: ConfigDict) -> Settings:
    """Returns the same values, typed. The method checks its own section."""
    values = config.to_dict()
    window = WindowSettings(**values["data"].pop("window"))
    method = make_method(config)
    return Settings(
        seed=config.seed,
        preset=config.preset,
        method_name=config.method.name,
        data=DataSettings(**values["data"], window=window),
        model=ModelSettings(**values["model"]),
        mesh=MeshSettings(**values["mesh"]),
        method=method,
        train=TrainSettings(**values["train"]),
        sample=FrozenConfigDict(values["sample"]),
        eval=EvalSettings(**values["eval"]),
    )


def thaw(settings: Settings) -> ConfigDict:
    """Returns the settings as a config to edit."""
    return ConfigDict(settings.to_dict())


def make_method(config: ConfigDict) -> Method:
    """Returns the method with the values of its section."""
    fields = config.method.to_dict()
    return METHODS[fields.pop("name")](**fields)


def sampler_for(
    settings: Settings, given: Mapping[str, Any], *, is_stored: bool = False, **call: bool
) -> Choice:
    """Returns `choose_sampler`'s choice for a model with these settings."""
    named = given.get("sampler")
    require(
        not (is_stored and (isinstance(named, SamplerSpec) or named in SAMPLERS)),
        "A run or an export holds no code, and so no sampler of yours. Name it when you generate.",
    )
    causal = settings.method.needs.causal
    require(
        causal in (None, settings.model.causal_decoder),
        f"{settings.method_name} needs model.causal_decoder={causal}.",
    )
    own = settings.sample.to_dict()
    choice = choose_sampler(settings.method, own, given, settings.model.causal_decoder, **call)
    longest = settings.data.max_target_len
    writes_on = settings.model.pretrained and choice.sampler.writes_on(settings.method)
    require(
        settings.method.needs.causal or writes_on or choice.options.get("min_length", 0) <= longest,
        f"min_length must be at most data.max_target_len, which is {longest}.",
    )
    return choice


def flatten(values: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value, in alphabetical order."""
    for name, value in sorted(values.items()):
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def override(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    """Sets dotted keys. Text from the command line is read as the type of the value it replaces."""
    current = dict(flatten(config))
    for key, value in changes.items():
        if key not in current:
            raise UserError(
                f"There is no config key {key} for {config.method.name}.{suggestion(key, current)}"
            )
        require(
            key != "method.name" or value == current[key],
            "Choose the method with a word after the config's name, "
            f"as in --config=FILE.py:{value}.",
        )
        config.update_from_flattened_dict({key: convert(key, value, type(current[key]))})
