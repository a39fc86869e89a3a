"""The config keys under which a run reads rows that were given in Python."""

import itertools
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.config.resolution import reads_targets
from jaxdiff.data import in_memory, locations
from jaxdiff.data.examples import Reading
from jaxdiff.data.templates import Template
from jaxdiff.errors import require


def with_rows(
    config: ConfigDict, overrides: Mapping[str, Any], splits: Mapping[str, Any]
) -> dict[str, Any]:
    """`overrides`, with the location of each of `splits`, which may be one already."""
    changes = dict(overrides)
    has_teacher = bool(overrides.get("data.teacher", config.data.teacher))
    if "train" in splits:  # A data set that the config names is of another task.
        for split in ("eval", "test"):
            if split not in splits and not locations.is_file(config.data[split]):
                changes.setdefault(f"data.{split}", "")
    for split, data in splits.items():
        key = f"data.{split}"
        require(key not in overrides, f"Give {split} or {key}, and not both.")
        if isinstance(data, str | os.PathLike):
            changes[key] = os.fspath(data)
            continue
        records = map(in_memory.as_row, in_memory.records(data, split))
        first = list(itertools.islice(records, 1))
        source = changes.get("data.source", config.data.source)
        # With no rows to score on, some training rows are held out, and need their targets.
        has_eval = "eval" in splits or changes.get("data.eval", config.data.eval)
        needs_targets = reads_targets(config, overrides) or (
            has_teacher and not (has_eval and split == "train")
        )
        if split == "train" and first and not isinstance(first[0], Mapping):
            if isinstance(first[0], str) and needs_targets:
                changes.setdefault("data.source", "")
            elif not source or len(Template(source).columns) > 1:
                changes.setdefault("data.source", "{source}")
        source = changes.get("data.source", source)
        target = changes.get("data.target", config.data.target) if needs_targets else ""
        rows = itertools.chain(first, records)
        changes[key] = in_memory.kept_in_cache(rows, Reading(source, target), split)
    return changes
