"""A model's weights at work. `jaxdiff.Model` has an Engine, and gives it its public face.

A text goes one way: Job ─encode→ Request ─Scheduler→ Answer ─decode→ Result. Its sampler comes
from `sampling.options.choose_sampler`, and `sampling.driver` runs that.
"""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh
from jaxtyping import Array

from jaxdiff.config import sampler_for
from jaxdiff.data import in_memory
from jaxdiff.data.chat_templates import checked_variables
from jaxdiff.data.encoding import Encoder, TooLong, chunks, padded_width
from jaxdiff.data.infilling import token_kinds
from jaxdiff.data.templates import Missing
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import hosts, sharding
from jaxdiff.errors import UserError, require
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime, sampled_spec
from jaxdiff.inference.offline import OfflineInference
from jaxdiff.inference.prompt_formats import PromptFormat, format_of
from jaxdiff.inference.replays import Replay, replay_of
from jaxdiff.inference.requests import Job, Request
from jaxdiff.inference.results import Answer, Result, at_stop
from jaxdiff.networks import dflash, lora
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.sampling.verified import Verified
from jaxdiff.settings import Settings
from jaxdiff.storage import lengths
from jaxdiff.storage.weights import InFiles, as_params
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import Params
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.progress import progress_bar
from jaxdiff.utils.randomness import fresh_seed
from jaxdiff.utils.values import convert

log = logging.getLogger(__name__)

_BATCHES_SORTED_TOGETHER = 32
_REPLAYS_AT_A_TIME = 4
_LONGEST_WARM_PREFIX = 32
_MOST_STOPS = 64
_LONGEST_STOP = 1000


class GenerationConfig(NamedTuple):
    """A call's checked settings."""

    sampler: SamplerSpec
    options: dict[str, Any]  # the flat ones that choose it
    seed: int
    batch_size: int
    sequences: int  # texts for each job
    stop: tuple[str, ...] = ()
    use_template: bool = True  # whether a string goes through the chat template, if there is one
    new_tokens: int = 0  # for which the call asked, and so a source must leave room
    has_own_limit: bool = False  # whether the call itself limits the length or the steps
    template_variables: Mapping[str, Any] = {}


