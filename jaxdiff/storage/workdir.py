"""A run's folder, and the files in it that describe the model."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxdiff import config as configs
from jaxdiff import networks
from jaxdiff.data import conventions
from jaxdiff.data.conversations import as_json
from jaxdiff.data.corpus import validation_rows
from jaxdiff.data.lexicon import lexicon_of, table_of
from jaxdiff.data.tokenizer import TextRules, Tokenizer, read_backend
from jaxdiff.distributed import hosts
from jaxdiff.errors import UserError, first_line, require
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.sampling import phrases
from jaxdiff.settings import FEATURE_KEYS, SIZE_KEYS, DataSettings, Settings
from jaxdiff.storage.migrate import FORMAT_VERSION, migrate
from jaxdiff.storage.ownership import HELD_OUT, PHRASES, Claimed
from jaxdiff.types import Framing, Stock, Task
from jaxdiff.utils import locks
from jaxdiff.utils.files import atomic, json_line, read_json, write_json, write_text

HELD_OUT_OF = "held out of "  # how results name the rows in HELD_OUT

# What may differ when a run is resumed. The training data is compared by its tokens, not its name.
_MAY_CHANGE = (
    "preset",
    "sample.",
    "eval.",
    "data.train",
    "data.eval",
    "data.test",
    "data.curriculum",
    "data.encoding",
    "data.format",
    "data.cut_sources",
    "data.source_budget",
    "data.target_budget",
    "mesh.",
    "model.kernels",
    "train.rematerialize",
    "train.validation_examples",
    "train.steps",
    "train.microbatch_size",
    "train.length_buckets",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
)


class ModelMetadata(NamedTuple):
    """All that a workdir or an export says of a model, but its weights."""

    settings: Settings
    tokenizer: Tokenizer
    network_spec: networks.NetworkSpec
    task: Task
    data_digest: str
    cuts: tuple[str, ...] = ()  # what the maximum lengths took from the training rows, in words


def summary(metadata: ModelMetadata) -> dict[str, Any]:
    """The contents of model.json: what the settings and the tokenizer do not say."""
    stock = metadata.task.stock
    named = metadata.tokenizer.conventions
    return {
        "format_version": FORMAT_VERSION,
        "network": networks.spec_to_json(metadata.network_spec),
        "targets": {"longest": metadata.task.longest_target, "mean": metadata.task.mean_target},
        "data_digest": metadata.data_digest,
        "cuts": metadata.cuts,
        "text_rules": metadata.tokenizer.rules._asdict(),
        "strips_source": metadata.task.framing.strips_source,
        "conventions": named and dataclasses.asdict(named),
        "stock": stock and dataclasses.asdict(stock),
        "edit_table": table_of(metadata.task.lexicon),
    }


def write_metadata(folder: Claimed, metadata: ModelMetadata, rows: DataSettings) -> None:
    """Writes a workdir's JSON files and, without `data.eval`, the held-out ones of `rows`."""
    settings = metadata.settings
    # First, since it marks the folder as ours.
    write_json(folder / "model.json", summary(metadata))
    write_text(folder / "tokenizer.json", metadata.tokenizer.to_json())
    write_json(folder / "config.json", settings.to_dict())
    write_phrases(folder, metadata.task)
    if not settings.data.eval:
        with atomic(folder / HELD_OUT) as file:
            for source, references, *_ in validation_rows(rows):
                target = references if len(references) > 1 else references[0]
                file.write(json_line({"source": as_json(source), "target": target}))


def write_phrases(folder: Path, task: Task) -> None:
    """Those that `sampler=verified` drafts from, if there are any."""
    if task.phrases:
        write_text(folder / PHRASES, json.dumps(phrases.unpack(task.phrases).tolist()))
    else:
        (folder / PHRASES).unlink(missing_ok=True)


def framing_of(
    spec: networks.NetworkSpec, stock: Stock | None, tokenizer: Tokenizer | None = None
) -> Framing:
    """Returns the network's framing, with the tokens that a pretrained tokenizer adds to a source.

    A stock decoder goes on from its source, as do a published diffusion model and a chat model.
    """
    if spec.edit_head:  # Two texts that are cut apart no longer end at the same word.
        plain = framing_of(dataclasses.replace(spec, edit_head=0), stock, tokenizer)
        return dataclasses.replace(plain, whole_pairs=True)
    continues = isinstance(spec, PublishedSpec) or (stock is not None and not stock.opening)
    conventions = tokenizer and tokenizer.conventions
    if not (tokenizer and conventions):
        return Framing((), (), opening=()) if continues else spec.framing
    before: tuple[str | int, ...] = conventions.before
    if not tokenizer.reads_special:  # Its start token is then the only one.
        before = ("bos",) if tokenizer.adds_start and not tokenizer.chat_template else ()
    if continues or tokenizer.chat_template:
        return Framing(before, conventions.after, "bos" if conventions.bos else "eos", opening=())
    if spec.has_encoder and (conventions.before or conventions.after):
        return dataclasses.replace(
            spec.framing, before_source=before, after_source=conventions.after
        )
    return spec.framing


