"""The config as users edit it, an `ml_collections.ConfigDict`, and its way to and from `Settings`.

Nothing past this package and the config files sees a ConfigDict.
"""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.errors import UserError, require, require_choice, suggestion
from jaxdiff.methods import METHODS
from jaxdiff.sampling.options import SamplerOptions
from jaxdiff.sampling.token_choice import UNSHAPED, TokenChoice, asks_to_draw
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
from jaxdiff.utils.limits import check_limit

_INSTEAD = dict.fromkeys(
    ("min_length", "max_length"), " An insertion model's infill takes about how many tokens to add."
) | {"max_new_tokens": " A canvas takes max_length."}


def defaults(method_name: str) -> ConfigDict:
    """Every key that this method has."""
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
        sample=method.options(),
        eval=EvalSettings(),
    )
    return thaw(settings)


def from_words(words: str, method: str, others: Sequence[str] = ()) -> tuple[ConfigDict, bool]:
    """For config files: the defaults, and whether `words` ask for `small`.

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
    """Saved values, with the defaults of any keys that came later."""
    name = values["method"]["name"]
    METHODS.saved(name)
    config = defaults(name)
    override(config, dict(flatten(values)))
    return config


def freeze(config: ConfigDict) -> Settings:
    """The same values, typed. The method checks its own two sections."""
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
        sample=method.options(**values["sample"]),
        eval=EvalSettings(**values["eval"]),
    )


def thaw(settings: Settings) -> ConfigDict:
    """The inverse of `freeze`."""
    return ConfigDict(settings.to_dict())


def make_method(config: ConfigDict) -> Method:
    """The method with the values of its section."""
    fields = config.method.to_dict()
    return METHODS[fields.pop("name")](**fields)


def change_options(options: Any, changes: Mapping[str, Any], method_name: str) -> Any:
    """A sampler's options with `changes` from flags or keywords."""
    values = dataclasses.asdict(options)
    given = {}
    for name, value in changes.items():
        require(
            name in values,
            f"The option {name} does not apply to {method_name}, whose options are: "
            f"{', '.join(sorted(values))}.{_INSTEAD.get(name, '')}",
        )
        given[name] = convert(name, value, type(values[name]))
        if isinstance(given[name], int | float):
            check_limit(f"sample.{name}", given[name], called=name)
    return dataclasses.replace(options, **giving_way(type(options), values, given) | given)


def giving_way(options: Any, own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """New values for those of a model's or a preset's `own` options that would defeat the `given`.

    `options` is their class. A temperature and `greedy` each turn the other off.
    """
    changes = options.giving_way(own, given) if issubclass(options, SamplerOptions) else {}
    changes |= of_other_samplers(options, given.get("sampler", changes.get("sampler")))
    if not issubclass(options, TokenChoice):
        return changes
    if given.get("greedy"):
        return changes | UNSHAPED
    reshapes = any(changes.get(name, own[name]) != value for name, value in UNSHAPED.items())
    return changes | {"greedy": False} if reshapes or asks_to_draw(given) else changes


def of_other_samplers(options: Any, sampler: str | None) -> dict[str, Any]:
    """The defaults of the options that belong to other samplers than `sampler`, if it is given."""
    others = {}
    for field in dataclasses.fields(options):
        own = field.metadata.get("only_with", {}).get("sampler", sampler)
        if sampler and sampler not in (own if isinstance(own, tuple) else [own]):
            others[field.name] = field.default
    return others


def flatten(values: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value, in alphabetical order."""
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


def convert(name: str, value: Any, kind: type) -> Any:
    """`value` as a bool, an int, a float or a str, or else an error that uses `name`."""
    if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if (
        kind in (int, float)
        and isinstance(value, str | numbers.Real)
        and not isinstance(value, bool)
    ):
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}.")
