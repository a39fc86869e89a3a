"""What every sampler is: a frozen dataclass of settings, and the pure functions that read them."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxdiff.errors import require
from jaxdiff.sampling.token_choice import TokenChoice, is_on, traced
from jaxdiff.types import (
    Count,
    Index,
    Keys,
    Memory,
    Network,
    Output,
    Prompt,
    Sampler,
    Task,
    Tokens,
    Words,
)
from jaxdiff.utils.registry import Registry, config_keys
from jaxdiff.utils.token_rows import repeat_rows

SamplerClass = TypeVar("SamplerClass", bound=type)


class Conditioned(NamedTuple):
    """A trained model with a batch of prompts, whose sources have been encoded."""

    method: Any
    task: Task
    net: Network
    prompt: Prompt
    memory: Memory
    words: Words | None = None


@dataclass(frozen=True)
class SamplerSpec(TokenChoice):
    """A way to generate. A subclass adds its settings as fields, and defines the steps.

    Every array of its state has the rows on its first axis, so that a finished row can be replaced
    while the others go on. `model` is whatever `prepare` returns.
    """

    steps: int = traced(8)

    algorithm: ClassVar[str]  # its name in results, which is by default that of its class
    by_row: ClassVar[bool] = True  # whether the rows of a batch may be at different steps
    left_to_right: ClassVar[bool] = False  # If so, it needs a causal network and fills no gaps.
    same_keys: ClassVar[bool] = False  # If so, every step gets the same key for a row.
    # Options that also work as a column that holds their `off`, so that a server compiles once.
    served_numbers: ClassVar[tuple[str, ...]] = ("top_k", "top_p", "min_p")
    lacks: ClassVar[tuple[str, ...]] = ()  # inherited fields that are no options of its own

    def __init_subclass__(cls, algorithm: str = "") -> None:
        cls.algorithm = algorithm or cls.__name__

    def init(self, model: Any) -> Any:
        """Returns the state before the first step."""
        raise NotImplementedError

    def step(self, model: Any, state: Any, index: Index, keys: Keys) -> Any:
        """Returns the state after each row's step number `index`."""
        raise NotImplementedError

    def finish(self, model: Any, state: Any) -> Output:
        """Returns the texts that the state holds."""
        raise NotImplementedError

    def done(self, model: Any, state: Any) -> Bool[Array, "batch"] | None:
        """Returns the rows whose text no further step changes, or None to take every step."""
        return None

    def waits(self, model: Any, state: Any) -> Bool[Array, "batch"] | None:
        """Returns the rows whose next step is `refresh`, which `step` must leave as they are."""
        return None

    def refresh(self, model: Any, state: Any, index: Index, keys: Keys) -> Any:
        """Returns the state after a rare and costly step, once every unfinished row `waits`."""
        raise NotImplementedError

    def abandon(self, model: Any, state: Any, rows: Bool[Array, "batch"]) -> Any:
        """Returns a state whose steps cost less, since nobody will read the text of these rows."""
        return state

    def preview(self, model: Any, state: Any) -> Tokens:
        """Returns the state as a replay shows it, with any masks."""
        return self.finish(model, state).tokens

    def so_far(self, model: Any, state: Any) -> tuple[Tokens, Int[Array, "batch"]]:
        """Returns the text as a stream shows it, and how many of its first tokens are final."""
        text = self.finish(model, state).tokens
        return text, jnp.zeros_like(text.length)

    def log_probabilities(self, model: Any, state: Any) -> Float[Array, "batch length"] | None:
        """Returns those of the tokens of `finish`, before any temperature or rule, or None."""
        return None

    def max_steps(self, model: Any) -> Count:
        """Returns the number of steps after which a row stops, even if it is not done."""
        return self.steps

    def prepare(self, model: Conditioned) -> Any:
        """Returns what stays the same from step to step."""
        return model

    def encode(self, method: Any, task: Task, net: Network, source: Tokens) -> Memory:
        """Returns the encoding of the source, which all steps share."""
        return net.encode(source)

    def check(self) -> None:
        super().check()
        require(self.steps >= 1, "steps must be at least 1.")

    def writes_on(self, method: Any) -> bool:
        """Returns whether its text may outgrow the targets that such a model was trained on."""
        return False

    def cannot_run(self, method: Any, causal: bool) -> str | None:
        """Returns why it cannot sample from such a model, or None if it can."""
        if self.left_to_right and not (causal and getattr(method, "predicts_next_token", False)):
            return (
                "needs a model that reads from left to right: arm, or two_step or mdm with "
                "method.shifted=true, model.causal_decoder=true and a cross-entropy objective"
            )
        return None

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Returns its options, each with its default."""
        fields = dataclasses.fields(cls)
        return {field.name: field.default for field in fields if field.name not in cls.lacks}

    def bind(self, model: Conditioned) -> Sampler:
        """Returns its functions for this model and these prompts, as the driver runs them."""
        prepared = self.prepare(model)
        return Sampler(
            steps=self.max_steps(prepared),
            init=functools.partial(self.init, prepared),
            step=functools.partial(self.step, prepared),
            finish=functools.partial(self.finish, prepared),
            done=functools.partial(self.done, prepared),
            draft=functools.partial(self.preview, prepared),
            so_far=functools.partial(self.so_far, prepared),
            log_probabilities=functools.partial(self.log_probabilities, prepared),
            waits=functools.partial(self.waits, prepared),
            refresh=functools.partial(self.refresh, prepared),
            abandon=functools.partial(self.abandon, prepared),
            same_keys=self.same_keys,
        )


@dataclass(frozen=True)
class MethodSampler(SamplerSpec, algorithm="own"):
    """The one sampler of a method that defines `options` and `sampler`, and no `samplers`."""

    options: Any = None

    by_row: ClassVar[bool] = False

    def encode(self, method: Any, task: Task, net: Network, source: Tokens) -> Memory:
        return None  # The method does so itself.

    def check(self) -> None:
        if isinstance(self.options, TokenChoice):
            self.options.check()

    def bind(self, model: Conditioned) -> Sampler:
        return model.method.sampler(model.task, model.net, model.prompt, self.options)


SAMPLERS: Registry[type[SamplerSpec]] = Registry("sampler")


def register_sampler(name: str) -> Callable[[SamplerClass], SamplerClass]:
    """Decorates a SamplerSpec, so that `sampler=NAME` chooses it for any model that it suits."""

    def register(sampler_class: SamplerClass) -> SamplerClass:
        require(issubclass(sampler_class, SamplerSpec), f"The sampler {name} is no SamplerSpec.")
        config_keys(sampler_class, f"The sampler {name}")
        SAMPLERS.add(name, sampler_class)
        sampler_class.algorithm = name  # type: ignore[attr-defined]
        return sampler_class

    return register


def has_sampler(method: Any, kind: type[SamplerSpec]) -> bool:
    """Returns whether the method lists a sampler of this kind, and so has all that one needs."""
    return any(issubclass(own, kind) for own in getattr(method, "samplers", {}).values())


def check_one_limit(max_length: int, max_new_tokens: int) -> None:
    """Refuses two limits on a text's length."""
    require(not (max_length and max_new_tokens), "Give max_length or max_new_tokens, and not both.")


