"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import fnmatch
import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdiff.errors import UserError, first_line, require
from jaxdiff.storage import adapters
from jaxdiff.utils import model_files
from jaxdiff.utils.files import cache_folder, read_json, write_json
from jaxdiff.utils.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS

log = logging.getLogger(__name__)

EXPORT_MARKER = "jaxdiff.json"
# A tokenizer needs every file of one of these.
_VOCABULARIES = (
    *(["tokenizer.json"], ["vocab.json", "merges.txt"], ["vocab.txt"]),
    *(["spiece.model"], ["tokenizer.model"], ["sentencepiece.bpe.model"]),
)
TOKENIZER_FILES = [
    *("config.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    "chat_template.jinja",
    *(file for files in _VOCABULARIES for file in files),
]
CONFIG_FILES = ["config.json", EXPORT_MARKER]
SAFETENSORS = "model*.safetensors"
PICKLED_WEIGHTS = "pytorch_model*.bin"
# Of these a fetch takes only the files that are read.
_WEIGHT_FILES = [SAFETENSORS, PICKLED_WEIGHTS, *WEIGHTS, ADAPTER_CONFIG, *ADAPTER_WEIGHTS]
MODEL_FILES = [*CONFIG_FILES, model_files.MARKOV_HEAD, *_WEIGHT_FILES]

_PATIENCE_SECONDS = 10  # for the Hub's first answer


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


def has_tokenizer(folder: Path) -> bool:
    """Whether the folder has a whole vocabulary, in any of the forms that `transformers` reads."""
    return any(all((folder / file).is_file() for file in files) for files in _VOCABULARIES)


def fetch(name: str, patterns: list[str]) -> Path:
    """A folder with the files of `name` that match `patterns`.

    `name` is a folder, a Hub id, or a Hub id with `@REVISION`. If the Hub fails, a whole cached
    copy serves. For a PEFT adapter, the folder also has what it takes from its base model.
    """
    folder = _fetch(name, patterns)
    return _on_its_base(name, folder, patterns) if model_files.is_adapter(folder) else folder


def _on_its_base(name: str, adapter: Path, patterns: list[str]) -> Path:
    """The network is the base's. The tokenizer and generation config are the adapter's, if any."""
    with _named(adapter, name):
        config = adapters.read_config(adapter)
    base_name = config["base_model_name_or_path"]
    if is_local(base_name):
        require(
            Path(base_name).expanduser().is_dir(),
            f"{name} is an adapter for {base_name}, which is not a folder here. Set "
            f"base_model_name_or_path in its {ADAPTER_CONFIG} to that model's folder or Hub id.",
        )
    elif config.get("revision"):
        base_name += f"@{config['revision']}"
    try:
        base = _fetch(base_name, patterns).absolute()
    except UserError as error:
        raise UserError(f"{name} is an adapter, and its base model {error}") from error
    require(
        not model_files.is_adapter(base),
        f"The base model of {name}, {base_name}, is an adapter too.",
    )
    adapter = adapter.absolute()
    own = [file for file in [*TOKENIZER_FILES, "generation_config.json"] if file != "config.json"]
    inherited = ["generation_config.json"] if has_tokenizer(adapter) else own
    files = [base / file for file in ["config.json", *inherited]] + [adapter / x for x in own]
    return adapters.linked_folder(base, adapter, tuple(filter(Path.is_file, files)))


def _fetch(name: str, patterns: list[str]) -> Path:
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
    with _named(folder, name):
        yield folder


@contextlib.contextmanager
def _named(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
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

    def download(file: str, revision: str) -> Path:
        path = huggingface_hub.hf_hub_download(
            repository, file, revision=revision or None, tqdm_class=BarIfSlow
        )
        return Path(path).parents[file.count("/")]

    folder = download(files[0], revision)
    commit = folder.name  # All from one commit, though the branch may move.
    for file in files[1:]:
        download(file, commit)
    with _named(folder, name):
        shards = _shards(folder, files)
    for shard in shards:
        download(shard, commit)
    return folder


def _wanted(files: list[str], patterns: list[str]) -> list[str]:
    """Returns the files to fetch, but for shards, which only their index can name."""
    weights = [name for name in WEIGHTS if name in files][:1]
    if ADAPTER_CONFIG in files and not weights:  # Its tensors may change the network's spec.
        weights = [ADAPTER_CONFIG, *[name for name in ADAPTER_WEIGHTS if name in files][:1]]
    elif not _matches(WEIGHTS[0], patterns):
        weights = []
    others = [file for file in files if not _matches(file, _WEIGHT_FILES)]
    return [file for file in others if _matches(file, patterns)] + weights


def _matches(file: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(file, pattern) for pattern in patterns)


def _shards(folder: Path, files: list[str]) -> list[str]:
    """Returns the files that any index among `files` names."""
    indexes = [folder / file for file in files if model_files.is_index(folder / file)]
    return sorted({shard for path in indexes for shard in model_files.read_index(path).values()})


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
    except (OSError, ValueError) as error:
        # An IncompleteSnapshotError has it, and may lack only weights of another format.
        found = getattr(error, "snapshot_path", "")
    if not found:
        return None
    folder = Path(found)
    try:
        listed = read_json(_listing(name))
    except (OSError, ValueError):  # Another program filled the cache.
        listed = [path.name for path in folder.iterdir()]
        if not _has_essentials(folder, patterns):
            return None
    files = _wanted(listed, patterns)
    try:
        needed = [*files, *_shards(folder, files)]
    except UserError:  # The index itself is missing or damaged.
        return None
    return folder if files and all((folder / file).exists() for file in needed) else None


def _has_essentials(folder: Path, patterns: list[str]) -> bool:
    """Whether the folder has a config, weights and a tokenizer, as far as they are asked for."""
    if model_files.is_adapter(folder):
        return bool(model_files.find(folder, ADAPTER_WEIGHTS))
    found = {
        "config.json": (folder / "config.json").is_file(),
        "model.safetensors": model_files.find(folder),
        "tokenizer.json": has_tokenizer(folder),
    }
    return all(is_there for file, is_there in found.items() if _matches(file, patterns))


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
