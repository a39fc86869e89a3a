"""Where `--mode=eval` writes, so that it replaces no other scores and adds no rows to a model."""

import hashlib
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from jaxdiff.evaluation.loop import EvalSet
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.storage.ownership import is_workdir

_WITHOUT_EFFECT = ("eval.batch_size", "eval.replays", "model.kernels")
_LONGEST_NAME = 80


def results_folder(
    args: Namespace, flags: Mapping[str, str], model: LoadedModel, data: EvalSet
) -> Path:
    """Returns any other `--output`, or the workdir for the run's own evaluation, or a named folder.

    That lies in the workdir, or for any other model in runs/. Its name lists what the `flags` and
    `args` changed, and ends in a hash that tells apart what the list does not.
    """
    workdir = model.folder if model.folder and is_workdir(model.folder) else None
    if args.output and not (workdir and Path(args.output).resolve() == workdir.resolve()):
        return Path(args.output)
    given = {"checkpoint": args.checkpoint, "seed": args.seed, **flags}
    changes = sorted(
        (key, str(value))
        for key, value in given.items()
        if value is not None and key not in _WITHOUT_EFFECT
    )
    if workdir and not (changes or args.input):
        return workdir
    words = ["eval"] if workdir else ["eval", Path(args.model).resolve().name]
    words += [Path(args.input).stem] if args.input else []
    words += [f"{key.rpartition('.')[2]}-{Path(value).name}" for key, value in changes]
    name = re.sub(r"[^\w.]+", "-", "-".join(words), flags=re.ASCII)[:_LONGEST_NAME].rstrip("-")
    identity = model.fingerprint, changes, [(row.source, row.references) for row in data.rows]
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]
    return (workdir or Path("runs")) / f"{name}-{digest}"
