"""Sequence-level distillation (Kim and Rush, 2016): a teacher's outputs replace the targets.

People give one source many answers, and a teacher gives it one. Tokens that a student guesses in
the same pass then agree more often (Gu et al., 2018).
"""

import heapq
import logging
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxdiff.data import corpus, examples
from jaxdiff.data.conversations import as_json
from jaxdiff.data.encoding import chunks
from jaxdiff.data.examples import Reading, Row
from jaxdiff.distributed import hosts
from jaxdiff.errors import require
from jaxdiff.inference import generation
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.requests import Job
from jaxdiff.model import load
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage.ownership import TEACHER_OUTPUTS, Claimed
from jaxdiff.utils.cache import cached
from jaxdiff.utils.files import atomic, json_line, read_json, write_json
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

_BATCH_SIZE = 32
_SOURCES_A_FILE = 512  # An interrupted teacher loses no more than these.


def training_rows(settings: Settings, resumed: Path | None = None) -> DataSettings:
    """Returns where the sources and the teacher's outputs for them are read.

    A run that is `resumed` has them in its workdir, and needs the teacher no longer. A new run
    takes as many sources as its steps will read, or all if there are fewer.
    """
    if resumed:
        return _kept_rows(settings.data, resumed / TEACHER_OUTPUTS)
    require(
        not hosts.several(),
        "data.teacher writes its outputs in one process. Start the run there, and once it has a "
        "checkpoint, resume it on several.",
    )
    teacher = load(settings.data.teacher).loaded
    require(
        teacher.settings.data.source,
        f"data.teacher must write from a source, and {settings.data.teacher} takes none.",
    )
    count = max(settings.train.steps, 1) * settings.train.batch_size
    sources = _chosen_sources(settings.data, count)
    require(sources, f"{settings.data.train} has no source for data.teacher to read.")
    return _as_rows(outputs_file(teacher, sources, _options(teacher, settings.data)))


def keep(rows: DataSettings, folder: Claimed) -> None:
    """Copies the `training_rows` into the workdir, since a cache may be emptied."""
    kept = folder / TEACHER_OUTPUTS
    if Path(rows.train) != kept:
        with Path(rows.train).open("rb") as cached, atomic(kept, "wb") as file:
            shutil.copyfileobj(cached, file)


def outputs_file(model: LoadedModel, sources: Sequence[str], options: dict[str, Any]) -> Path:
    """Returns a JSON Lines file in the cache, of each source with the model's output for it."""
    data = model.settings.data
    reading = data.source, model.longest_source, data.max_target_len, data.window
    # Its length is a limit, and a source need not leave room for all of it.
    config = model.configure(model.settings.seed, _BATCH_SIZE, options)._replace(new_tokens=0)
    identity = [model.fingerprint, repr((model.metadata.task, reading, config.sampler))]

    def outputs(some: list[str]) -> list[str]:
        def write(folder: Path) -> None:
            write_json(
                folder / "outputs.json", list(generation.generate(model, map(Job, some), config))
            )

        return read_json(cached(["outputs", identity, some], write) / "outputs.json")

    def write_all(folder: Path) -> None:
        log.info("The teacher writes its outputs for %s sources.", f"{len(sources):,}")
        with atomic(folder / "rows.jsonl") as file, progress_bar("Writing", len(sources)) as bar:
            for some in chunks(sources, _SOURCES_A_FILE):
                for source, output in zip(some, outputs(some), strict=True):
                    file.write(json_line({"source": as_json(source), "target": output}))
                bar.update(len(some))

    return cached(["rows with outputs", identity, sources], write_all) / "rows.jsonl"


def sources_of(location: str, data: DataSettings) -> Iterator[Row]:
    """Yields the rows that have a source. Their targets are not read, and need not exist."""
    rows = examples.read_rows(location, Reading.of(data)._replace(target=""))
    return (row for row in rows if row.source.strip())


def _options(teacher: LoadedModel, data: DataSettings) -> dict[str, Any]:
    """The teacher's own sampler, with no draws, and with room for a whole target."""
    own = teacher.settings.sample
    options: dict[str, Any] = {"greedy": True} if hasattr(own, "greedy") else {}
    if getattr(own, "max_new_tokens", 0):
        most = teacher.most_new_tokens(teacher.configure().sampler)
        options["max_new_tokens"] = min(max(data.max_target_len, data.target_budget), most)
    return options


def _chosen_sources(data: DataSettings, count: int) -> list[str]:
    """`count` different sources that are not held out. Hashes spread them over the file."""
    seen = set() if data.eval else set(map(examples.identity, corpus.held_out_rows(data)))

    def new_rows() -> Iterator[Row]:
        for row in sources_of(data.train, data):
            identity = examples.identity(row)
            if identity not in seen:
                seen.add(identity)
                yield row

    return [row.source for row in heapq.nsmallest(count, new_rows(), key=examples.identity)]


def _kept_rows(data: DataSettings, path: Path) -> DataSettings:
    rows = _as_rows(path)
    sources = [row.source for row in sources_of(rows.train, rows)]
    require(
        sources == _chosen_sources(data, len(sources)),
        f"data.train has other rows than the run in {path.parent} began with. Put it back, or "
        "choose a new --workdir.",
    )
    return rows


def _as_rows(path: Path) -> DataSettings:
    # Held-out rows are not in the file, and with an `eval` no more are taken from it.
    return DataSettings(train=str(path), eval=str(path))
