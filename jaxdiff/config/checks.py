"""Refuses values that are out of range, that contradict each other, or that would do nothing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxdiff.config import flatten, sampler_for
from jaxdiff.data import locations
from jaxdiff.data.tokenizer import LEARNED
from jaxdiff.errors import UserError, require, require_choice
from jaxdiff.networks import NETWORKS
from jaxdiff.settings import BUDGETS, SIZE_KEYS, DataSettings, ModelSettings, Settings
from jaxdiff.utils.limits import check_limit

_POSITIVE = (
    "data.vocabulary_size",
    "train.batch_size",
    "train.learning_rate",
    "train.length_buckets",
    "train.noised_copies",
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
_CHOICES: dict[str, Any] = {
    "model.network": NETWORKS,
    "model.dtype": ("auto", "float32", "bfloat16"),
    "model.kernels": ("auto", "none", "head", "attention", "all"),
    "train.frozen_dtype": ("float32", "bfloat16"),
    "train.optimizer": ("adamw", "muon"),
    "eval.rouge_l": ("rouge-score", "coco"),
    "eval.language": ("auto", "english", "other"),
}
_OF_OVERLAP_SCORES = ("rouge_l", "meteor", "language", "group_by_source", "glge", "edits")


def check(settings: Settings) -> None:
    """Raises a UserError that names the first key at fault."""
    values = dict(flatten(settings.to_dict()))
    _check_numbers(values)
    for key, choices in _CHOICES.items():
        require_choice(key, values[key], choices)
    _check_data(settings.data)
    require(
        not settings.data.curriculum or settings.train.curriculum_steps,
        "Say for how many steps data.curriculum is read, with train.curriculum_steps.",
    )
    if hasattr(settings.method, "check"):
        settings.method.check(settings)
    _check_model(settings.model)
    sampler_for(settings, {})


def idle_keys(settings: Settings) -> dict[str, str]:
    """Returns the keys, other than the sampler's, that do nothing, each with what it would need."""
    idle = dict(getattr(settings.method, "idle_keys", {}))
    for name, section in (("method", settings.method), ("data", settings.data)):
        for field in dataclasses.fields(section):  # type: ignore[arg-type]
            for other, needed in field.metadata.get("only_with", {}).items():
                if getattr(section, other) != needed:
                    idle[f"{name}.{field.name}"] = f"with {name}.{other}={needed!r}"
    if hasattr(settings.method, "draft_masks") and not settings.model.causal_decoder:
        idle["method.draft_masks"] = "with model.causal_decoder=True"
    if not settings.data.curriculum:
        idle["train.curriculum_steps"] = "with a data.curriculum"
    if not settings.data.source:
        idle["data.teacher"] = "to a model with a data.source"
        idle["train.noised_copies"] = "to a model with a data.source, whose encoding they share"
    if settings.method.needs.causal:
        idle["train.noised_copies"] = "to a method that adds noise"
    if getattr(settings.method, "joint", False):
        idle["train.noised_copies"] = "to a model that encodes its source apart from the text"
    if not settings.train.lora_rank:
        idle["train.frozen_dtype"] = "with train.lora_rank above 0"
    data = settings.data
    if not (
        data.source and settings.method.needs.edits and settings.sample.sampler == "confidence"
    ):
        idle["eval.tune_threshold"] = "to edit with a data.source and sample.sampler=confidence"
    if (data.tokenizer or settings.model.pretrained or "bpe") not in LEARNED:
        idle["data.vocabulary_size"] = f"to a tokenizer that is learned: {' or '.join(LEARNED)}"
    if not data.window.words:
        for key in ("column", "around"):
            idle[f"data.window.{key}"] = "with data.window.words above 0"
    if data.source or not settings.method.needs.infills:
        idle["eval.infill"] = "to an insertion model without a data.source"
    if data.source:
        idle["eval.judge"] = "to a model without a data.source"
        if settings.method.needs.edits:
            idle["method.corrupt_probability"] = "to a model without a data.source"
    else:
        idle |= {f"eval.{key}": "to a model with a data.source" for key in _OF_OVERLAP_SCORES}
    return idle


def _check_numbers(values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if not isinstance(value, int | float):
            continue
        check_limit(key, value)
        if not key.startswith(("method.", "sample.")):
            is_automatic = (key, value) == ("train.validation_examples", -1)
            require(value >= 0 or is_automatic, f"{key} must not be negative.")
            require(value > 0 or key not in _POSITIVE, f"{key} must be above 0.")
            require(value < 1 or key not in _FRACTIONS, f"{key} must be below 1.")
    require(values["seed"] < 2**32, "seed must be below 2^32.")


def _check_data(data: DataSettings) -> None:
    if data.format:
        require_choice("data.format", data.format, locations.FORMATS)
    try:
        "a".encode(data.encoding)
    except (LookupError, ValueError) as error:
        raise UserError(
            f"data.encoding is {data.encoding!r}, which is no encoding. Try utf-16 or cp1252."
        ) from error
    require(data.target, "data.target must name a column.")
    for key in (*BUDGETS.values(), *BUDGETS):
        require(
            getattr(data, key) >= 3,
            f"data.{key} must be at least 3: it counts the start and end tokens.",
        )


def _check_model(model: ModelSettings) -> None:
    if model.kernels in ("attention", "all"):
        require(
            model.dtype != "float32", f"model.kernels={model.kernels} needs model.dtype=bfloat16."
        )
        require(
            model.width % (8 * model.heads or 1) == 0,
            "cuDNN attention needs heads whose width is a multiple of 8.",
        )
    if not model.pretrained:
        has_sizes = all(getattr(model, key) for key in SIZE_KEYS)
        require(
            has_sizes, "With no model.pretrained, set model.layers, model.width and model.heads."
        )
        require(
            model.width % (2 * model.heads) == 0,
            "model.width must be a multiple of twice model.heads.",
        )
