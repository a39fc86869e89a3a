"""jaxdiff's side: the shipped configs, through the command line's generator and training step."""

import dataclasses
import functools
import itertools
import re
import types
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from benchmarks.workload import (
    BOS,
    EOS,
    LM1B,
    PAD,
    PAPER_SOURCE,
    SQUAD_SOURCES,
    XSUM_SOURCES,
    XSUM_SUMMARIES,
    Rows,
    Workload,
    framed,
    random_rows,
)
from jaxdiff import config as configs
from jaxdiff.cli.process import tune_process
from jaxdiff.config.files import load_file
from jaxdiff.data.batches import Batcher
from jaxdiff.data.encoding import chunks
from jaxdiff.distributed import hardware, sharding
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime
from jaxdiff.inference.offline import OfflineInference
from jaxdiff.inference.requests import Request
from jaxdiff.inference.results import Answer
from jaxdiff.networks.composed import Composed
from jaxdiff.ops import vocabulary_head
from jaxdiff.sampling import insertion
from jaxdiff.settings import Settings
from jaxdiff.training import initialization, profiling
from jaxdiff.training.step import TrainStep
from jaxdiff.types import Network, Params, Task, Vocabulary

tune_process()  # as the command line does

Changes = dict[str, Any]


def sampling(
    work: Workload, sources: Rows, cases: list[tuple[int, int]], kernels: str = "none"
) -> dict[str, Any]:
    """Seconds a batch, by canvas and steps. A canvas of 0 is the shipped one."""
    seconds: dict[int, dict[int, float]] = {}
    params = None
    for canvas, steps in cases:
        changes = {"sample.steps": steps, "model.kernels": kernels}
        if canvas:
            changes["data.max_target_len"] = canvas
        settings, model_spec = _bart(work, "two_step", changes)
        params = params or _weights(settings, model_spec)
        seconds.setdefault(canvas, {})[steps] = work.seconds(
            _generation(settings, model_spec, params, sources)
        )
    return {"seconds": seconds, "peak_memory": hardware.peak_memory()}


def left_to_right(work: Workload, sources: Rows, lengths: list[int]) -> dict[str, Any]:
    seconds = {}
    params = None
    for length in lengths:
        settings, model_spec = _bart(work, "arm", {"data.max_target_len": length + 1})
        params = params or _weights(settings, model_spec)
        endless = params | {"final_logits_bias": params["final_logits_bias"].at[EOS].set(-1e9)}
        seconds[length] = work.seconds(_generation(settings, model_spec, endless, sources))
    return {"seconds": seconds, "peak_memory": hardware.peak_memory()}


def verified(work: Workload, source: list[int], text: list[int]) -> dict[str, Any]:
    """`arm` with look-up, made to write `text`.

    A random network repeats one token, which look-up would draft all too well.
    """
    settings, model_spec = _bart(work, "arm", {"sample.sampler": "verified"})
    scripted = _Dictated(**vars(model_spec), text=(BOS, *text, EOS))
    params = _weights(settings, model_spec)
    # Rows of one length each have their largest product with themselves.
    params["shared.embedding"] /= jnp.linalg.norm(params["shared.embedding"], axis=1, keepdims=True)
    generator = _generator(settings, scripted, params, 1)
    [answer] = generator([source])
    assert answer.ids == text
    return {
        "seconds": work.seconds(lambda: list(generator([source]))),
        "tokens_per_pass": (len(text) + 1) / answer.passes,
    }


def training(
    work: Workload, batch_size: int, changes: Changes, kernels: str = "none"
) -> dict[str, Any]:
    settings, model_spec = _bart(
        work, "two_step", {"train.batch_size": batch_size, "model.kernels": kernels} | changes
    )
    return _training(
        work,
        settings,
        model_spec,
        work.sources,
        [row[: model_spec.task.room] for row in work.questions],
    )


def processor(_: Workload) -> dict[str, Any]:
    return {"amx": hardware.has_amx()}


def xsum_profile(work: Workload, trace: str) -> dict[str, Any]:
    """The step of configs/xsum.py on rows of XSum's lengths.

    It gives the step's time, and a trace with its costliest operations.
    """
    settings, model_spec = _bart(
        work, "two_step", {} if work.gpu else {"train.batch_size": 4}, "xsum"
    )
    targets = [row[: model_spec.task.room] for row in random_rows(XSUM_SUMMARIES, 2048, seed=1)]
    step, batcher, run, taken = _steps(
        settings, model_spec, framed(random_rows(XSUM_SOURCES, 2048)), targets
    )
    seconds = work.seconds(run)
    flops = np.mean([profiling.work(step, batcher, index)[1] for index in taken[1:]])
    with jax.profiler.trace(trace):
        run()
    utilisation = flops / seconds / hardware.peak_flops()[0]
    return {
        "seconds": seconds,
        "utilisation": utilisation,
        "operations": _costliest_operations(Path(trace)),
    }


