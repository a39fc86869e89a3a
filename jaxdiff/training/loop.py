"""The one trainer: prepares or reopens a workdir, then steps, logs and saves."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from jaxdiff import networks
from jaxdiff.data.batches import Batcher, Curriculum, damaged_source
from jaxdiff.data.corpus import Corpus, curriculum_corpus, training_corpus
from jaxdiff.data.encoding import Encoder
from jaxdiff.data.infilling import token_kinds
from jaxdiff.data.lexicon import learned_table, lexicon_of
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import hosts, sharding
from jaxdiff.errors import Stopped, printable, require
from jaxdiff.inference import generation
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.requests import Job
from jaxdiff.networks import averaging
from jaxdiff.ops import tuned
from jaxdiff.sampling import phrases
from jaxdiff.settings import DataSettings, Settings
from jaxdiff.storage import workdir
from jaxdiff.storage.checkpoint import Checkpoints, saved_steps
from jaxdiff.storage.migrate import averages_all_weights
from jaxdiff.storage.ownership import RESULTS, Owner
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.training import initialization, preemption, teacher
from jaxdiff.training.drafter import origin_of
from jaxdiff.training.metric_writer import MetricWriter
from jaxdiff.training.optimizer import rate_at
from jaxdiff.training.step import Report, State, TrainStep, training_mesh
from jaxdiff.training.validation import Validator, row_count
from jaxdiff.types import Lexicon, Task, Vocabulary
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

_LONG_RUN_HOURS = 2
_COMMON_SHARE = 0.02  # of the targets
_TIMED_STEPS = range(2, 6)  # Those before them wait for the compiler.
_TOKENS_SHOWN = 60  # at each end of a long text
_TOKENS_COUNTED = 1_000_000


@dataclass(frozen=True)
class Run:
    """The parts of a run, other than the state that each step replaces."""

    metadata: ModelMetadata
    step: TrainStep
    batcher: Batcher | Curriculum
    validator: Validator | None
    checkpoints: Checkpoints
    writer: MetricWriter


def train(settings: Settings, path: Path) -> None:
    """Trains up to `train.steps`, from the newest checkpoint in `path` if there is one."""
    mesh = training_mesh(settings.mesh.fsdp, settings.train.batch_size)
    folder = Owner.of(settings).workdir(path)
    require(
        hosts.share(folder),
        f"The hosts do not share {folder}. Put --workdir on a file system that all mount.",
    )
    rows = training_rows(settings, folder)
    held_out = settings.data if settings.data.teacher else rows
    metadata, corpus = prepare(settings, folder, rows)
    must_match = settings.seed, settings.train, settings.method, metadata.network_spec
    require(
        hosts.agree((metadata.data_digest, saved_steps(folder), must_match)),
        "The hosts differ in their settings or their training data.",
    )

    step = TrainStep.of(settings, metadata.task, metadata.network_spec, mesh)
    step = step.fitted(step.batcher(corpus))
    own = step.batcher(corpus)
    if mix := settings.data.damage:
        encoder = Encoder(settings.data, metadata.tokenizer, metadata.task.framing)
        own = dataclasses.replace(own, damage=functools.partial(damaged_source, encoder, mix))
    batcher: Batcher | Curriculum = own
    if easier := curriculum_corpus(settings.data, metadata.tokenizer, metadata.task.framing):
        steps = settings.train.curriculum_steps
        batcher = Curriculum(step.batcher(easier), steps, own)
    validator = None
    if row_count(settings.train):
        validator = Validator(step, settings.data, metadata.tokenizer, held_out)
    if hosts.is_writer():
        workdir.write_metadata(folder, metadata, held_out)
        if settings.data.teacher:
            teacher.keep(rows, folder)

    with Checkpoints(folder, settings.train.keep_checkpoints) as checkpoints:
        if any(saved_steps(folder)):
            start, state, notes = resume(step, checkpoints)
        else:
            start, state, notes = 0, begin(step, settings, folder, checkpoints), {}
        with contextlib.closing(MetricWriter(folder, start, notes.get("metrics"))) as writer:
            if start < settings.train.steps:
                _show_a_row(metadata.tokenizer, corpus)
                _warn_if_long(step, corpus, settings.train.steps - start)
                for outdated in RESULTS:
                    (folder / outdated).unlink(missing_ok=True)
                run = Run(metadata, step, batcher, validator, checkpoints, writer)
                run_steps(run, state, start)


def training_rows(settings: Settings, folder: Path) -> DataSettings:
    """Returns where the rows are read: in data.train, unless a model writes their targets."""
    if not settings.data.teacher:
        return origin_of(settings).rows()
    if not saved_steps(folder):
        return teacher.training_rows(settings)
    workdir.check_resumable(folder, workdir.saved_settings(folder), settings)
    return teacher.training_rows(settings, resumed=folder)


def prepare(
    settings: Settings, folder: Path, rows: DataSettings | None = None
) -> tuple[ModelMetadata, Corpus]:
    """The tokenizer and the network that the run in `folder` began with, or else new ones."""
    rows = rows or training_rows(settings, folder)
    origin = origin_of(settings)
    saved = workdir.read_metadata(folder) if saved_steps(folder) else None
    if saved:
        workdir.check_resumable(folder, saved.settings, settings)
        newest = saved_steps(folder)[-1]
        require(
            newest <= settings.train.steps,
            f"The run in {folder} is at step {newest}, past train.steps={settings.train.steps}.",
        )
        tokenizer = saved.tokenizer
        spec = saved.network_spec
        initialization.check_model_keys(settings.model, spec)
    else:
        tokenizer = origin.tokenizer(rows)
        spec = origin.network_spec(tokenizer.vocabulary)

    base = origin.base_task()
    stock = origin.stock(spec, tokenizer)
    framing = workdir.framing_of(spec, stock, tokenizer)
    corpus = training_corpus(settings.data, tokenizer, framing, rows)
    easier = curriculum_corpus(settings.data, tokenizer, framing)
    digest = corpus.digest + (easier.digest if easier else "")
    named = "data.train or data.curriculum" if easier else "data.train"
    require(
        not saved or saved.data_digest == digest,
        f"{named} has other rows than the run in {folder} began with. Put it back, or "
        "choose a new --workdir.",
    )
    if not saved:
        _require_learnable(settings, corpus)
    size = sum(shape.size for shape in networks.param_shapes(spec).values())
    summary = f"{len(corpus):,} training rows, {size / 1e6:.1f}M parameters."
    log.info(" ".join([summary, *corpus.remarks]))

    is_spaced = any(each.counts.get("spaced_sources") for each in (corpus, easier) if each)
    strips_source = not (settings.model.pretrained or is_spaced)
    if base:
        strips_source = base.framing.strips_source
    task = Task(
        vocabulary=tokenizer.vocabulary,
        room=settings.data.room,
        longest_target=corpus.longest["target"],
        mean_target=corpus.target.mean_length,
        framing=dataclasses.replace(framing, strips_source=strips_source),
        stock=stock,
        phrases=base.phrases if base else b"",
        spelling=token_kinds(tokenizer)[2].tobytes() if settings.method.needs.edits else b"",
        lexicon=saved.task.lexicon if saved else new_lexicon(settings, tokenizer, corpus),
    )
    if settings.verifies and not task.phrases:
        task = dataclasses.replace(task, phrases=common_phrases(corpus, task.vocabulary))
    # A pretrained model chooses the network, and the saved settings are to name that one.
    model = dataclasses.replace(settings.model, network=spec.kind)
    settings = dataclasses.replace(settings, model=model)
    return ModelMetadata(settings, tokenizer, spec, task, digest, tuple(corpus.cuts)), corpus


def _require_learnable(settings: Settings, corpus: Corpus) -> None:
    """Refuses targets that the model could not learn to write."""
    require(
        not (settings.method.needs.infills and settings.data.source and corpus.is_cut.all()),
        f"{settings.method_name} learns from whole targets only. " + " ".join(corpus.cuts),
    )
    common = max(2, _COMMON_SHARE * len(corpus))
    names = ", ".join(repr(part) for part, count in corpus.unspelt.items() if count >= common)
    require(
        not (names and settings.model.pretrained),
        f"The tokenizer of {settings.model.pretrained} cannot spell {names}, "
        f"which {_COMMON_SHARE:.0%} or more of the targets hold. Write them in another way, or "
        "choose a model that spells every byte, such as BART or SmolLM2.",
    )


def common_phrases(corpus: Corpus, vocabulary: Vocabulary) -> bytes:
    """Returns the targets' commonest n-grams, for speculative decoding."""
    return phrases.count(
        (source, [vocabulary.bos, *target, vocabulary.eos])
        for source, target in _sampled_pairs(corpus)
    )


