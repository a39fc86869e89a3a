"""A model as a Hugging Face folder.

It holds what it takes to generate, with no optimiser state, and no row or phrase of the data. An
`edit` model's table has single words, each of which many rows needed.
"""

import hashlib
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jaxdiff import networks
from jaxdiff.errors import require
from jaxdiff.export import card, hugging_face, lineage, privacy
from jaxdiff.networks import pretrained
from jaxdiff.storage import hub, weights, workdir
from jaxdiff.storage.migrate import migrate
from jaxdiff.storage.ownership import EXPORT_FILES, PHRASES, Claimed
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import Params
from jaxdiff.utils import model_files, swap
from jaxdiff.utils.files import atomic, partial_name, read_json, write_json, write_text

log = logging.getLogger(__name__)

MARKER = hub.EXPORT_MARKER
CARD = "README.md"
WEIGHTS = "model.safetensors"
# With phrases.json, which older exports have: writing or pushing over one removes it.
FILES = list(EXPORT_FILES)


def write(
    folder: Claimed,
    metadata: ModelMetadata,
    params: Params,
    step: int,
    results: Mapping[str, Any] | None,
    source: Path | None = None,
) -> None:
    """Writes an export in `folder`, of the model that was loaded from `source`.

    It replaces an export of the same run or the same weights, at one instant, and refuses any
    other. An edited card stays, and so do files that are not an export's own.
    """
    markov_head = pretrained.of_markov_head(params)
    content = _serialized(metadata, {name: params[name] for name in params.keys() - markov_head})
    edited_card = None
    if hub.is_export(folder):
        exported = read_metadata(folder)
        require(
            (source and source.resolve() == folder.resolve())
            or lineage.is_same_run(folder, exported, source, metadata)
            or _holds(folder / WEIGHTS, content),
            f"{folder} holds another model, which this export would replace. "
            "Choose another folder, or delete that one.",
        )
        edited_card = _edited_card(folder, exported)
    results = results and privacy.public_results(results, bool(metadata.task.phrases))
    public = privacy.public_metadata(metadata)
    settings = privacy.public_settings(public)
    text = card.model_card(public, settings, step, results)
    model = workdir.summary(public) | {"step": step, "settings": settings, "results": results}
    model |= {"run": lineage.mark(source, metadata, create=True), "card": _digest(text)}

    with swap.replacing(folder, FILES) as new:
        write_json(new / MARKER, model)
        write_text(new / CARD, text)
        if edited_card is not None:
            with atomic(new / CARD, "wb") as file:
                file.write(edited_card)
        _write_configs(new, public)
        with atomic(new / WEIGHTS, "wb") as file:
            file.write(content)
        if markov_head:
            with atomic(new / model_files.MARKOV_HEAD, "wb") as file:
                file.write(_as_safetensors(markov_head))
    _remove_leftovers(folder)
    if edited_card is not None:
        log.warning("%s was edited, and is kept. Check its step and its scores.", folder / CARD)


def renew(folder: Path) -> None:
    """Readies an export to be shared as it is. An older one is written again, without phrases."""
    swap.finish(folder, FILES)
    if "card" not in read_json(folder / MARKER) or (folder / PHRASES).exists():
        metadata, stored, step, results = read(folder)
        params = weights.as_params(metadata.network_spec, stored)
        del stored  # It maps the file that is about to be replaced.
        write(Claimed(folder), metadata, params, step, results, source=folder)


def read(folder: Path) -> tuple[ModelMetadata, weights.InFiles, int, dict[str, Any] | None]:
    """Returns an export's metadata, its weights, their training step, and any results."""
    metadata = read_metadata(folder)
    with workdir.opening(folder):
        model = read_json(folder / MARKER)
        params = weights.read_hugging_face(folder, metadata.network_spec)
        return metadata, params, model["step"], model["results"]


def read_metadata(folder: Path) -> ModelMetadata:
    """Returns an export's metadata, without reading its weights."""
    with workdir.opening(folder):
        stored = read_json(folder / MARKER)
        model, settings = migrate(stored, stored["settings"])
        if not (folder / PHRASES).exists():
            settings = privacy.without_phrases(settings)
        return workdir.describe(folder, model, settings)


def _serialized(metadata: ModelMetadata, params: Params) -> bytes:
    tensors = {name: np.asarray(array, np.float32) for name, array in params.items()}
    if hugging_face.can_run(metadata) or hugging_face.is_published(metadata):
        named = pretrained.with_hugging_face_names(tensors)
        tensors = metadata.network_spec.write_hugging_face(named)
    return _as_safetensors(tensors)


def _as_safetensors(tensors: Mapping[str, Any]) -> bytes:
    contiguous = {
        name: np.asarray(tensor, np.float32, order="C") for name, tensor in tensors.items()
    }
    return safetensors.numpy.save(contiguous, {"format": "pt"})


def _write_configs(folder: Path, metadata: ModelMetadata) -> None:
    hugging_face.write_tokenizer(folder, metadata)
    if hugging_face.can_run(metadata):
        hugging_face.write_configs(folder, metadata)
    elif hugging_face.is_published(metadata):
        write_json(folder / "config.json", hugging_face.published_config(metadata))
    else:  # transformers refuses a type that it does not know, which is the right outcome.
        network = networks.spec_to_json(metadata.network_spec)
        write_json(folder / "config.json", {"model_type": pretrained.OWN_TYPE} | network)


def _holds(path: Path, content: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(content).digest()


def _edited_card(folder: Path, exported: ModelMetadata) -> bytes | None:
    """Returns the card in `folder`, unless it is missing or just as it was written."""
    if not (folder / CARD).exists():
        return None
    stored = read_json(folder / MARKER)
    written = stored.get("card") or _digest(
        card.model_card(exported, stored["settings"], stored["step"], stored["results"])
    )
    is_edited = _digest((folder / CARD).read_text("utf-8", "replace")) != written
    return (folder / CARD).read_bytes() if is_edited else None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _remove_leftovers(folder: Path) -> None:
    """Removes what a killed export of an earlier release left."""
    partial_name(folder / MARKER).unlink(missing_ok=True)
    for path in folder.glob(".partial-????????"):
        shutil.rmtree(path, ignore_errors=True)
