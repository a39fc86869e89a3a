"""Finding a model's files, in a folder or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line

TOKENIZER_FILES = ["config.json", "tokenizer*.json", "vocab.*", "merges.txt"]
MODEL_FILES = ["config.json", "model*.safetensors"]


def fetch(name: str, patterns: list[str]) -> Path:
    """`name` is a folder, a Hub id, or a Hub id with `@REVISION`."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    import huggingface_hub.utils

    class BarIfSlow(huggingface_hub.utils.tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 3})

    repository, _, revision = name.partition("@")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision or None, allow_patterns=patterns, tqdm_class=BarIfSlow
            )
        )
    except Exception as error:  # Those of the HTTP client come through as they are.
        raise UserError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub: {first_line(error)}"
        ) from error