def new_lexicon(settings: Settings, tokenizer: Tokenizer, corpus: Corpus) -> Lexicon | None:
    """Returns the lexicon with a table of the pairs' commonest edits, if the method needs one.

    The entries of a pretrained `edit` model keep their places, by which its weights know them.
    """
    size = settings.method.needs.table_size
    if not size:
        return None
    name = settings.model.pretrained
    table = initialization.inherited_table(name) if name else []
    learned = learned_table(tokenizer, _sampled_pairs(corpus), size)
    table += [word for word in map(list, learned) if word not in table]
    return lexicon_of(tokenizer, table[:size], size)


def _sampled_pairs(corpus: Corpus) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the tokens of each source and its target, or of an even share of a large corpus."""
    stride = math.ceil(len(corpus) * corpus.target.mean_length / _TOKENS_COUNTED)
    for row in range(0, len(corpus), stride):
        yield corpus.source[row].tolist(), corpus.target[row].tolist()


def begin(step: TrainStep, settings: Settings, folder: Path, checkpoints: Checkpoints) -> State:
    """The state at step 0. A run of no steps saves it without the optimiser's, which is zeros."""
    if saved_steps(folder):
        like = {"params": step.abstract_state["params"]}
        params = checkpoints.restore(lambda _: like).items["params"]
    else:
        params = step.place(origin_of(settings).params(step.model_spec.network_spec))
    if step.train.steps:
        return step.start(params)
    state = {"params": params}
    if step.train.ema_decay:
        state["ema"] = step.start_average(params)
    if not saved_steps(folder):
        checkpoints.save(0, state, notes={})
    return state


