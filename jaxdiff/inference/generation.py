"""From a caller's jobs to results, for `generate`, `stream`, `evaluate` and the harness.

A text goes one way: Job ─PromptFormat.encode→ Request ─Engine→ Answer ─Result.of→ Result.
"""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxdiff.data.encoding import Encoder, TooLong, chunks, padded_width
from jaxdiff.data.infilling import token_kinds
from jaxdiff.data.templates import Missing
from jaxdiff.distributed import hosts
from jaxdiff.errors import require
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.loaded_model import GenerationConfig, LoadedModel
from jaxdiff.inference.offline import OfflineInference
from jaxdiff.inference.replays import Replay, replay_of
from jaxdiff.inference.requests import Job, Request
from jaxdiff.inference.results import Answer, Result, at_stop
from jaxdiff.storage import lengths
from jaxdiff.utils.progress import progress_bar

log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 32
_REPLAYS_AT_A_TIME = 4
_LONGEST_WARM_PREFIX = 32


def generate(
    loaded: LoadedModel,
    jobs: Iterable[Job],
    config: GenerationConfig,
    *,
    counts: Counter[str] | None = None,
    lazy: bool = False,
    strict: bool = False,
    timed: bool = False,
    show_progress: bool = False,
    total: int | None = None,
) -> Iterator[Result]:
    """Yields each job's results in turn. If `lazy`, it reads no further ahead than a batch.

    What was cut or left unfinished is logged, and added to any `counts`. A source that is too
    long is marked as such, or if `strict` refused.
    """
    encoder = loaded.encoder(config)
    requests = _requests(loaded, jobs, config, encoder, strict)
    with progress_bar("Generating", total, shown=show_progress) as bar:
        in_order = answers(loaded, requests, config, lazy, timed, bar)
        for answer in _remarked_on(loaded, in_order, config, encoder):
            yield Result.of(loaded.tokenizer, answer)
    if counts is not None:
        counts.update(encoder.counts)


def generate_unordered(
    loaded: LoadedModel, jobs: Iterable[Job], config: GenerationConfig, done: Callable[[int], bool]
) -> Iterator[tuple[int, Result]]:
    """Yields each result as it ends, with its place among those that `generate` gives.

    A job whose number is `done` is left out.
    """
    encoder = loaded.encoder(config)
    groups = _groups(
        loaded, _requests(loaded, jobs, config, encoder, strict=False), config, done=done
    )
    for answer in _remarked_on(loaded, itertools.chain.from_iterable(groups), config, encoder):
        place = answer.request.number * config.sequences + answer.sequence
        yield place, Result.of(loaded.tokenizer, answer)


def generate_ids(loaded: LoadedModel, source: list[int], config: GenerationConfig) -> list[int]:
    """Returns the tokens that follow a source, which is read just as it is."""
    require(loaded.settings.data.source or not source, "This model takes no prompt.")
    require(
        len(source) <= loaded.longest_source,
        f"The prompt has {len(source):,} ids, and may have {loaded.longest_source:,}.",
    )
    request = Request(source, config.sampler, config.seed, stop=config.stop)
    request = request._replace(continues_source=loaded.metadata.task.continues_source)
    loaded.format_for(config.sampler).require_room(request, config.new_tokens)
    [answer] = answers(loaded, [request], config)
    return answer.ids


def answers(
    loaded: LoadedModel,
    requests: Iterable[Request],
    config: GenerationConfig,
    lazy: bool = False,
    timed: bool = False,
    bar: Any = None,
) -> Iterator[Answer]:
    """Yields the answers in the order of the requests' numbers, which must differ."""
    for group in _groups(loaded, requests, config, lazy, timed):
        ended = {}
        for answer in group:
            ended[answer.request.number, answer.sequence] = answer
            if bar is not None and not answer.sequence:
                bar.update()
        yield from (ended[key] for key in sorted(ended))


def stream(loaded: LoadedModel, job: Job, config: GenerationConfig) -> Iterator[Result]:
    """Checks the job, and returns its text after each pass, which runs when it is asked for."""
    encoder = loaded.encoder(config)
    requests = list(_requests(loaded, [job], config, encoder))
    require(not requests[0].refusal, "The source's columns are empty.")
    for remark in encoder.remarks():
        log.warning(remark)
    steps = _run(loaded, _offline(loaded, config, 1), requests, every_pass=True)
    shown = (answer for answer in steps if answer.passes or answer.finish_reason)
    return (Result.of(loaded.tokenizer, answer) for answer in shown)


def replays(loaded: LoadedModel, jobs: Iterable[Job], config: GenerationConfig) -> Iterator[Replay]:
    """Yields each job's text, with the frames that show how it came about."""
    for group in chunks(
        _requests(loaded, jobs, config, loaded.encoder(config)), _REPLAYS_AT_A_TIME
    ):
        for request in group:
            require(not request.refusal, f"Row {request.number + 1} has no source.")
        histories: dict[int, list[Answer]] = {request.number: [] for request in group}
        offline = _offline(loaded, config, 1 << (len(group) - 1).bit_length())
        for answer in offline.run(group, every_pass=True):
            histories[answer.request.number].append(answer)
        yield from (replay_of(loaded.tokenizer, history) for history in histories.values())


