"""The config's keys and defaults, config files, overrides and checks. docs/configuration.md explains each key."""

import dataclasses
import importlib
import logging
import math
import numbers
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.data import examples, locations
from jaxdiff.errors import UserError, require, require_choice, suggestion
from jaxdiff.evaluation.words import LANGUAGES
from jaxdiff.methods import METHODS
from jaxdiff.types import Method
from jaxdiff.utils.limits import check_limit

log = logging.getLogger(__name__)

_POSITIVE = (
    "data.vocabulary_size",
    "train.batch_size",
    "train.learning_rate",
    "train.length_buckets",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "eval.batch_size",
)
_FRACTIONS = (
    "model.dropout",
    "model.attention_dropout",
    "train.warmup_fraction",
    "train.final_rate_fraction",
    "train.ema_decay",
)
_CHOICES = {
    "model.network": ("bart", "gpt2", "rotary"),
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.kernels": ("auto", "none", "head", "attention", "all"),
    "train.optimizer": ("adamw", "muon"),
    "eval.rouge_l": ("rouge-score", "coco"),
    "eval.language": LANGUAGES,
}


def defaults(method: str) -> ConfigDict:
    """A workdir that lacks a key gets its default, so a new key's default must keep the old behaviour."""
    require_choice("The method", method, METHODS)
    settings: Any = METHODS[method]()
    return ConfigDict(
        {
            "seed": 0,
            "preset": "",
            "data": {
                "train": "",
                "eval": "",
                "test": "",
                "source": "{source}",
                "target": "{target}",
                "encoding": "utf-8",
                "format": "",
                "max_source_len": 512,
                "max_target_len": 128,
                "split_documents": True,
                "tokenizer": "",
                "vocabulary_size": 8192,
                "window": {"words": 0, "column": "", "around": ""},
            },
            "model": {
                "pretrained": "",
                "network": "bart",
                "layers": 0,
                "width": 0,
                "heads": 0,
                "encode_source_once": False,
                "neighbour_embeddings": False,
                "source_positions": False,
                "causal_decoder": settings.needs.causal is not False,
                "dropout": 0.1,
                "attention_dropout": 0.1,
                "dtype": "auto",
                "kernels": "auto",
            },
            "mesh": {"fsdp": 1},
            "method": {"name": method, **dataclasses.asdict(settings)},
            "train": {
                "steps": 10_000,
                "batch_size": 512,
                "microbatch_size": 0,
                "length_buckets": 4,
                "optimizer": "adamw",
                "learning_rate": 5e-5,
                "warmup_fraction": 0.1,
                "final_rate_fraction": 0.0,
                "weight_decay": 0.001,
                "clip_norm": 1.0,
                "freeze_embeddings": False,
                "lora_rank": 0,
                "ema_decay": 0.0,
                "rematerialize": False,
                "validation_examples": -1,
                "log_every": 50,
                "checkpoint_every": 1000,
                "keep_checkpoints": 2,
            },
            "sample": dataclasses.asdict(settings.options()),
            "eval": {
                "max_examples": 0,
                "batch_size": 16,
                "replays": 4,
                "rouge_l": "rouge-score",
                "meteor": False,
                "language": "auto",
                "group_by_source": False,
                "glge": False,
                "judge": "openai-community/gpt2",
            },
        }
    )


def from_words(words: str, method: str) -> tuple[ConfigDict, bool]:
    """For config files: the defaults for the method in `words`, or else for `method`, and whether `small` is there."""
    given = [word.strip() for word in words.split(",") if word.strip()]
    for word in given:
        require_choice("A word after the colon in --config", word, [*METHODS, "small"])
    methods = [word for word in given if word in METHODS] or [method]
    require(len(methods) == 1, f"--config names several methods: {', '.join(methods)}.")
    return defaults(methods[0]), "small" in given


def load_file(argument: str) -> tuple[ConfigDict, str]:
    """The config for `FILE[:WORDS]`, and a name for its run."""
    path, words = _locate(argument)
    require(path.suffix == ".py", f"{path} is not a Python file. --config takes one that defines get_config(words).")
    namespace = runpy.run_path(str(path))
    require("get_config" in namespace, f"{path} must define get_config(words).")
    return namespace["get_config"](words), "-".join([path.stem, *sorted(words.replace(",", " ").split())])


def is_shipped(argument: str) -> bool:
    """Whether `FILE[:WORDS]` is a preset of this release, in the package or in a checkout of it."""
    path, _ = _locate(argument)
    shipped = _shipped_files().get(f"configs/{path.name}")
    return shipped is not None and path.parent.resolve().name == "configs" and path.read_bytes() == shipped.read_bytes()


def _locate(argument: str) -> tuple[Path, str]:
    name, colon, words = argument.partition(".py:")
    path = Path(name + ".py" if colon else name)
    if path.is_file():
        return path, words
    shipped = _shipped_files()
    require(path.as_posix() in shipped, f"{path} does not exist. The shipped configs are: {', '.join(shipped)}.")
    return shipped[path.as_posix()], words


def _shipped_files() -> dict[str, Path]:
    package = importlib.import_module("jaxdiff.configs")
    return {f"configs/{name}.py": Path(package.__path__[0], f"{name}.py") for name in package.NAMES}


