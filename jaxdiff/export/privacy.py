"""What an export leaves out: local paths, and what was counted from the training text."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from jaxdiff.data.locations import is_file
from jaxdiff.methods import METHODS
from jaxdiff.settings import EvalSettings
from jaxdiff.storage import hub
from jaxdiff.storage.workdir import HELD_OUT_OF, ModelMetadata

_HASH_OF_ROWS = re.compile(r"-[0-9a-f]{24}(?=\.jsonl$)|^[0-9a-f]{24}-")  # in the cache's names


def public_metadata(metadata: ModelMetadata) -> ModelMetadata:
    """Returns it without the phrases, the hash and the lengths of the training rows.

    The targets' mean and greatest length stay for a method that may generate by them.
    """
    settings = metadata.settings
    task = dataclasses.replace(metadata.task, phrases=b"")
    if settings.method_name in METHODS.built_in and not settings.method.needs.infills:
        task = dataclasses.replace(task, longest_target=task.room, mean_target=float(task.room))
    return metadata._replace(task=task, data_digest="", cuts=())


def public_settings(metadata: ModelMetadata) -> dict[str, Any]:
    """Returns the settings for other people and other machines."""
    settings = without_phrases(metadata.settings.to_dict())
    data = settings["data"]
    model = settings["model"]
    scoring = settings["eval"]
    data |= {key: _file_name(data[key]) for key in ("train", "curriculum")}
    data |= {split: "" for split in ("eval", "test") if is_file(data[split])}
    for section, key in ((data, "tokenizer"), (data, "teacher"), (model, "pretrained")):
        section[key] = _model_name(section[key])
    if hub.is_local(scoring["judge"]):
        scoring["judge"] = EvalSettings.judge
    return settings


def without_phrases(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns saved settings that draft from their other sources, and so write the same text."""
    sample = dict(settings["sample"])
    if "phrases" in sample.get("drafts", ""):
        others = [name for name in sample["drafts"].split(",") if name.strip() != "phrases"]
        sample["drafts"] = ",".join(others) or "auto"
    return {**settings, "sample": sample}


def public_results(results: Mapping[str, Any], had_phrases: bool) -> dict[str, Any]:
    """Returns the scores without paths, and without passes that were saved by phrases."""
    # An evaluation may have had another judge than the run's, which its scorers' names give.
    length_scorer = results["scorers"].get("mean_length", "")
    judge = length_scorer.removeprefix("in ").removesuffix("'s tokens")
    scorers = {
        name: scorer.replace(judge, _model_name(judge))
        for name, scorer in results["scorers"].items()
    }
    public = {**results, "data": _file_name(results["data"]), "scorers": scorers}
    sample = results["sample"]
    may_draft = re.search("auto|phrases", sample.get("drafts", ""))
    if had_phrases and may_draft and sample.get("sampler") == "verified":
        public["intervals"] = dict(results.get("intervals", {}))
        for section in (public, scorers, public["intervals"]):
            for name in ("passes", "tokens_per_pass"):
                section.pop(name, None)
    return public


def _model_name(name: str) -> str:
    return PurePath(name).name if hub.is_local(name) else name


def _file_name(location: str) -> str:
    prefix = HELD_OUT_OF if location.startswith(HELD_OUT_OF) else ""
    path = location.removeprefix(prefix)
    return prefix + _HASH_OF_ROWS.sub("", PurePath(path).name) if is_file(path) else location