def warm_up(
    loaded: LoadedModel, configs: Sequence[GenerationConfig], longest: int, stream: bool
) -> None:
    """Compiles each config for every width to which sources of up to `longest` are padded."""
    task, data = loaded.metadata.task, loaded.settings.data
    lengths = range(1, min(longest, loaded.longest_source) + 1) if data.source else [0]
    widths = {padded_width(length, loaded.longest_source) for length in lengths}
    # A prefix may take a stock model to a larger cache.
    prefixes = {0, min(_LONGEST_WARM_PREFIX, task.room) if task.stock else 0}
    sizes = {configs[0].batch_size, *[1] * stream}
    cases = list(itertools.product(configs, sizes, widths, prefixes))
    pad = task.vocabulary.pad
    with progress_bar("Compiling", len(cases), leave=False) as bar:
        for config, size, width, prefix in cases:
            request = Request([pad] * width, config.sampler, given=[pad] * prefix)
            _offline(loaded, config, size).compile(request)
            bar.update()
    loaded.warm_sizes.add(configs[0].batch_size)


def _groups(
    loaded: LoadedModel,
    requests: Iterable[Request],
    config: GenerationConfig,
    lazy: bool = False,
    timed: bool = False,
    done: Callable[[int], bool] = lambda number: False,
) -> Iterator[Iterator[Answer]]:
    """Yields the answers of each run of requests that are sorted together, as they end."""
    most = max(1, config.batch_size // config.sequences)
    offline = None
    for group in chunks(requests, most if lazy else most * _BATCHES_SORTED_TOGETHER):
        # A last batch is filled up, to save a compilation.
        rows = sum(len(each.source) // max(loaded.longest_source, 1) for each in group)
        rows = len(group) + rows * loaded.prompt_format.edits  # A long source takes several.
        offline = offline or _offline(loaded, config, _batch_size_for(loaded, rows, most), timed)
        wanted = [request for request in group if not done(request.number)]
        refused = [
            Answer(request, sequence, [], request.refusal)
            for request, sequence in itertools.product(wanted, range(config.sequences))
            if request.refusal
        ]
        yield itertools.chain(refused, _run(loaded, offline, [x for x in wanted if not x.refusal]))


def _run(
    loaded: LoadedModel,
    offline: OfflineInference,
    requests: Sequence[Request],
    every_pass: bool = False,
) -> Iterator[Answer]:
    """Yields the answers. A lone request leaves its KV cache for the conversation's next turn.

    Only a longer source starts from it, so that a call that is repeated takes the same time.
    """
    if len(requests) * offline.sequences != 1 or hosts.several():
        loaded.last_turn.clear()
        yield from offline.run(requests, every_pass)
        return
    [request] = requests
    length, cache = loaded.last_turn.pop(request.sampler.quantize, (0, None))
    loaded.last_turn.clear()
    if cache is None or len(request.source) <= length:
        cache = KVCache(conversations=1)
    yield from offline.run(requests, every_pass, cache)
    loaded.last_turn[request.sampler.quantize] = len(request.source), cache


def _remarked_on(
    loaded: LoadedModel, answers: Iterable[Answer], config: GenerationConfig, encoder: Encoder
) -> Iterator[Answer]:
    """Yields the answers, and then logs what was cut, or stopped by no limit of the call's."""
    as_asked = 0
    room = lengths.task_for(loaded.metadata, config.sampler).room
    for answer in answers:
        is_unfinished = answer.finish_reason in ("length", "steps")
        if config.has_own_limit and len(answer.ids) < room:
            as_asked += is_unfinished
        else:
            encoder.counts["unfinished"] += is_unfinished
        yield answer
    for remark in encoder.remarks():
        log.warning(remark)
    encoder.counts["unfinished"] += as_asked


def _requests(
    loaded: LoadedModel,
    jobs: Iterable[Job],
    config: GenerationConfig,
    encoder: Encoder,
    strict: bool = True,
) -> Iterator[Request]:
    prompt_format = loaded.format_for(config.sampler)
    for number, job in enumerate(jobs):
        request = Request([], config.sampler, config.seed, number, job, stop=config.stop)
        if isinstance(job.source, Missing):
            encoder.counts["no_source"] += 1
            yield request._replace(refusal="no_source")
            continue
        cut_before = encoder.counts["truncated_sources"]
        try:
            request = prompt_format.encode(encoder, request)
            prompt_format.require_room(request, config.new_tokens)
        except TooLong as error:
            if strict:
                raise TooLong(f"Source {number + 1}: {error}") from error
            if not encoder.counts["too_long"]:
                log.warning("Source %d: %s", number + 1, error)
            encoder.counts["too_long"] += 1
            request = request._replace(refusal="too_long")
        encoder.count_unknown([list(request.given)])
        yield request._replace(source_cut=encoder.counts["truncated_sources"] > cut_before)


def _offline(
    loaded: LoadedModel, config: GenerationConfig, size: int, timed: bool = False
) -> OfflineInference:
    return OfflineInference(
        model_spec=loaded.spec_for(config.sampler),
        params=loaded.packed(config.sampler.quantize),
        mesh=loaded.mesh,
        batch_size=size,
        max_source_len=loaded.longest_source,
        sequences=config.sequences,
        token_kinds=functools.partial(token_kinds, loaded.tokenizer),
        timed=timed,
        at_stop=functools.partial(at_stop, loaded.tokenizer) if config.stop else None,
        windows=loaded.prompt_format.windows,
        max_memory=loaded.max_memory,
    )


def _batch_size_for(loaded: LoadedModel, count: int, most: int) -> int:
    """Returns a smaller batch for a few requests, and if there is one a size that is warm."""
    warm = sorted(size for size in loaded.warm_sizes if size <= most)
    if warm and count <= most:
        return next((size for size in warm if size >= count), warm[-1])
    return min(most, 1 << (count - 1).bit_length())
