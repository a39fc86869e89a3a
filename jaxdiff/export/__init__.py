"""A model as a Hugging Face folder.

It holds what it takes to generate, with no optimiser state and no row of the data.
"""

import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import safetensors.numpy

from jaxdiff import networks
from jaxdiff.data.locations import is_file
from jaxdiff.export import card, hugging_face
from jaxdiff.networks import pretrained
from jaxdiff.settings import EvalSettings
from jaxdiff.storage import hub, weights, workdir
from jaxdiff.storage.migrate import migrate
from jaxdiff.storage.ownership import EXPORT_FILES, Claimed
from jaxdiff.storage.workdir import HELD_OUT_OF, ModelMetadata
from jaxdiff.types import Params
from jaxdiff.utils.files import read_json, write_json, write_text

MARKER = hub.EXPORT_MARKER
FILES = list(EXPORT_FILES)


def write(
    folder: Claimed,
    metadata: ModelMetadata,
    params: Params,
    step: int,
    results: Mapping[str, Any] | None,
) -> None:
    """Writes an export in `folder`, where files that are not an export's own stay.

    The marker comes last, so a partial export never opens.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as staging:
        _write(Path(staging), metadata, params, step, results)
        (Path(staging) / MARKER).replace(folder / f"{MARKER}.partial")
        for name in reversed(FILES):
            (folder / name).unlink(missing_ok=True)
            if (Path(staging) / name).exists():
                (folder / name).parent.mkdir(exist_ok=True)
                (Path(staging) / name).replace(folder / name)
        (folder / f"{MARKER}.partial").replace(folder / MARKER)


def read(folder: Path) -> tuple[ModelMetadata, Params, int, dict[str, Any] | None]:
    """An export's metadata, its weights, their training step, and their results if it has any."""
    metadata = read_metadata(folder)
    with workdir.opening(folder):
        model = read_json(folder / MARKER)
        params = weights.read_hugging_face(folder, metadata.network_spec)
        return metadata, params, model["step"], model["results"]


def read_metadata(folder: Path) -> ModelMetadata:
    """Without the weights."""
    with workdir.opening(folder):
        model = read_json(folder / MARKER)
        return workdir.describe(folder, *migrate(model, model["settings"]))


def _write(
    folder: Path,
    metadata: ModelMetadata,
    params: Params,
    step: int,
    results: Mapping[str, Any] | None,
) -> None:
    settings = _without_paths(metadata.settings.to_dict())
    results = results and _results_without_paths(results)
    model = workdir.summary(metadata) | {"step": step}
    write_json(folder / MARKER, model | {"settings": settings, "results": results})
    write_text(folder / "README.md", card.model_card(metadata, settings, step, results))
    hugging_face.write_tokenizer(folder, metadata)
    if any(name in metadata.settings.sample.get("drafts", "") for name in ("auto", "phrases")):
        workdir.write_phrases(folder, metadata.task)
    tensors = {name: np.asarray(array, np.float32) for name, array in params.items()}
    spec = metadata.network_spec
    if hugging_face.can_run(metadata):
        tensors = spec.write_hugging_face(pretrained.with_hugging_face_names(tensors))
        hugging_face.write_configs(folder, metadata)
    else:  # transformers refuses a type that it does not know, which is the right outcome.
        write_json(
            folder / "config.json",
            {"model_type": pretrained.OWN_TYPE} | networks.spec_to_json(spec),
        )
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(contiguous, {"format": "pt"}))


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """An export is for other people and other machines."""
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


def _results_without_paths(results: Mapping[str, Any]) -> dict[str, Any]:
    # An evaluation may have had another judge than the run's, which its scorers' names give.
    length_scorer = results["scorers"].get("mean_length", "")
    judge = length_scorer.removeprefix("in ").removesuffix("'s tokens")
    scorers = {
        name: scorer.replace(judge, _model_name(judge))
        for name, scorer in results["scorers"].items()
    }
    return {**results, "data": _file_name(results["data"]), "scorers": scorers}


def _model_name(name: str) -> str:
    return PurePath(name).name if hub.is_local(name) else name


def _file_name(location: str) -> str:
    prefix = HELD_OUT_OF if location.startswith(HELD_OUT_OF) else ""
    return prefix + PurePath(location).name if is_file(location.removeprefix(prefix)) else location
