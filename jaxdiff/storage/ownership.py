"""The one owner of writing. Every mode asks it before it writes a file or into a folder."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NewType

from jaxdiff.data import locations
from jaxdiff.distributed import hosts
from jaxdiff.errors import UserError, require
from jaxdiff.settings import Settings
from jaxdiff.storage import hub
from jaxdiff.utils import swap
from jaxdiff.utils.files import is_stream, journal_name, partial_name, read_json
from jaxdiff.utils.model_files import MARKOV_HEAD

# Whatever writes takes this type, so that the type checker finds a mode that did not ask.
Claimed = NewType("Claimed", Path)

HELD_OUT = "held_out.jsonl"
TEACHER_OUTPUTS = "teacher_outputs.jsonl"
PHRASES = "phrases.json"
TRAINED_ROWS = "trained_rows.npy"  # their hashes
EXPORT_KEY = ".export-key"  # by which a run knows its exports
METRICS = "metrics.jsonl"
VALIDATION = "validation.jsonl"
TIMING = "timing.json"  # apart from results.json, which is the same each time
RESULTS = ("results.json", "predictions.jsonl", "report.html", TIMING)
WORKDIR_FILES = (
    *("model.json", "config.json", "tokenizer.json", "checkpoints"),
    *(METRICS, VALIDATION, HELD_OUT, TEACHER_OUTPUTS, PHRASES, TRAINED_ROWS, EXPORT_KEY),
)
EXPORT_FILES = (
    *("README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    *("chat_template.jinja", MARKOV_HEAD),
    *("generation_config.json", "custom_generate/generate.py", PHRASES, hub.EXPORT_MARKER),
)
# Marks a folder of results while they are being made. Afterwards results.json does.
UNSCORED = ".jaxdiff-unscored"


class Owner:
    """Knows what a command reads, and which folders jaxdiff made."""

    def __init__(self, reads: Iterable[Path] = (), model: Path | None = None) -> None:
        self._model = model
        self._reads = {_identity(path): path for path in reads if path.exists()}

    @classmethod
    def of(
        cls, settings: Settings, model: Path | None = None, inputs: Iterable[str | None] = ()
    ) -> "Owner":
        """For a command with these settings, and on the trained `model` in that folder if any."""
        own = settings.data
        data = [own.train, own.eval, own.test, own.curriculum, *filter(None, inputs)]
        reads = [path for location in data for path in locations.everything_read(location)]
        models = (settings.model.pretrained, settings.data.tokenizer, settings.eval.judge)
        for name in filter(None, models):
            # A trained model no longer reads the export that it began from.
            if not (model and hub.is_export(Path(name))):
                patterns = hub.MODEL_FILES + hub.TOKENIZER_FILES
                reads += [path for each in patterns for path in Path(name).expanduser().glob(each)]
        if model and hub.is_export(model):
            reads += [model / name for name in EXPORT_FILES]
        return cls(reads, model)

    def file(self, path: Path) -> Claimed:
        """For a file that the user names. It may replace another, unless that is precious."""
        if is_stream(path):
            return Claimed(path)
        require(not path.is_dir(), f"--output must be a file, and {path} is a folder.")
        self._refuse_reads([path])
        _refuse_part_of_a_model(path)
        _refuse_inside_an_export(path)
        return Claimed(path)

    def workdir(self, folder: Path) -> Claimed:
        """For a run. Files there that have a run's names must be those of a jaxdiff run."""
        names = (*WORKDIR_FILES, *RESULTS)
        return self._folder(folder, names, is_workdir(folder), "run", "--workdir")

    def export(self, folder: Path) -> Claimed:
        """For an export. The folder may hold an earlier one, even one that was interrupted."""
        marker = folder / hub.EXPORT_MARKER
        is_ours = marker.exists() or partial_name(marker).exists()
        names = [name for name in EXPORT_FILES if not swap.is_pending(folder / name)]
        return self._folder(folder, names, is_ours, "export", "folder")

    def results(self, folder: Path) -> Claimed:
        """A workdir takes the scores of its own weights and of no others, and an export none."""
        if is_workdir(folder) or hub.is_export(folder):
            require(
                self._model and self._model.samefile(folder),
                f"{folder} holds another model, which these scores are not of. "
                "Choose another --output.",
            )
            is_ours = True
        else:
            is_ours = (folder / UNSCORED).exists() or _has_key(folder / "results.json", "scorers")
        _refuse_inside_an_export(folder)
        return self._folder(folder, RESULTS, is_ours, "results", "--output")

    def report(self, folder: Path, name: str, key: str) -> Claimed:
        """For a JSON report in `folder`, such as a plan. Ours are known by holding `key`."""
        return self._folder(folder, [name], _has_key(folder / name, key), "report", "--workdir")

    def _folder(
        self, folder: Path, names: Sequence[str], is_ours: bool, kind: str, flag: str
    ) -> Claimed:
        require(
            folder.is_dir() or not folder.exists(), f"{folder} is a file, and must be a folder."
        )
        self._refuse_reads(folder / name for name in names)
        _refuse_part_of_a_model(folder)
        # The other hosts could see the first one's files before the file that marks them as ours.
        if hosts.is_writer() and not is_ours:
            found = ", ".join(name for name in names if os.path.lexists(folder / name))
            require(
                not found, f"{folder} holds {found}, but no jaxdiff {kind}. Choose another {flag}."
            )
        return Claimed(folder)

    def _refuse_reads(self, paths: Iterable[Path]) -> None:
        for path in paths:
            for written in (path, partial_name(path), journal_name(path)):
                if written.exists() and (read := self._reads.get(_identity(written))):
                    raise UserError(
                        f"Writing {path} would overwrite {read}, which is an input. "
                        "Choose another place for the output."
                    )


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name and link of a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _refuse_part_of_a_model(path: Path) -> None:
    for spelling in (path.absolute(), Path(os.path.realpath(path))):
        for part in (spelling, *spelling.parents):
            folder = part.parent
            require(
                not _is_part_of_a_model(part),
                f"Writing {path} would overwrite part of the model or the results in {folder}. "
                "Choose another place for the output.",
            )


def _refuse_inside_an_export(path: Path) -> None:
    """An export is made to be shared, and outputs hold rows of data."""
    real = Path(os.path.realpath(path))
    for folder in (real, *real.parents):
        if _has_key(folder / "model.json", "data_digest"):
            return
        require(
            not hub.is_export(folder),
            f"Writing {path} would put rows of data in the export {folder}. "
            "Choose an --output outside it.",
        )


def _is_part_of_a_model(path: Path) -> bool:
    """Whether a workdir, an export or a folder of results keeps something under this name."""
    folder = path.parent
    if path.name in (*WORKDIR_FILES, *RESULTS) and _has_key(folder / "model.json", "data_digest"):
        return True
    if path.name in EXPORT_FILES and hub.is_export(folder):
        return True
    return path.name in RESULTS and _has_key(folder / "results.json", "scorers")


def is_workdir(folder: Path) -> bool:
    """Returns whether a jaxdiff run is kept in `folder`."""
    marker = folder / "model.json"
    if marker.is_file() and (folder / "checkpoints").is_dir():
        read_json(marker)  # Names the file if it is damaged.
    return _has_key(marker, "data_digest")


def _has_key(path: Path, key: str) -> bool:
    try:
        content = read_json(path) if path.is_file() else None
    except UserError:
        return False
    return isinstance(content, dict) and key in content