def resume(step: TrainStep, checkpoints: Checkpoints) -> tuple[int, State, dict[str, Any]]:
    """The newest readable checkpoint's step, state and notes."""

    def has_old_average(version: int) -> bool:
        return bool(step.train.ema_decay) and averages_all_weights(version)

    def shapes(version: int) -> State:
        like = step.abstract_state
        return like | {"ema": like["params"]} if has_old_average(version) else like

    start, state, notes = checkpoints.restore(shapes)
    if has_old_average(notes["format_version"]):
        state["ema"] = step.start_average(state["ema"])
    log.info("Resuming from step %d.", start)
    return start, state, notes


def run_steps(run: Run, state: State, start: int) -> None:
    """Takes the steps after `start`. Here they count from 1, as in logs and checkpoints.

    A step's report is fetched only once the next step is under way, so that the device never
    waits for the host.
    """
    train = run.step.train
    began = time.monotonic()
    times: deque[float] = deque(maxlen=len(_TIMED_STEPS) + 1)
    unread: Report | None = None
    log.info("The first step compiles, so the bar's first estimates are too long.")
    with progress_bar("Training", train.steps, start) as bar, preemption.deferred() as signal:
        take_step = run.step.prepared(state, run.batcher, start)
        for number in range(start + 1, train.steps + 1):
            inputs = run.step.inputs(run.batcher, number - 1, signal.is_set())
            state, report = take_step(state, *inputs)

            # Several hosts must stop at one step, so they learn of a signal through the reports.
            stopping = signal.is_set() and not hosts.several()
            if unread is not None:
                record(run, number - 1, unread, bar)
                stopping = stopping or bool(unread.stop)
            unread = report
            times.append(time.monotonic())
            if number == start + _TIMED_STEPS.stop:
                _tell_the_time(times, train.steps - number)

            is_due = number % train.checkpoint_every == 0 or number == train.steps
            if is_due or stopping:
                record(run, number, report, bar)
                unread = None
                save(run, number, state, validates=is_due)
                if hosts.anyone(signal.is_set()):
                    raise Stopped(f"Step {number} is saved; the same command resumes.")
    minutes = (time.monotonic() - began) / 60
    log.info("Trained %d steps in %.1f minutes.", train.steps - start, minutes)