def traced_options(sampler: SamplerSpec) -> dict[str, Any]:
    """Returns the options that are to be arguments of the compiled sampler: see `traced`."""
    return {
        field.name: getattr(sampler, field.name)
        for field in dataclasses.fields(sampler)
        if "off" in field.metadata and is_on(getattr(sampler, field.name), field.metadata["off"])
    }


def untraced(sampler: SamplerSpec) -> SamplerSpec:
    """Returns what decides the compiled sampler: it, with None for each traced option."""
    return dataclasses.replace(sampler, **dict.fromkeys(traced_options(sampler)))  # type: ignore[arg-type]


def at_rows(sampler: SamplerSpec, rows: Int[Array, "few"]) -> SamplerSpec:
    """Returns the sampler with the options of just these rows, in their order."""
    columns = {name: x[rows] for name, x in _columns(sampler).items()}
    return dataclasses.replace(sampler, **columns)


def with_copies(
    sampler: SamplerSpec, model: Conditioned, count: int
) -> tuple[SamplerSpec, Conditioned]:
    """Returns both with `count` rows in turn for each prompt, as candidates and beams need."""
    columns, prompt, memory = repeat_rows((_columns(sampler), model.prompt, model.memory), count)
    return dataclasses.replace(sampler, **columns), model._replace(prompt=prompt, memory=memory)


def _columns(sampler: SamplerSpec) -> dict[str, Any]:
    """Returns the options that have a value for each row."""
    return {name: x for name, x in vars(sampler).items() if isinstance(x, jax.Array) and x.ndim}


def cap(count: Count, limit: Count) -> Count:
    """Returns `count`, capped at `limit`. A `limit` of 0 means no cap."""
    if isinstance(count, int) and isinstance(limit, int):
        return min(count, limit or count)
    return jnp.where(limit > 0, jnp.minimum(count, limit), count)