def read_metadata(folder: Path) -> ModelMetadata:
    """Of a workdir. Raises a UserError if `folder` is none, or cannot be read."""
    require(
        (folder / "model.json").is_file(),
        f"{folder} is not a jaxdiff workdir: there is no model.json in it.",
    )
    with opening(folder):
        return describe(folder, *read_stored(folder))


def saved_settings(folder: Path) -> Settings:
    """The settings of the run in `folder`, without reading its tokenizer."""
    with opening(folder):
        return configs.freeze(configs.from_dict(read_stored(folder)[1]))


def read_stored(folder: Path) -> tuple[dict, dict]:
    """Returns a workdir's model.json and config.json, in today's format."""
    return migrate(read_json(folder / "model.json"), read_json(folder / "config.json"))


def describe(folder: Path, model: Mapping[str, Any], saved: Mapping[str, Any]) -> ModelMetadata:
    """From a `summary`, the saved settings, and the tokenizer in `folder`."""
    settings = configs.freeze(configs.from_dict(saved))
    spec = networks.spec_from_json(model["network"])
    rules = TextRules(**model["text_rules"])
    named = conventions.from_json(model["conventions"])
    extra_tokens = settings.method.needs.extra_tokens
    tokenizer = Tokenizer(read_backend(folder), extra_tokens, named, rules)
    stock = None
    if stored := model["stock"]:
        stock = Stock(
            **stored | {key: tuple(x) for key, x in stored.items() if isinstance(x, list)}
        )
    framing = framing_of(spec, stock, tokenizer)
    task = Task(
        vocabulary=tokenizer.vocabulary,
        room=settings.data.room,
        longest_target=model["targets"]["longest"],
        mean_target=model["targets"]["mean"],
        framing=dataclasses.replace(framing, strips_source=model["strips_source"]),
        stock=stock,
        phrases=phrases.pack(read_json(folder / PHRASES) if (folder / PHRASES).exists() else []),
        lexicon=lexicon_of(tokenizer, model["edit_table"], settings.method.needs.table_size),
    )
    cuts = tuple(model["cuts"])
    return ModelMetadata(settings, tokenizer, spec, task, model["data_digest"], cuts)


@contextlib.contextmanager
def opening(folder: Path) -> Iterator[None]:
    """Turns what a missing or malformed file raises into a UserError that names `folder`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} cannot be opened: {first_line(error)}") from error


def check_resumable(folder: Path, saved: Settings, settings: Settings) -> None:
    """Refuses the changes under which the run would no longer be the one that began."""
    before = dict(configs.flatten(saved.to_dict()))
    after = dict(configs.flatten(settings.to_dict()))
    may_change: tuple[str, ...] = _MAY_CHANGE
    if settings.model.pretrained:  # It decided these, whatever the config said.
        may_change += tuple(f"model.{key}" for key in ("network", *SIZE_KEYS, *FEATURE_KEYS))
    changes = [
        f"{key} ({before[key]!r} -> {value!r})"
        for key, value in after.items()
        if before.get(key, value) != value and not key.startswith(may_change)
    ]
    # With no data.eval, rows of data.train are held out, so the one decides what is trained on.
    if bool(saved.data.eval) != bool(settings.data.eval):
        changes.append(
            f"data.eval ({saved.data.eval!r} -> {settings.data.eval!r}, "
            "which changes the rows held out)"
        )
    require(
        not changes,
        f"{folder} holds a run with other settings: {', '.join(changes)}. "
        "Put them back, or choose a new --workdir.",
    )


@contextlib.contextmanager
def exclusive(folder: Claimed) -> Iterator[None]:
    """Keeps other runs out of `folder`, and raises if one is there. The first process locks."""
    if not hosts.is_writer():
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locks.locked(folder / ".lock", wait=False):
            yield
    except locks.Held as error:
        raise UserError(
            f"Another run is writing to {folder}. Wait for it, or choose a new --workdir."
        ) from error
