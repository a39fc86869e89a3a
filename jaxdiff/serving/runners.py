"""Which compiled sampler answers a request, such that no length and no number compiles another."""

import dataclasses
import functools
import threading
from collections.abc import Sequence

import jax

from jaxdiff.data.infilling import token_kinds
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference.engine import Engine
from jaxdiff.inference.kv_cache import KVCache, bytes_a_token
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.runner import Runner
from jaxdiff.inference.scheduler import Group
from jaxdiff.sampling.base import SamplerSpec, untraced
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.insertion import InsertionSampler
from jaxdiff.sampling.left_to_right import LeftToRight
from jaxdiff.sampling.verified import Verified
from jaxdiff.serving.limits import MAX_OTHER_SAMPLERS, Limits
from jaxdiff.storage import lengths
from jaxdiff.utils.integers import ceil_divide

_SHORT = 256  # tokens. Where padding costs, requests within this have a runner of their own.


def as_served(sampler: SamplerSpec) -> SamplerSpec:
    """Returns what decides the compiled sampler: it, with None for each number that may vary."""
    unused = ("top_k", "top_p", "min_p") if sampler.greedy else ()
    numbers = [name for name in sampler.served_numbers if name not in unused]
    return dataclasses.replace(untraced(sampler), **dict.fromkeys(numbers))  # type: ignore[arg-type]


class Runners:
    """A model's runners on the first device, for sources of up to `width` tokens."""

    def __init__(self, engine: Engine, limits: Limits, width: int) -> None:
        self._engine = engine
        self._limits = limits
        self._width = width
        self.mesh = sharding.make_mesh(devices=jax.local_devices()[:1])
        self._cache = self._new_cache()
        self._runners: dict[SamplerSpec, Sequence[Runner]] = {}  # the shortest first
        self._others = 0
        self._compiling = threading.Lock()

    def room(self, sampler: SamplerSpec) -> int:
        """Returns the most tokens of a text, with any prefix."""
        task = self._engine.metadata.task
        widest = lengths.widest_task(self._engine.metadata, sampler)
        room = min(widest.room, self._limits.max_output_tokens)
        return room if task.stock else max(room, task.room)

    def has(self, sampler: SamplerSpec) -> bool:
        """Returns whether the sampler is compiled."""
        return as_served(sampler) in self._runners

    def compile(self, sampler: SamplerSpec, is_own: bool) -> None:
        """Compiles a sampler, while the others go on. Few may be other than the model's own."""
        with self._compiling:
            if self.has(sampler):
                return
            require(
                is_own or self._others < MAX_OTHER_SAMPLERS,
                f"Requests have already had {MAX_OTHER_SAMPLERS} samplers compiled, which is the "
                "most. Start the server with these options as flags.",
            )
            example = Request(
                [self._engine.metadata.task.vocabulary.pad] * min(self._width, 2), sampler
            )
            runners = [self._runner(program) for program in self._programs(sampler)]
            for runner in runners:
                runner.compile(example)
            self._runners[as_served(sampler)] = runners
            self._others += not is_own

    def place(self, request: Request) -> Group:
        """Returns the shortest runner that holds a request, whose sampler must be compiled.

        A request that sets no limit gets the model's own, where the runner has more room.
        """
        model, sampler = self._engine.metadata, request.sampler
        *shorter, longest = self._runners[as_served(sampler)]
        room = cache_room(request, min(lengths.task_for(model, sampler).room, self.room(sampler)))

        def holds(runner: Runner) -> bool:
            has_room = room <= runner.program.model_spec.task.room
            return has_room and len(request.source) <= runner.program.source_width

        runner = next(filter(holds, shorter), longest)
        if runner.program.model_spec.task.room > model.task.room and not lengths.limit_of(sampler):
            most = max(1, lengths.default_new_tokens(model, sampler) - len(request.given))
            sampler = dataclasses.replace(sampler, max_new_tokens=most)  # type: ignore[call-arg]
        return Group(runner, [request._replace(sampler=sampler)])

    def _programs(self, sampler: SamplerSpec) -> list[Program]:
        model = self._engine.metadata
        task = lengths.widest_task(model, sampler)
        spec = dataclasses.replace(self._engine.spec_for(sampler), task=task)
        room = self.room(sampler)
        shapes = {(self._width, room)}
        if self._cache and type(sampler) in (LeftToRight, Verified):
            spec = dataclasses.replace(spec, paged=True)
        elif isinstance(sampler, BlockSampler) and task.stock:  # It reads all of its room.
            shapes.add((min(self._width, _SHORT), min(room, _SHORT)))
        else:
            shapes.add((min(self._width, _SHORT), min(room, model.task.room)))
        has_words = isinstance(sampler, InsertionSampler)
        programs = []
        for width, room in sorted(shapes):
            task = dataclasses.replace(spec.task, room=room, shaping_rows=1)
            sized = dataclasses.replace(spec, task=task)
            programs.append(Program(sized, as_served(sampler), self.mesh, width, 1, has_words))
        return programs

    def _new_cache(self) -> KVCache | None:
        """Returns the pool of a model whose prompt and text are one causal sequence.

        By default it holds the longest answer in every place, beside two of the longest prompts.
        """
        spec, limits = self._engine.sampling_spec, self._limits
        is_one_sequence = spec.network_spec.is_causal_lm and spec.task.opening == ()
        has_drafter = self._engine.drafter or spec.gates_adapters
        if has_drafter or not (is_one_sequence and spec.method.needs.causal):
            require(
                not limits.max_memory,
                "--max_memory sizes the KV cache of a left-to-right decoder with no drafter. For "
                "this model, lower --batch_size or --max_prompt_tokens.",
            )
            return None
        longest_answer = self.room(LeftToRight()) + 1
        capacity = limits.batch_size * longest_answer + 2 * self._width
        if limits.max_memory:
            capacity = limits.max_memory // bytes_a_token(spec) - 1
            least = (self._width + longest_answer + 1) * bytes_a_token(spec)
            require(
                limits.max_memory >= least,
                f"--max_memory must be {ceil_divide(least, 10**6)}MB or more, for the longest "
                "request. Lower --max_prompt_tokens or --max_output_tokens to need less.",
            )
        # No more could ever be filled.
        most = (limits.batch_size + limits.cached_prompts) * (self._width + longest_answer)
        return KVCache(spec, self.mesh, min(capacity, most), limits.cached_prompts)

    def _runner(self, program: Program) -> Runner:
        """Returns a runner that starts each request by itself, as soon as it comes."""
        kinds = token_kinds(self._engine.tokenizer) if program.has_words else None
        shared = Shared(self._params, sharding.place(kinds, sharding.replicated(self.mesh)))
        cache = self._cache if program.model_spec.paged else None
        return Runner(program, shared, self._limits.batch_size, group_size=1, cache=cache)

    @functools.cached_property
    def _params(self) -> dict:
        packed = self._engine.packed(self._engine.configure().sampler.quantize)
        return jax.device_put(packed, sharding.replicated(self.mesh))
