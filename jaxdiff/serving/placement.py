"""Which compiled sampler answers a request, such that no length and no number compiles another."""

import dataclasses
import functools
import threading
from collections.abc import Sequence

import jax

from jaxdiff.data.infilling import token_kinds
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.inference import memory_budget
from jaxdiff.inference.engine import Group
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.programs import Program, Shared
from jaxdiff.inference.requests import Request, cache_room
from jaxdiff.inference.runner import Batching, Runner
from jaxdiff.sampling.base import SamplerSpec, untraced
from jaxdiff.sampling.block_sampler import BlockSampler
from jaxdiff.sampling.insertion import InsertionSampler
from jaxdiff.serving.limits import MAX_OTHER_SAMPLERS, Limits
from jaxdiff.storage import lengths
from jaxdiff.utils.integers import ceil_divide

_SHORT = 256  # tokens. Where padding costs, requests within this have a runner of their own.


def as_served(sampler: SamplerSpec) -> SamplerSpec:
    """Returns what decides the compiled sampler: it, with None for each number that may vary."""
    unused = ("top_k", "top_p", "min_p") if sampler.greedy else ()
    numbers = [name for name in sampler.served_numbers if name not in unused]
    return dataclasses.replace(untraced(sampler), **dict.fromkeys(numbers))  # type: ignore[arg-type]


class Placement:
    """A model's runners, for sources of up to `width` tokens."""

    def __init__(self, loaded: LoadedModel, limits: Limits, width: int, cache: KVCache) -> None:
        self._loaded = loaded
        self._limits = limits
        self._width = width
        self.mesh = loaded.mesh
        self._cache = cache
        self._runners: dict[SamplerSpec, Sequence[Runner]] = {}  # the shortest first
        self._others = 0
        self._compiling = threading.Lock()

    def room(self, sampler: SamplerSpec) -> int:
        """Returns the most tokens of a text, with any prefix."""
        task = self._loaded.metadata.task
        widest = lengths.widest_task(self._loaded.metadata, sampler)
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
                [self._loaded.metadata.task.vocabulary.pad] * min(self._width, 2), sampler
            )
            runners = [self._runner(program, example) for program in self._programs(sampler)]
            for runner in runners:
                runner.compile(example)
            self._runners[as_served(sampler)] = runners
            self._others += not is_own

    def place(self, request: Request) -> Group:
        """Returns the shortest runner that holds a request, whose sampler must be compiled.

        A request that sets no limit gets the model's own, where the runner has more room.
        """
        model, sampler = self._loaded.metadata, request.sampler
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
        """Returns the one for the longest requests, after any for the short ones."""
        model = self._loaded.metadata
        task = lengths.widest_task(model, sampler)
        spec = self._loaded.spec_for(sampler)
        has_words = isinstance(sampler, InsertionSampler)

        def sized(width: int, room: int) -> Program:
            own_task = dataclasses.replace(task, room=room, shaping_rows=1)
            own_spec = dataclasses.replace(spec, task=own_task)
            return Program(own_spec, as_served(sampler), self.mesh, width, 1, has_words)

        room = self.room(sampler)
        longest = sized(self._width, room)
        # A block sampler reads all of its room.
        short_room = _SHORT if isinstance(sampler, BlockSampler) and task.stock else model.task.room
        short = sized(min(self._width, _SHORT), min(room, short_room))
        return [longest] if longest.can_page or short == longest else [short, longest]

    def _runner(self, program: Program, example: Request) -> Runner:
        """Returns a runner that starts each request by itself, as soon as it comes."""
        kinds = functools.partial(token_kinds, self._loaded.tokenizer)
        shared = Shared.of(program, self._params, kinds)
        size, max_memory = self._limits.batch_size, self._loaded.max_memory
        if program.can_page:
            program = program.paged(self._cache_slots(program))
        else:
            size = min(size, memory_budget.most_requests(max_memory, program, shared, example))
        return Runner(program, shared, self._cache, Batching(size, group_size=1), timed=False)

    def _cache_slots(self, program: Program) -> int:
        """Returns the size of the paged KV cache on each device.

        By default it holds the longest answer in every row, beside two of the longest prompts.
        """
        rows = ceil_divide(self._limits.batch_size, self.mesh.size)
        longest_answer = program.model_spec.task.room + 1
        slots = rows * longest_answer + 2 * self._width
        if self._loaded.max_memory:
            slots = memory_budget.most_slots(self._loaded.max_memory, program)
        # No more could ever be filled.
        return min(slots, (rows + self._limits.cached_prompts) * program.row_slots)

    @functools.cached_property
    def _params(self) -> dict:
        packed = self._loaded.packed(self._loaded.configure().sampler.quantize)
        return jax.device_put(packed, sharding.replicated(self.mesh))