def record(run: Run, number: int, report: Report, bar: Any) -> None:
    """Waits for a step's metrics, checks them and logs them."""
    train = run.step.train
    metrics = jax.tree.map(float, jax.device_get(report.metrics))
    require(
        all(map(math.isfinite, metrics["means"].values())),
        f"The loss or its gradient is not finite at step {number}. Nothing was saved since. "
        "Start again with a lower train.learning_rate.",
    )
    run.writer.add(number, metrics)
    if number % train.log_every == 0 or number == train.steps:
        line = run.writer.write(number, learning_rate=float(rate_at(train, number - 1)))
        bar.set_postfix(loss=f"{line['loss']:.3f}", refresh=False)
    bar.update()


def save(run: Run, number: int, state: State, validates: bool) -> None:
    """Starts a checkpoint. Validation comes first, since its loss decides which ones are kept."""
    notes = {"metrics": run.writer.pending}
    if not (validates and run.validator):
        run.checkpoints.save(number, state, notes, run.writer.validation)
        return
    params = state["params"]
    if "ema" in state:
        params = averaging.averaged_weights(params, state["ema"])
    run.writer.validated(number, run.validator(params))
    run.checkpoints.save(number, state, notes, run.writer.validation)

    model = LoadedModel.of(run.metadata, params, number)
    shown = run.validator.examples[: model.settings.eval.replays]
    shown = [row for row in shown if model.encoder().pairs([row])]  # less chats that are too long
    replays = generation.replays(model, [Job(source) for source, _ in shown], model.configure())
    samples = [
        {"source": source, "reference": source and target, "prediction": str(replay.text)}
        for (source, target), replay in zip(shown, replays, strict=True)
    ]
    run.writer.sampled(number, samples)


def _show_a_row(tokenizer: Tokenizer, corpus: Corpus) -> None:
    log.info("The first row, as the network will see it:")
    for side, column in (("source", corpus.source), ("target", corpus.target)):
        if ids := column[0].tolist():
            is_long = len(ids) > 2 * _TOKENS_SHOWN
            parts = [ids[:_TOKENS_SHOWN], ids[-_TOKENS_SHOWN:]] if is_long else [ids]
            text = " […] ".join(map(tokenizer.decode, parts))
            log.info("  %s, %d tokens: %s", side, len(ids), printable(text))


def _tell_the_time(times: Sequence[float], steps: int) -> None:
    """`times` are those at which the last few steps ended."""
    minutes = (times[-1] - times[0]) / (len(times) - 1) * steps / 60
    log.info(
        "At this pace training will take about %s more, besides validation and scoring.",
        f"{minutes / 60:,.1f} hours" if minutes > 90 else f"{minutes:.1f} minutes",
    )


def _warn_if_long(step: TrainStep, corpus: Corpus, steps: int) -> None:
    if not sharding.on_cpu():
        return
    model_spec = step.model_spec
    on_canvas = model_spec.method.needs.full_canvas
    target = model_spec.task.room + 2 if on_canvas else corpus.target.mean_length
    flops_a_row = 3 * model_spec.network_spec.forward_flops(corpus.source.mean_length, target)
    flops = flops_a_row * step.train.batch_size * steps
    hours = flops / (tuned.CPU_CORE_FLOPS * sharding.cpu_cores()) / 3600
    if hours > _LONG_RUN_HOURS:
        log.warning(
            "On this CPU the run will take roughly %s. It is sized for accelerators: "
            "for a preset that suits a CPU, add :small to the config's name.",
            f"{hours / 24:,.0f} days" if hours > 48 else f"{hours:.0f} hours",
        )