def _costliest_operations(trace: Path) -> dict[str, float]:
    """Seconds, summed over the operations whose names differ only by a number."""
    newest = max(trace.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
    seconds: Counter[str] = Counter()
    for plane in jax.profiler.ProfileData.from_file(str(newest)).planes:
        # A GPU has a line for each stream, and the CPU one for each of XLA's threads.
        for line in (line for line in plane.lines if line.name.startswith(("Stream", "tf_XLA"))):
            for event in line.events:
                is_control_flow = event.name.startswith(("while", "cond", "call"))
                if "hlo_op" in dict(event.stats) and not is_control_flow:
                    name = re.sub(r"[._]\d+$", "", event.name)[:100]
                    seconds[name] += event.duration_ns / 1e9
    return dict(seconds.most_common(20))


def insertion_training(work: Workload, full_width: bool) -> dict[str, Any]:
    settings, model_spec = _rotary(
        work, "lm1b", "dilm_m", {"train.length_buckets": 1} if full_width else {}
    )
    targets = [*random_rows(LM1B, 4095), [4] * model_spec.task.room]
    return _training(
        dataclasses.replace(work, repeats=5 * work.repeats),
        settings,
        model_spec,
        [[]] * 4096,
        targets,
    )


def insertion_sampling(work: Workload, full_width: bool) -> dict[str, Any]:
    settings, model_spec = _rotary(work, "lm1b", "dilm_m", {"sample.steps": 64})
    rows = settings.eval.batch_size
    widths = (lambda full: [full]) if full_width else insertion.buffer_widths
    lengths = tuple(LM1B[(2 * row + 1) * len(LM1B) // (2 * rows)] for row in range(rows))
    scripted = _Scripted(
        model_spec.method, model_spec.task, model_spec.network_spec, model_spec.runtime, lengths
    )
    with mock.patch.object(insertion, "buffer_widths", widths):
        run = _generation(settings, scripted, _weights(settings, model_spec), [[]] * rows)
        return {"seconds": work.seconds(run), "mean_length": float(np.mean(run()))}


def long_text_training(work: Workload, kernels: str) -> dict[str, Any]:
    """`mdm` reads every token that is counted, and an insertion model only half."""
    settings, model_spec = _rotary(
        work, "owt", "mdm", {"model.kernels": kernels, "train.microbatch_size": 16}
    )
    return _training(
        work, settings, model_spec, [[]] * 1024, random_rows((model_spec.task.room,), 1024)
    )


def scaling(work: Workload, rows: int) -> dict[str, Any]:
    """A tiny network, so that the work around it is what is measured."""
    settings, model_spec = _bart(
        dataclasses.replace(work, weights="tiny"), "two_step", {"sample.steps": 2}
    )
    generator = _generator(settings, model_spec, _weights(settings, model_spec), 16)
    peak = 0
    sources = framed(random_rows(SQUAD_SOURCES, 512))

    def run() -> None:
        nonlocal peak
        groups = chunks(itertools.islice(itertools.cycle(sources), rows), 512)
        for number, _ in enumerate(itertools.chain.from_iterable(map(generator, groups))):
            if number % 64 == 0:
                peak = max(peak, sum(array.nbytes for array in jax.live_arrays()))

    seconds = work.seconds(run)
    return {
        "seconds": seconds,
        "device_memory": hardware.peak_memory() if work.gpu else peak,
        "peak_memory": hardware.peak_memory(),
    }


def _bart(
    work: Workload, method: str, changes: Changes, name: str = "squad"
) -> tuple[Settings, ModelSpec]:
    config = load_file(f"configs/{name}.py:{method}")[0]
    config.model.dtype = "bfloat16" if work.gpu else "float32"  # as the peers have it
    sizes = work.bart
    if work.weights != "pretrained":
        config.model.update(
            pretrained="", **{name: sizes[name] for name in ("layers", "width", "heads")}
        )
    size = sizes["vocabulary"]
    ctc = "blank" in configs.make_method(config).needs.extra_tokens
    vocabulary = Vocabulary(size + ctc, PAD, BOS, EOS, size - 1, size if ctc else None)
    return _build(config, changes, vocabulary)


def _rotary(work: Workload, name: str, method: str, changes: Changes) -> tuple[Settings, ModelSpec]:
    """The paper's network on a GPU, and the small preset's on a CPU."""
    config = load_file(f"configs/{name}.py:{method}{'' if work.gpu else ',small'}")[0]
    if work.weights == "tiny":
        config.model.update(layers=1, width=16, heads=2)
    size = {"lm1b": 30522, "owt": 50259}[name] if work.gpu else config.data.vocabulary_size + 3
    return _build(
        config, changes, Vocabulary(size, PAD, BOS, EOS, mask=3 if method == "mdm" else None)
    )


def _build(
    config: ConfigDict, changes: Changes, vocabulary: Vocabulary
) -> tuple[Settings, ModelSpec]:
    configs.override(config, changes)
    settings = configs.freeze(config)
    room = settings.data.room
    spec = initialization.new_network_spec(settings, vocabulary)
    runtime = choose_runtime(settings.model, spec, training=False)
    return settings, ModelSpec(settings.method, Task(vocabulary, room, room, room), spec, runtime)


def _weights(settings: Settings, model_spec: ModelSpec) -> Params:
    spec = model_spec.network_spec
    params = initialization.new_params(spec, settings.model.pretrained, settings.seed)
    params = jax.tree.map(lambda x: np.array(x, np.float32), params)
    return sharding.place(params, sharding.replicated(sharding.make_mesh()))


def _generator(
    settings: Settings, model_spec: ModelSpec, params: Params, rows: int
) -> Callable[[Rows], Iterator[Answer]]:
    mesh = sharding.make_mesh()
    model_spec = model_spec.with_cpu_kernels(mesh)
    offline = OfflineInference(model_spec, model_spec.pack(params, mesh), mesh, rows, PAPER_SOURCE)
    sampler = configs.sampler_for(settings, {}).sampler
    return lambda sources: offline.run(
        Request(source, sampler, number=number) for number, source in enumerate(sources)
    )


def _generation(
    settings: Settings, model_spec: ModelSpec, params: Params, sources: Rows
) -> Callable[[], list[int]]:
    generator = _generator(settings, model_spec, params, len(sources))
    return lambda: [len(answer.ids) for answer in generator(sources)]


def _training(
    work: Workload, settings: Settings, model_spec: ModelSpec, *sides: Rows
) -> dict[str, Any]:
    step, batcher, run, taken = _steps(settings, model_spec, *sides)
    seconds = work.seconds(run)
    peak_memory = hardware.peak_memory()
    tokens, flops = np.mean([profiling.work(step, batcher, index) for index in taken[1:]], axis=0)
    return {
        "seconds": seconds,
        "peak_memory": peak_memory,
        "tokens_per_second": tokens / seconds,
        "utilisation": flops / seconds / hardware.peak_flops()[0],
        "batches": [batcher.rows(index).tolist() for index in taken],
    }


def _steps(
    settings: Settings, model_spec: ModelSpec, *sides: Rows
) -> tuple[TrainStep, Batcher, Callable[[], None], list[int]]:
    """A function that takes a step on a new batch, and the steps that it has taken.

    They lie halfway through a run, where half of the rows take the first pass.
    """
    spec = model_spec.network_spec
    step = TrainStep.of(settings, model_spec.task, spec, sharding.make_mesh())
    batcher = step.batcher(_Corpus(*sides))  # type: ignore[arg-type]
    step = step.fitted(batcher)
    state = step.start(
        step.place(initialization.new_params(spec, settings.model.pretrained, settings.seed))
    )
    take_step = step.prepared(state, batcher, 0)
    taken: list[int] = []

    def run() -> None:
        nonlocal state
        taken.append(settings.train.steps // 2 + len(taken))
        inputs = step.inputs(batcher, taken[-1])
        state, _ = jax.block_until_ready(take_step(state, *inputs))

    return step, batcher, run, taken


class _Column(list):
    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return np.array([len(self[row]) for row in rows], np.int32)

    def release(self) -> None:
        pass


class _Corpus:
    def __init__(self, sources: Rows, targets: Rows) -> None:
        self.source, self.target = _Column(sources), _Column(targets)
        self.longest = {"source": max(map(len, sources)), "target": max(map(len, targets))}
        self.is_cut = np.zeros(len(targets), bool)

    def __len__(self) -> int:
        return len(self.target)


@dataclasses.dataclass(frozen=True)
class _Scripted(ModelSpec):
    """Counts that make each row grow to its length, as under a trained model.

    Untrained counts would fill the buffer.
    """

    lengths: tuple[int, ...]

    def network(self, params: Params) -> Any:
        net = super().network(params)
        parts = {"encode": net.encode, "head": net.head, "scalar": lambda hidden: hidden[..., 0]}
        return types.SimpleNamespace(**parts, decode=functools.partial(self._decode, net))

    def _decode(self, net: Network, memory: Any, tokens: Any, *rest: Any) -> jax.Array:
        missing = jnp.maximum(jnp.array(self.lengths) + 1 - tokens.length, 1e-9)
        hidden = net.decode(memory, tokens, *rest)
        return hidden.at[..., 0].set(jnp.log(missing / tokens.length)[:, None])


@dataclasses.dataclass(frozen=True)
class _Dictated(ModelSpec):
    """A network that does all of its work, and then predicts `text` whatever it read."""

    text: tuple[int, ...]

    def _bind(self, params: Params) -> Any:
        net: Any = super()._bind(params)

        def call(memory: Any, ids: Any, positions: Any, *rest: Any) -> Any:
            hidden, cache = net(memory, ids, positions, *rest)
            tokens = jnp.take(jnp.array(self.text), positions, mode="clip")
            return 1e-3 * hidden + vocabulary_head.rows(net.head(), tokens), cache

        return dataclasses.replace(Composed.of(net), call=call)
