"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import fnmatch
import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line
from jaxdiff.utils.files import cache_folder, read_json, write_json

log = logging.getLogger(__name__)

EXPORT_MARKER = "jaxdiff.json"
TOKENIZER_FILES = ["config.json", "tokenizer*.json", "vocab.*", "merges.txt", "chat_template.jinja"]
CONFIG_FILES = ["config.json", EXPORT_MARKER]
SAFETENSORS = "model*.safetensors"
PICKLED_WEIGHTS = "pytorch_model*.bin"
MODEL_FILES = [*CONFIG_FILES, SAFETENSORS, PICKLED_WEIGHTS]

_PATIENCE_SECONDS = 10  # for the Hub's first answer
# A whole model has a file from each of these groups.
_ESSENTIALS = (["config.json"], [SAFETENSORS, PICKLED_WEIGHTS], ["tokenizer*.json", "vocab.*"])


def is_id(name: str) -> bool:
    """USER/NAME, perhaps with @REVISION."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", name))


def is_local(name: str) -> bool:
    """Whether `name` is a path: one that exists, or one that cannot be a Hub id."""
    if not name:
        return False
    return Path(name).expanduser().exists() or ("/" in name and not is_id(name))


def is_export(folder: Path) -> bool:
    """Whether jaxdiff exported a model to `folder`."""
    return (folder / EXPORT_MARKER).is_file()


def fetch(name: str, patterns: list[str]) -> Path:
    """A folder with the files of `name` that match `patterns`.

    `name` is a folder, a Hub id, or a Hub id with `@REVISION`. If the Hub fails, a whole cached
    copy serves.
    """
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    try:
        return _download(name, patterns)
    except Exception as error:  # Those of the HTTP client come through as they are.
        if folder := _cached(name, patterns):
            log.debug("%s is read from the cache: %s", name, first_line(error))
            return folder
        raise UserError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub: "
            f"{_reason(name, error)}"
        ) from error


@contextlib.contextmanager
def opened(name: str, patterns: list[str]) -> Iterator[Path]:
    """`fetch`, for a block whose messages are to name the model as the user did.

    They would otherwise name it by its place in the cache.
    """
    folder = fetch(name, patterns)
    try:
        yield folder
    except UserError as error:
        raise UserError(str(error).replace(str(folder), name)) from error


def _download(name: str, patterns: list[str]) -> Path:
    """Downloads the files that match, which it lists by the revision's name.

    `snapshot_download` lists by the commit it is told, which a mirror may lack.
    """
    import huggingface_hub.utils

    class BarIfSlow(huggingface_hub.utils.tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 3})

    repository, _, revision = name.partition("@")
    info = huggingface_hub.model_info(
        repository, revision=revision or None, timeout=_PATIENCE_SECONDS
    )
    listed = [file.rfilename for file in info.siblings or []]
    files = _wanted(listed, patterns)
    if not files:
        raise FileNotFoundError(f"it has none of {', '.join(patterns)}.")
    # The listing only helps a later fetch, and the folder may be read-only.
    with contextlib.suppress(OSError):
        write_json(_listing(name), listed)
    for file in files:
        path = huggingface_hub.hf_hub_download(
            repository, file, revision=revision or None, tqdm_class=BarIfSlow
        )
        folder = Path(path).parents[file.count("/")]
        revision = folder.name  # All from one commit, though the branch may move.
    return folder


def _wanted(files: list[str], patterns: list[str]) -> list[str]:
    """Weights come in one form, and as safetensors if there are any."""
    if fnmatch.filter(files, SAFETENSORS):
        patterns = [pattern for pattern in patterns if pattern != PICKLED_WEIGHTS]
    return [file for file in files if any(fnmatch.fnmatch(file, pattern) for pattern in patterns)]


def _listing(name: str) -> Path:
    """Where the names of a repository's files are kept.

    The Hub's own cache cannot tell what it lacks.
    """
    return cache_folder() / "hub" / f"{hashlib.sha256(name.encode()).hexdigest()[:24]}.json"


def _cached(name: str, patterns: list[str]) -> Path | None:
    import huggingface_hub

    repository, _, revision = name.partition("@")
    try:
        found = huggingface_hub.snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, local_files_only=True
        )
    except (OSError, ValueError):
        return None
    folder = Path(found)
    try:
        files = _wanted(read_json(_listing(name)), patterns)
        is_whole = all((folder / file).exists() for file in files)
    except (OSError, ValueError):  # Another program filled the cache.
        asked_for = [group for group in _ESSENTIALS if set(group) & set(patterns)]
        is_whole = all(any(any(folder.glob(pattern)) for pattern in group) for group in asked_for)
    return folder if is_whole else None


def _reason(name: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{name.partition('@')[0]}"
        return (
            f"it is gated. Accept its terms at {page}, "
            "and then run `hf auth login` or set HF_TOKEN."
        )
    if status == 401:
        return (
            "there is no such model, or it is private or gated. "
            "For those, run `hf auth login` or set HF_TOKEN."
        )
    if status == 429:
        return (
            "it is limiting requests (429), and the cache lacks some files. "
            "Try later, or after `hf auth login`."
        )
    return first_line(error)


def push(folder: Path, files: list[str], repository: str) -> str:
    """Makes these files of the repository match the folder, and returns its address.

    A new repository is private.
    """
    import huggingface_hub

    try:
        address = huggingface_hub.create_repo(repository, private=True, exist_ok=True)
        huggingface_hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, allow_patterns=files, delete_patterns=files
        )
    except Exception as error:  # Those of the HTTP client come through as they are.
        raise UserError(
            f"The export is in {folder}, but could not be pushed to {repository}: "
            f"{first_line(error)} Pushing needs a token that may write: see `hf auth login`."
        ) from error
    return str(address)