def flatten(values: Mapping[str, Any] | ConfigDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping | ConfigDict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def override(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    """A value may be text from the command line, which is read as the type of the one that it replaces."""
    current = dict(flatten(config))
    for key, value in changes.items():
        if key not in current:
            raise UserError(f"There is no config key {key} for {config.method.name}.{suggestion(key, current)}")
        require(
            key != "method.name" or value == current[key],
            f"Choose the method with a word after the config's name, as in --config=FILE.py:{value}.",
        )
        config.update_from_flattened_dict({key: convert(key, value, type(current[key]))})


def override_by_user(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    """A change also clears a setting of the config's own that would defeat it.

    Its test set would be scored in place of a new data.eval, and its greedy choice would refuse a temperature.
    """
    cleared = dict(flatten(_of_other_samplers(config, changes.get("sample.sampler")), "sample."))
    if "data.eval" in changes:
        cleared["data.test"] = ""
    if "greedy" in config.sample and changes.keys() & {"sample.temperature", "sample.top_k", "sample.top_p"}:
        cleared["sample.greedy"] = False
    override(config, {**cleared, **changes})
    if changes.get("data.source") == "" and "sample.greedy" not in changes:
        _draw_samples(config)


def _draw_samples(config: ConfigDict) -> None:
    """With no source to tell them apart, greedy samples would all be the same."""
    if "greedy" in config.sample and "greedy" not in _of_other_samplers(config, config.sample.get("sampler")):
        config.sample.greedy = False


def _of_other_samplers(config: ConfigDict, sampler: str | None) -> dict[str, Any]:
    """The defaults of the options that belong to another sampler than the one chosen, if one is."""
    fields = dataclasses.fields(METHODS[config.method.name]().options()) if sampler else ()
    return {field.name: field.default for field in fields if field.metadata.get("sampler", sampler) != sampler}


def convert(name: str, value: Any, kind: type) -> Any:
    if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if kind is str and isinstance(value, str | Path):
        return str(value)
    if kind in (int, float) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
    raise UserError(f"{name} must be {wanted}, not {value!r}.")


def from_dict(values: Mapping[str, Any]) -> ConfigDict:
    config = defaults(values["method"]["name"])
    override(config, dict(flatten(values)))
    return config


def make_method(config: ConfigDict) -> Method:
    settings = config.method.to_dict()
    return METHODS[settings.pop("name")](**settings)


def make_options(config: ConfigDict, changes: Mapping[str, Any]) -> Any:
    """The sampler's options: the config's, then `changes`."""
    options = config.sample.to_dict() | _of_other_samplers(config, changes.get("sampler"))
    for name, value in changes.items():
        require(
            name in options,
            f"The option {name} does not apply to {config.method.name}, whose options are: {', '.join(options)}.",
        )
        options[name] = convert(name, value, type(options[name]))
    for name, value in options.items():
        if isinstance(value, int | float):
            check_limit(f"sample.{name}", value, called=name if name in changes else "")
    return make_method(config).options(**options)


def finalize(unchecked: ConfigDict, needs_data: bool = True) -> ConfigDict:
    """A checked copy, with the values that follow from others filled in."""
    config = from_dict(unchecked.to_dict())
    check(config)
    require(config.data.train or not needs_data, "Name the training data with --config.data.train=FILE.")
    require(
        not (config.model.attention_dropout and config.model.kernels in ("attention", "all")),
        "cuDNN attention has no dropout: set model.attention_dropout=0, or model.kernels=auto.",
    )
    data = config.data
    for split in ("train", "eval", "test"):
        if needs_data and data[split]:
            data[split] = locations.settled(data[split], split)
    if data.source == "{source}" and examples.is_plain_text(data.train, examples.Reading.of(data)):
        data.source = ""
        _draw_samples(config)
    if config.train.lora_rank and not config.model.pretrained:  # No error, since a preset may have set it.
        log.warning("There is no model.pretrained to adapt, so train.lora_rank is set to 0.")
        config.train.lora_rank = 0
    data.tokenizer = data.tokenizer or config.model.pretrained or "bpe"
    return config


def check(config: ConfigDict) -> None:
    values = dict(flatten(config))
    for key, value in values.items():
        if isinstance(value, int | float):
            check_limit(key, value)
        if isinstance(value, int | float) and not key.startswith(("method.", "sample.")):
            require(value >= 0 or (key, value) == ("train.validation_examples", -1), f"{key} must not be negative.")
            require(value > 0 or key not in _POSITIVE, f"{key} must be above 0.")
            require(value < 1 or key not in _FRACTIONS, f"{key} must be below 1.")
    for key, choices in _CHOICES.items():
        require_choice(key, values[key], choices)
    _check_reading(config.data)
    require(config.seed < 2**32, "seed must be below 2^32.")
    require(config.data.target, "data.target must name a column.")
    for key in ("data.max_source_len", "data.max_target_len"):
        require(values[key] >= 3, f"{key} must be at least 3: it counts the start and end tokens.")

    model, needs = config.model, make_method(config).needs
    causal = needs.causal
    make_options(config, {})
    require(causal in (None, model.causal_decoder), f"{config.method.name} needs model.causal_decoder={causal}.")
    if model.network != "rotary":
        for key in ("encode_source_once", "neighbour_embeddings", "source_positions"):
            require(not model[key], f"model.{key} applies only to model.network=rotary.")
    if model.kernels in ("attention", "all"):
        require(model.dtype != "float32", f"model.kernels={model.kernels} needs model.dtype=bfloat16.")
        require(
            model.width % (8 * model.heads or 1) == 0, "cuDNN attention needs heads whose width is a multiple of 8."
        )
    if not model.pretrained:
        sizes = model.layers, model.width, model.heads
        require(all(sizes), "With no model.pretrained, set model.layers, model.width and model.heads.")
        require(model.width % (2 * model.heads) == 0, "model.width must be a multiple of twice model.heads.")


def _check_reading(data: ConfigDict) -> None:
    if data.format:
        require_choice("data.format", data.format, locations.FORMATS)
    try:
        "a".encode(data.encoding)
    except (LookupError, ValueError) as error:
        raise UserError(f"data.encoding is {data.encoding!r}, which is no encoding. Try utf-16 or cp1252.") from error