@dataclass(frozen=True, eq=False)
class Engine:
    """Weights with their metadata, which turn jobs into results. Nothing of it is public."""

    metadata: ModelMetadata
    weights: Mapping[str, Array]  # which may still be in their files
    step: int = 0
    folder: Path | None = None
    fingerprint: str = ""  # of the saved weights, by which results name them
    drafter: tuple[dflash.DFlashSpec, Mapping[str, Array]] | None = None
    own_sampler: SamplerSpec | None = None  # a user's, in place of that of the settings
    max_memory: int = 0  # bytes of KV cache on each device, or 0 for whatever the batch needs
    _packed: dict[str, Params] = field(default_factory=dict, init=False)  # by `quantize`
    _warm_sizes: set[int] = field(default_factory=set, init=False)  # of a batch
    # The length of the last lone request's source and its KV cache, by `quantize`.
    _last_turn: dict[str, tuple[int, KVCache]] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        metadata: ModelMetadata,
        weights: Mapping[str, Array],
        step: int = 0,
        folder: Path | None = None,
        fingerprint: str = "",
    ) -> "Engine":
        """Returns the engine for weights as training left them, with any adapters merged."""
        spec = sampled_spec(metadata.settings.method, metadata.network_spec)
        merged = weights if spec == metadata.network_spec else lora.merge(dict(weights))
        return cls(metadata._replace(network_spec=spec), merged, step, folder, fingerprint)

    def with_settings(self, settings: Settings) -> "Engine":
        """Returns an engine for the same weights under other settings."""
        return dataclasses.replace(self, metadata=self.metadata._replace(settings=settings))

    @functools.cached_property
    def params(self) -> Params:
        """The weights as they are scored and exported. Generating needs only their packed form."""
        return as_params(self.metadata.network_spec, self.weights)

    @property
    def settings(self) -> Settings:
        return self.metadata.settings

    @property
    def tokenizer(self) -> Tokenizer:
        return self.metadata.tokenizer

    @property
    def model_spec(self) -> ModelSpec:
        """The model as it runs on the devices that are here."""
        spec = self.metadata.network_spec
        runtime = choose_runtime(self.settings.model, spec, training=False)
        return ModelSpec(self.settings.method, self.metadata.task, spec, runtime)

    @property
    def mesh(self) -> Mesh:
        """The devices. Weights that are still being trained lie on the trainer's."""
        if isinstance(self.weights, InFiles):
            return sharding.make_mesh()
        layout = next(iter(self.weights.values())).sharding
        return getattr(layout, "mesh", None) or sharding.make_mesh()

    @property
    def sampling_spec(self) -> ModelSpec:
        """The model as it generates, from the `packed` weights."""
        spec = self.model_spec
        return spec if self.settings.model.kernels == "none" else spec.with_cpu_kernels(self.mesh)

    def spec_for(self, sampler: SamplerSpec) -> ModelSpec:
        """Returns `sampling_spec`, with the room and any drafter that this sampler asks for."""
        asks = isinstance(sampler, Verified) and {"auto", "drafter"} & set(sampler.named_drafts)
        drafter = self.drafter[0] if self.drafter and asks else None
        task = lengths.task_for(self.metadata, sampler)
        return dataclasses.replace(self.sampling_spec, drafter=drafter, task=task)

    def packed(self, quantize: str = "none") -> Params:
        """Returns the weights as a sampler reads them. Only the form last asked for is kept."""
        packed = self._packed.get(quantize)
        if packed is None:
            self._packed.clear()
            int8 = quantize == "int8"
            # On an accelerator the float form shares its arrays with `params`.
            weights = self.weights if int8 or sharding.on_cpu(self.mesh) else self.params
            packed = self.sampling_spec.pack(weights, self.mesh, int8)
            if self.drafter:
                own = dataclasses.replace(self.sampling_spec, network_spec=self.drafter[0])
                packed[dflash.WEIGHTS] = own.pack(self.drafter[1], self.mesh, int8)  # type: ignore[assignment]
            self._packed[quantize] = packed
        return packed

    def encoder(self, config: GenerationConfig | None = None) -> Encoder:
        """Returns what turns a call's texts into tokens, with counts of its own."""
        framing = self.metadata.task.framing
        chat = (config.use_template, config.template_variables) if config else (True, {})
        longest = lengths.longest_source(self.metadata)
        return Encoder(self.settings.data, self.tokenizer, framing, longest, *chat)

    @property
    def prompt_format(self) -> PromptFormat:
        """How it reads a prompt, within the lengths that it was trained on."""
        return format_of(self.metadata)

    def format_for(self, sampler: SamplerSpec) -> PromptFormat:
        """Returns the prompt format, with room for the length that the sampler asks for."""
        return format_of(self.metadata._replace(task=lengths.task_for(self.metadata, sampler)))

    @property
    def longest_source(self) -> int:
        """In tokens."""
        return self.prompt_format.longest_source

    def most_new_tokens(self, sampler: SamplerSpec) -> int:
        """Returns the highest `max_new_tokens` that a call with this sampler may have."""
        return lengths.widest_task(self.metadata, sampler).room + 2

    def configure(
        self,
        seed: int | None = None,
        batch_size: int | None = None,
        options: Mapping[str, Any] = {},
        sequences: int | None = None,
        fills_gaps: bool = False,
    ) -> GenerationConfig:
        """Checks a call's arguments. Those that are None are the run's own.

        Beside the sampler's, the `options` may be `stop`, `chat` and `chat_template_kwargs`.
        """
        options = ({"sampler": self.own_sampler} if self.own_sampler else {}) | dict(options)
        stop = _stop_strings(options.pop("stop", None))
        chat = convert("chat", options.pop("chat", True), bool)
        require(
            chat or self.tokenizer.is_stock or not self.tokenizer.chat_template,
            "This model was trained with its chat template, and so takes no chat=False.",
        )
        variables = checked_variables(options.pop("chat_template_kwargs", None) or {})
        seed = convert("seed", self.settings.seed if seed is None else seed, int)
        batch_size = self.settings.eval.batch_size if batch_size is None else batch_size
        batch_size = convert("batch_size", batch_size, int)
        sequences = convert("num_return_sequences", 1 if sequences is None else sequences, int)
        require(0 <= seed < 2**32, "seed must be from 0 to 2^32 - 1.")
        require(batch_size >= 1, "batch_size must be at least 1.")
        require(sequences >= 1, "num_return_sequences must be at least 1.")
        check_limit("eval.batch_size", batch_size, called="batch_size")
        check_limit("num_return_sequences", sequences)
        sampler, chosen = sampler_for(
            self.settings, options, fills_gaps=fills_gaps, draws=sequences > 1
        )
        self._require_length(sampler, {key: chosen[key] for key in options.keys() & chosen.keys()})
        asked = chosen["max_new_tokens"] if "max_new_tokens" in options else 0
        is_limited = not options.keys().isdisjoint(("max_new_tokens", "max_length", "steps"))
        return GenerationConfig(
            sampler, chosen, seed, batch_size, sequences, stop, chat, asked, is_limited, variables
        )

    def _require_length(self, sampler: SamplerSpec, asked: Mapping[str, Any]) -> None:
        """A stock model's room depends on each source, and is left to `require_room`."""
        most = self.most_new_tokens(sampler)
        for key, limit in (("max_new_tokens", most), ("max_length", most + 1)):
            if self.metadata.task.stock or asked.get(key, 0) <= limit:
                continue
            is_trained = most == self.settings.data.max_target_len
            reason = "it learned no longer text" if is_trained else "its positions hold no more"
            raise UserError(f"{key} is {asked[key]:,}, and may be {limit:,} at most: {reason}.")

    def configure_afresh(
        self,
        seed: int | None,
        batch_size: int | None,
        options: Mapping[str, Any],
        sequences: int | None = None,
        fills_gaps: bool = False,
    ) -> GenerationConfig:
        """As `configure`, but with no `seed` a call that draws its tokens gets a new one."""
        config = self.configure(seed, batch_size, options, sequences, fills_gaps)
        if seed is not None or config.options.get("greedy", False):
            return config
        return config._replace(seed=hosts.first_hosts(fresh_seed()))

    def generate(
        self,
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
        encoder = self.encoder(config)
        requests = self._requests(jobs, config, encoder, strict)
        with progress_bar("Generating", total, shown=show_progress) as bar:
            answers = self.answers(requests, config, lazy, timed, bar)
            for answer in self._remarked_on(answers, config, encoder):
                yield Result.of(self.tokenizer, answer)
        if counts is not None:
            counts.update(encoder.counts)

    def generate_unordered(
        self, jobs: Iterable[Job], config: GenerationConfig, done: Callable[[int], bool]
    ) -> Iterator[tuple[int, Result]]:
        """Yields each result as it ends, with its place among those that `generate` gives.

        A job whose number is `done` is left out.
        """
        encoder = self.encoder(config)
        groups = self._groups(
            self._requests(jobs, config, encoder, strict=False), config, done=done
        )
        for answer in self._remarked_on(itertools.chain.from_iterable(groups), config, encoder):
            place = answer.request.number * config.sequences + answer.sequence
            yield place, Result.of(self.tokenizer, answer)

    def generate_ids(self, source: list[int], config: GenerationConfig) -> list[int]:
        """Returns the tokens that follow a source, which is read just as it is."""
        require(self.settings.data.source or not source, "This model takes no prompt.")
        require(
            len(source) <= self.longest_source,
            f"The prompt has {len(source):,} ids, and may have {self.longest_source:,}.",
        )
        request = Request(source, config.sampler, config.seed, stop=config.stop)
        request = request._replace(continues_source=self.metadata.task.continues_source)
        self.format_for(config.sampler).require_room(request, config.new_tokens)
        [answer] = self.answers([request], config)
        return answer.ids

    def answers(
        self,
        requests: Iterable[Request],
        config: GenerationConfig,
        lazy: bool = False,
        timed: bool = False,
        bar: Any = None,
    ) -> Iterator[Answer]:
        """Yields the answers in the order of the requests' numbers, which must differ."""
        for group in self._groups(requests, config, lazy, timed):
            ended = {}
            for answer in group:
                ended[answer.request.number, answer.sequence] = answer
                if bar is not None and not answer.sequence:
                    bar.update()
            yield from (ended[key] for key in sorted(ended))

    def stream(self, job: Job, config: GenerationConfig) -> Iterator[Result]:
        """Checks the job, and returns its text after each pass, which runs when it is asked for."""
        encoder = self.encoder(config)
        requests = list(self._requests([job], config, encoder))
        require(not requests[0].refusal, "The source's columns are empty.")
        for remark in encoder.remarks():
            log.warning(remark)
        steps = self._run(self._offline(config, 1), requests, every_pass=True)
        shown = (answer for answer in steps if answer.passes or answer.finish_reason)
        return (Result.of(self.tokenizer, answer) for answer in shown)

    def replays(self, jobs: Iterable[Job], config: GenerationConfig) -> Iterator[Replay]:
        """Yields each job's text, with the frames that show how it came about."""
        for group in chunks(self._requests(jobs, config, self.encoder(config)), _REPLAYS_AT_A_TIME):
            for request in group:
                require(not request.refusal, f"Row {request.number + 1} has no source.")
            histories: dict[int, list[Answer]] = {request.number: [] for request in group}
            offline = self._offline(config, 1 << (len(group) - 1).bit_length())
            for answer in offline.run(group, every_pass=True):
                histories[answer.request.number].append(answer)
            yield from (replay_of(self.tokenizer, history) for history in histories.values())

    def warm_up(self, configs: Sequence[GenerationConfig], longest: int, stream: bool) -> None:
        """Compiles each config for every width to which sources of up to `longest` are padded."""
        task, data = self.metadata.task, self.settings.data
        lengths = range(1, min(longest, self.longest_source) + 1) if data.source else [0]
        widths = {padded_width(length, self.longest_source) for length in lengths}
        # A prefix may take a stock model to a larger cache.
        prefixes = {0, min(_LONGEST_WARM_PREFIX, task.room) if task.stock else 0}
        sizes = {configs[0].batch_size, *[1] * stream}
        cases = list(itertools.product(configs, sizes, widths, prefixes))
        pad = task.vocabulary.pad
        with progress_bar("Compiling", len(cases), leave=False) as bar:
            for config, size, width, prefix in cases:
                request = Request([pad] * width, config.sampler, given=[pad] * prefix)
                self._offline(config, size).compile(request)
                bar.update()
        self._warm_sizes.add(configs[0].batch_size)

    def _groups(
        self,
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
            rows = sum(len(each.source) // max(self.longest_source, 1) for each in group)
            rows = len(group) + rows * self.prompt_format.edits  # A long source takes several.
            offline = offline or self._offline(config, self._batch_size_for(rows, most), timed)
            wanted = [request for request in group if not done(request.number)]
            refused = [
                Answer(request, sequence, [], request.refusal)
                for request, sequence in itertools.product(wanted, range(config.sequences))
                if request.refusal
            ]
            yield itertools.chain(refused, self._run(offline, [x for x in wanted if not x.refusal]))

    def _run(
        self, offline: OfflineInference, requests: Sequence[Request], every_pass: bool = False
    ) -> Iterator[Answer]:
        """Yields the answers. A lone request leaves its KV cache for the conversation's next turn.

        Only a longer source starts from it, so that a call that is repeated takes the same time.
        """
        if len(requests) * offline.sequences != 1 or hosts.several():
            self._last_turn.clear()
            yield from offline.run(requests, every_pass)
            return
        [request] = requests
        length, cache = self._last_turn.pop(request.sampler.quantize, (0, None))
        if cache is None or len(request.source) <= length:
            cache = KVCache(conversations=1)
        yield from offline.run(requests, every_pass, cache)
        self._last_turn[request.sampler.quantize] = len(request.source), cache

    def _remarked_on(
        self, answers: Iterable[Answer], config: GenerationConfig, encoder: Encoder
    ) -> Iterator[Answer]:
        """Yields the answers, and then logs what was cut, or stopped by no limit of the call's."""
        as_asked = 0
        room = lengths.task_for(self.metadata, config.sampler).room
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
        self, jobs: Iterable[Job], config: GenerationConfig, encoder: Encoder, strict: bool = True
    ) -> Iterator[Request]:
        prompt_format = self.format_for(config.sampler)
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
        self, config: GenerationConfig, size: int, timed: bool = False
    ) -> OfflineInference:
        return OfflineInference(
            model_spec=self.spec_for(config.sampler),
            params=self.packed(config.sampler.quantize),
            mesh=self.mesh,
            batch_size=size,
            max_source_len=self.longest_source,
            sequences=config.sequences,
            token_kinds=functools.partial(token_kinds, self.tokenizer),
            timed=timed,
            at_stop=functools.partial(at_stop, self.tokenizer) if config.stop else None,
            windows=self.prompt_format.windows,
            max_memory=self.max_memory,
        )

    def _batch_size_for(self, count: int, most: int) -> int:
        """Returns a smaller batch for a few requests, and if there is one a size that is warm."""
        warm = sorted(size for size in self._warm_sizes if size <= most)
        if warm and count <= most:
            return next((size for size in warm if size >= count), warm[-1])
        return min(most, 1 << (count - 1).bit_length())


def _stop_strings(given: Any) -> tuple[str, ...]:
    """Returns one string, a list of them or None as a tuple."""
    require(
        isinstance(given, str | list | tuple | None), "stop must be a string or a list of them."
    )
    stops = tuple(in_memory.each(() if given is None else given, "Stop string", in_memory.text_of))
    require(
        len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops),
        f"stop takes at most {_MOST_STOPS} strings, of 1 to {_LONGEST_STOP:,} characters.",
    )
    return stops
