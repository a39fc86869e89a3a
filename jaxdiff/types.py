"""What the trainer, the methods and the networks hand to one another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
from jaxtyping import Array, Bool, Float, Int, Key

Keys = Key[Array, "batch"]
Hidden = Float[Array, "batch length width"]
Memory = Any  # A network's encoding of the source. Like Cache, a tree of arrays with the batch axis first.
Cache = Any


@dataclass(frozen=True)
class Vocabulary:
    size: int
    pad: int
    bos: int
    eos: int
    mask: int | None = None
    blank: int | None = None

    @property
    def control(self) -> tuple[int, ...]:
        """The ids that are never part of a text."""
        return tuple(i for i in (self.pad, self.bos, self.eos, self.mask, self.blank) if i is not None)


@dataclass(frozen=True)
class Task:
    """What a method knows of the data. Lengths are in tokens, without the start and end tokens."""

    vocabulary: Vocabulary
    room: int
    longest_target: int
    mean_target: float


@dataclass(frozen=True)
class Needs:
    """What a method asks of the network and the batches."""

    causal: bool | None = False  # None leaves it to model.causal_decoder
    timed: bool = False
    scalar_head: bool = False
    extra_tokens: tuple[str, ...] = ()
    full_canvas: bool = False  # the loss depends on the width of the target, which may then not be trimmed
    infills: bool = False


class Tokens(NamedTuple):
    """Rows of different lengths, padded on the right."""

    ids: Int[Array, "batch length"]
    length: Int[Array, "batch"]


class Batch(NamedTuple):
    source: Tokens  # with its start and end tokens; zero columns wide where there is no source
    target: Tokens  # clean, without them


class Deletion(NamedTuple):
    """Sparse targets: each deleted position of the clean text names its gap. Gap i lies before remaining token i."""

    remaining: Tokens
    deleted: Bool[Array, "batch length"]
    gap: Int[Array, "batch length"]

    def within(self, room: int) -> "Deletion":
        return self._replace(remaining=Tokens(self.remaining.ids[:, :room], self.remaining.length))


class Prompt(NamedTuple):
    """The source, and any tokens that the output must keep."""

    source: Tokens
    given: Tokens
    open_gaps: Bool[Array, "batch room+1"]  # gap i lies before given token i
    expected: Float[Array, "batch"]  # about how many tokens to add; 0 if the user did not say


class Output(NamedTuple):
    tokens: Tokens
    unfinished: Bool[Array, "batch"]  # ran out of steps or room


class Loss(NamedTuple):
    """Per example. The trainer divides the summed total by the summed weight, once a step."""

    total: Float[Array, "batch"]
    weight: Float[Array, "batch"]
    terms: dict[str, Float[Array, "batch"]]  # logged like the total
    counts: dict[str, Bool[Array, "batch"]]  # logged as a number of rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """The vocabulary projection, left unapplied so that it can be fused with what follows."""

    table: Float[Array, "vocabulary width"]  # in float32, since a gradient summed in bfloat16 stops growing
    bias: Float[Array, "vocabulary"]
    dtype: str = field(default="float32", metadata={"static": True})  # of the products
    kernel: bool = field(default=False, metadata={"static": True})  # whether the GPU kernels apply it


class Network(Protocol):
    """`dropout` holds a key for each row in training; None turns dropout off."""

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Memory: ...

    def decode(
        self, memory: Memory, tokens: Tokens, time: Float[Array, "batch"] | None = None, dropout: Keys | None = None
    ) -> Hidden: ...

    def head(self) -> Head: ...

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]: ...

    def start_cache(self, memory: Memory, length: int) -> Cache: ...

    def extend(
        self, memory: Memory, cache: Cache, token: Int[Array, "batch"], position: Int[Array, ""]
    ) -> tuple[Float[Array, "batch width"], Cache]: ...


class Sampler(NamedTuple):
    """`step` takes the state, the step's index and that step's keys; `done` lets the driver skip the rest.

    `draft` shows a state that `finish` would not, such as a canvas with its masks. With several `candidates`, the state
    has that many rows in turn for each of the prompt's, and the driver chooses among their outputs.
    """

    steps: int
    init: Callable[[], Any]
    step: Callable[[Any, Int[Array, ""], Keys], Any]
    finish: Callable[[Any], Output]
    done: Callable[[Any], Bool[Array, "batch"]] | None = None
    draft: Callable[[Any], Tokens] | None = None
    candidates: int = 1


class Method(Protocol):
    """A frozen dataclass whose fields are the config's `method` section."""

    @property
    def title(self) -> str:
        """For the model card."""

    @property
    def options(self) -> Callable[..., Any]:
        """Makes and checks the sampler's options, a frozen dataclass whose fields are the `sample` section."""

    @property
    def needs(self) -> Needs: ...

    def loss(self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]) -> Loss: ...

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: Any) -> Sampler: ...


@runtime_checkable
class Deleting(Protocol):
    """A method whose network reads only what the noise leaves.

    The trainer calls `delete` with the keys that `loss` will get, groups rows by what remains of them, and narrows
    `task.room` to each group's width.
    """

    def delete(self, task: Task, clean: Tokens, keys: Keys) -> Deletion: ...


@runtime_checkable
class Aligned(Protocol):
    """A method whose drafts line up with the gold text, position by position."""

    def path_losses(self, task: Task, net: Network, batch: Batch, keys: Keys) -> Float[Array, "2 batch"]:
        """The loss when the network reads its own drafts, and when it reads the gold text under the same masks."""
