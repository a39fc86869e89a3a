"""Checks what callers ask of a model, and steps the engine in a thread. It knows no HTTP."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdiff.data.encoding import TooLong
from jaxdiff.errors import UserError, require
from jaxdiff.inference.call import Call, Updates
from jaxdiff.inference.engine import Engine
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.loaded_model import GenerationConfig, LoadedModel
from jaxdiff.inference.logits import checked_ids
from jaxdiff.inference.requests import Job, Request, Tokenized
from jaxdiff.inference.results import Answer, at_limit, at_stop
from jaxdiff.ops.cpu import interrupts
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.serving.limits import MAX_CHARACTERS_A_TOKEN, MAX_CHOICES, Limits
from jaxdiff.serving.placement import Placement, as_served
from jaxdiff.storage.lengths import widest_task
from jaxdiff.utils.values import convert

Options = Mapping[str, Any]


class Service:
    """A model that answers any number of threads at once. It must be closed."""

    def __init__(self, loaded: LoadedModel, limits: Limits) -> None:
        self.loaded = loaded
        self.limits = limits
        self.format = loaded.prompt_format
        self.max_prompt_tokens, width = self.format.prompt_limits(limits.max_prompt_tokens)
        self._own = loaded.configure()
        cache = KVCache(limits.cached_prompts)
        self._placement = Placement(loaded, limits, width, cache)
        rows_a_call = max(limits.batch_size - 1, 1)  # One is always left for another caller.
        has_budget = loaded.max_memory > 0
        self.engine = Engine(loaded.mesh, cache, limits.batch_size, rows_a_call, has_budget)
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Returns once the step under way has ended. No other follows."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    @functools.cached_property
    def fills_gaps(self) -> bool:
        """Whether the model takes drafts."""
        job = Job(draft="___", tokens=None if self.chooses_gap_lengths else 1)
        try:
            config = self.loaded.configure(fills_gaps=True)
            encoder = self.loaded.encoder(config._replace(use_template=False))
            self.format.encode(encoder, Request([], config.sampler, job=job))
        except UserError:
            return False
        return True

    @property
    def chooses_gap_lengths(self) -> bool:
        """Whether a draft needs no number of `tokens`."""
        return self.loaded.settings.method.needs.infills

    @property
    def chats(self) -> bool:
        """Whether the model has a chat template."""
        return self.format.takes_source and bool(self.loaded.tokenizer.chat_template)

    def job_for(self, prompt: str | list[int], prefix: str = "") -> Job:
        """Returns the job for a prompt: its source, or for a model without one its prefix."""
        if isinstance(prompt, str):
            return self.format.job(prompt, prefix)
        require(
            self.format.takes_source and not self.format.edits,
            "This model takes a text, and no token ids.",
        )
        ids = checked_ids(self.loaded, prompt)
        source = Tokenized(self.loaded.tokenizer.text(ids))
        source.ids = ids
        return Job(source)

    def warm_up(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Compiles every sampler to which a request's numbers can lead, while that `is_wanted`."""
        # A first use builds the tokenizer's tables and tries its template.
        if self.format.takes_source:
            self.loaded.encoder().sources(["a"])
        for sampler in self._reachable({}):
            if is_wanted():
                self._placement.compile(sampler, is_own=True)

    def start(
        self,
        jobs: Sequence[Job],
        options: Options,
        wake: Callable[[], object],
        *,
        seed: int | None = None,
        max_tokens: int | None = None,
        every_pass: bool = False,
        logprobs: bool = False,
    ) -> Call:
        """Queues the jobs, or raises a UserError. `options` are those of `Model.generate`.

        With the same seed, the texts are those that `generate` gives for the list of the jobs.
        """
        require(1 <= len(jobs) <= MAX_CHOICES, f"A request may ask for 1 to {MAX_CHOICES} texts.")
        options = self._in_our_words(options)
        config = self._configured(seed, options, max_tokens, jobs[0].draft is not None)
        requests = [self._encoded(config, number, job) for number, job in enumerate(jobs)]
        self._require_compiled(config, options)
        windows = self.format.windows(requests)
        groups = list(map(self._placement.place, windows.requests if windows else requests))
        require(
            not logprobs or all(group.runner.has_logprobs for group in groups),
            f"sampler={config.options.get('sampler')} gives no logprobs.",
        )
        updates: Updates = "every_pass" if every_pass else "latest"
        end_early = functools.partial(self._ended_early, max_tokens)
        call = Call(requests, updates, windows, end_early, wake)
        with self._changed:
            self.engine.add(call, groups)
            self._changed.notify()
        interrupts.interrupt(self.engine.mesh)
        return call

    def _run(self) -> None:
        """Steps the engine whenever it has work, until the service is closed."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self.engine.has_work)
            if self._is_closed:
                return
            self.engine.step()

    def _ended_early(self, max_tokens: int | None, answer: Answer) -> Answer:
        if max_tokens is not None:
            answer = at_limit(max_tokens, answer)
        return at_stop(self.loaded.tokenizer, answer) if answer.request.stop else answer

    def _in_our_words(self, options: Options) -> Options:
        """Returns the options with `ignore_eos` as a `min_length`, and without an idle penalty."""
        options = dict(options)
        if convert("ignore_eos", options.pop("ignore_eos", False), bool):
            named = {key: x for key, x in options.items() if key == "sampler"}
            task = widest_task(self.loaded.metadata, self.loaded.configure(options=named).sampler)
            options["min_length"] = task.stock.positions if task.stock else task.room + 2
        if options.get("repetition_penalty") == 1 and "repetition_penalty" not in self._own.options:
            del options["repetition_penalty"]
        return options

    def _configured(
        self, seed: int | None, options: Options, max_tokens: int | None, fills_gaps: bool
    ) -> GenerationConfig:
        """Gives `max_tokens` to a sampler that has a use for it. `at_limit` cuts any other's text.

        A length past the server's limit or the model's positions is clamped, and not refused.
        """
        configure = functools.partial(self.loaded.configure_afresh, seed, 1, fills_gaps=fills_gaps)
        own_limit = convert("max_new_tokens", options.get("max_new_tokens", 0), int)
        # This only finds the sampler, and a length that is yet to be clamped would be refused.
        config = configure({**options, "max_new_tokens": 1} if own_limit > 0 else options)
        most = self.limits.max_output_tokens
        most_steps = max(most, self._own.options.get("steps", 0))
        require(
            config.options.get("steps", 0) <= most_steps,
            f"At most {most_steps:,} steps may be asked for.",
        )
        if "max_new_tokens" not in config.sampler.defaults() or (fills_gaps and not own_limit):
            return config
        asked = own_limit or max_tokens or config.options["max_new_tokens"]
        if asked:
            most = min(most, self.loaded.most_new_tokens(config.sampler))
            config = configure({**options, "max_new_tokens": min(asked, most)})
        return config._replace(new_tokens=0)  # The prompt need not leave room for them all.

    def _encoded(self, config: GenerationConfig, number: int, job: Job) -> Request:
        """Refuses a source that is too long, where `generate` would cut it."""
        prompt_format = self.loaded.format_for(config.sampler)
        task = prompt_format.model.task
        room = min(task.room, self._placement.room(config.sampler))
        encoder = self.loaded.encoder(config)
        request = Request([], config.sampler, config.seed, number, job, stop=config.stop)
        characters = len(job.source) * (not encoder.window) + len(job.prefix)
        if characters > MAX_CHARACTERS_A_TOKEN * (self.max_prompt_tokens + room):
            raise TooLong(
                f"The prompt has {characters:,} characters, and may have "
                f"{self.max_prompt_tokens:,} tokens."
            )
        request = prompt_format.encode(encoder, request)
        length = max([len(request.source), *encoder.lengths["max_source_len"]])
        if length > self.max_prompt_tokens:
            raise TooLong(
                f"The prompt has {length:,} tokens, and may have {self.max_prompt_tokens:,}."
            )
        if len(request.given) >= room + (not task.stock):
            raise TooLong(
                f"The given text has {len(request.given):,} tokens, and there is room for "
                f"{room - 1:,}."
            )
        prompt_format.require_room(request, config.new_tokens)
        return request

    def _require_compiled(self, config: GenerationConfig, options: Options) -> None:
        """Compiles a sampler that named options choose. Refuses one that only a number would."""
        sampler = config.sampler
        if self._placement.has(sampler):
            return
        require(
            sampler.quantize == self._own.sampler.quantize,
            "quantize is fixed when the server starts.",
        )
        words = {
            key: x for key, x in options.items() if isinstance(config.options.get(key), str | bool)
        }
        reachable = set(map(as_served, self._reachable(words)))
        if as_served(sampler) not in reachable:
            fixed = [key for key, x in vars(as_served(sampler)).items() if x is not None]
            fixed += [key for key, x in vars(as_served(self._own.sampler)).items() if x is not None]
            names = sorted((options.keys() - words.keys()) & set(fixed))
            raise UserError(
                f"{' and '.join(names) or 'Such a number'} would compile another sampler, which "
                "no request's numbers may do. Start the server with it as a flag."
            )
        self._placement.compile(sampler, is_own=not words)

    def _reachable(self, words: Options) -> Iterator[SamplerSpec]:
        """Yields the samplers that these options give with any temperature, steps or draft."""
        steps = self._own.options.get("steps")
        for for_draft in {False, self.fills_gaps}:
            for numbers in ({}, {"steps": steps or 1}):
                for temperature in ({}, {"temperature": 0}, {"temperature": 1}):
                    with contextlib.suppress(UserError):  # No request could have these either.
                        options = {**words, **numbers, **temperature}
                        yield self.loaded.configure(options=options, fills_gaps=for_draft).sampler
