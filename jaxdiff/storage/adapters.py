"""Presents a PEFT adapter and its base as one folder, which opens as any model does."""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxdiff.errors import require
from jaxdiff.utils import model_files

_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens"),
    *("layer_replication", "target_parameters", "trainable_token_indices"),
    *("arrow_config", "kasa_config"),
)
# The others, such as PiSSA, also change the base, and the adapter's file lacks that change.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_ADVICE = "Merge it with PEFT's merge_and_unload(), and open the model that you then save."


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the adapter's config, or refuses an adapter that cannot be merged here."""
    config = model_files.read_object(folder / model_files.ADAPTER_CONFIG)
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.append("init_lora_weights")
    kind = config.get("peft_type")
    require(kind == "LORA", f"{folder} has peft_type={kind}, and only LORA is supported.")
    settings = ", ".join(f"{key}={config[key]}" for key in unsupported)
    require(not settings, f"The adapter {folder} has {settings}, which is not supported. {_ADVICE}")
    base = config.get("base_model_name_or_path")
    require(
        base and isinstance(base, str),
        f"The adapter {folder} must name its base model in base_model_name_or_path.",
    )
    return config


@functools.cache
def linked_folder(base: Path, adapter: Path, files: tuple[Path, ...]) -> Path:
    """Returns a folder of links to `files` and to both models, which lasts as long as the process.

    Of two files with one name the later is linked. The weights are merged when they are read.
    """
    folder = Path(tempfile.mkdtemp(prefix="jaxdiff-adapter-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    links = {path.name: path for path in files}
    links |= {model_files.BASE_LINK: base, model_files.ADAPTER_LINK: adapter}
    for name, path in links.items():
        (folder / name).symlink_to(path)
    return folder
