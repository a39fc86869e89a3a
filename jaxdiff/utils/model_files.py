"""Which files of a Hugging Face folder hold its model, for fetching and for reading."""

import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxdiff.errors import require
from jaxdiff.utils.files import read_json
from jaxdiff.utils.limits import MAX_MODEL_JSON_BYTES

# As in `transformers`, the first of these that a folder has is read, and no other.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MARKOV_HEAD = "markov_head.safetensors"  # of an export: `transformers` has no place for it
# The links in a folder that stands for an adapter on its base.
BASE_LINK = ".jaxdiff-base"
ADAPTER_LINK = ".jaxdiff-adapter"


def read_object(path: Path) -> dict[str, Any]:
    """Returns the JSON object in one of a model's files."""
    require(path.is_file(), f"{path.parent} has no {path.name}.")
    require(
        path.stat().st_size <= MAX_MODEL_JSON_BYTES,
        f"{path} is larger than the limit of {MAX_MODEL_JSON_BYTES:,} bytes.",
    )
    found = read_json(path)
    require(isinstance(found, dict), f"{path} must hold a JSON object, not {reprlib.repr(found)}.")
    return found


def find(folder: Path, names: Iterable[str] = WEIGHTS) -> Path | None:
    """Returns the first of these files that the folder has."""
    return next((folder / name for name in names if (folder / name).is_file()), None)


def is_adapter(folder: Path) -> bool:
    """Returns whether the folder holds a PEFT adapter, and no whole model beside it."""
    return (folder / ADAPTER_CONFIG).is_file() and not find(folder)


def is_index(path: Path) -> bool:
    """Returns whether the file lists shards."""
    return path.name in WEIGHTS and path.suffix == ".json"


def read_index(path: Path) -> dict[str, str]:
    """Returns the name of each tensor's shard, which is a file in the index's own folder."""
    index: Any = read_object(path).get("weight_map")
    require(index and isinstance(index, dict), f"{path} has no weight_map.")
    for name, shard in index.items():
        # The name is checked and not its target, since the Hub's cache is made of links.
        require(
            isinstance(shard, str) and re.fullmatch(r"\w[\w. +-]{0,200}", shard),
            f"{path} puts {name} in {shard!r}, which is not the name of a file in its own folder.",
        )
    return index
