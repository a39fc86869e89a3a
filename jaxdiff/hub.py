"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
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
    repository, _, revision = name.partition("@")
    try:
        return _download(repository, revision or None, patterns)
    except Exception as error:  # Those of the HTTP client come through as they are.
        raise UserError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub: {first_line(error)}"
        ) from error


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Lists by the revision's name. `snapshot_download` lists by the commit it is told, which a mirror may lack."""
    import huggingface_hub.utils

    class BarIfSlow(huggingface_hub.utils.tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 3})

    files = []
    with contextlib.suppress(Exception):
        huggingface_hub.repo_info(repository, revision=revision)  # Offline, this fails at once, and a listing retries.
        listed = huggingface_hub.list_repo_files(repository, revision=revision)
        files = list(huggingface_hub.utils.filter_repo_objects(listed, allow_patterns=patterns))
    options: dict[str, Any] = {"revision": revision, "tqdm_class": BarIfSlow}
    if not files:  # This opens what the cache holds, or says what is wrong.
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=patterns, **options))
    for file in files:
        folder = Path(huggingface_hub.hf_hub_download(repository, file, **options)).parents[file.count("/")]
        options["revision"] = folder.name  # All from one commit, though the branch may move.
    return folder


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
