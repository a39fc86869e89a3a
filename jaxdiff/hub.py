"""A model's files, in a folder or on the Hugging Face Hub."""

import re
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line

TOKENIZER_FILES = ["config.json", "tokenizer*.json", "vocab.*", "merges.txt"]
EXPORT_MARKER = "jaxdiff.json"
MODEL_FILES = ["config.json", "model*.safetensors", EXPORT_MARKER]


def is_id(name: str) -> bool:
    """USER/NAME, perhaps with @REVISION."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", name))


def is_local(name: str) -> bool:
    return bool(name) and (Path(name).expanduser().exists() or ("/" in name and not is_id(name)))


def is_export(folder: Path) -> bool:
    return (folder / EXPORT_MARKER).is_file()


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


def push(folder: Path, files: list[str], repository: str) -> str:
    """Makes these files of the repository match the folder, and returns its address. A new one is private."""
    import huggingface_hub

    try:
        address = huggingface_hub.create_repo(repository, private=True, exist_ok=True)
        huggingface_hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=files, delete_patterns=files
        )
    except Exception as error:  # Those of the HTTP client come through as they are.
        raise UserError(
            f"The export is in {folder}, but could not be pushed to {repository}: {first_line(error)} "
            "Pushing needs a token that may write: see `hf auth login`."
        ) from error
    return str(address)
