"""What the trainer, the methods and the networks hand to one another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, Shaped, UInt8

Keys = Key[Array, "batch"]
Hidden = Float[Array, "batch length width"]
Canvas = Int[Array, "batch canvas"]  # a row of fixed width, on which pads count as tokens
Places = Bool[Array, "batch canvas"]
Positions = Int[Array, "#batch length"]
Mask = Bool[Array, "#batch #queries keys"]
Count = int | Int[Array, "..."]  # an array if it is an argument of the compiled program
Index = Int[Array, "..."]  # a step's number: one for all rows, or a column with one for each
Params = dict[str, Array]  # a network's weights, by their dotted names
# Trees of arrays with the batch axis first.
Memory = Any  # a network's encoding of the source
Cache = Any  # its keys and values for the tokens read so far
# From a key and a level in [0, 1) for each row, which says how much noise to take: a draw.
Estimate = Callable[[Keys, Float[Array, "batch"]], Float[Array, "batch"]]


@dataclass(frozen=True)
class Vocabulary:
    """The number of tokens, and the ids of those with a role."""

    size: int
    pad: int
    bos: int
    eos: int
    mask: int | None = None
    blank: int | None = None

    @property
    def mask_id(self) -> int:
        """`mask`, for a method that has asked for one in its Needs."""
        assert self.mask is not None, "The vocabulary has no mask token."
        return self.mask

    @property
    def control(self) -> tuple[int, ...]:
        """The ids that are never part of a text."""
        return tuple(
            i for i in (self.pad, self.bos, self.eos, self.mask, self.blank) if i is not None
        )


@dataclass(frozen=True)
class Framing:
    """The control tokens that a network expects around a text, by their roles or their ids.

    The defaults are BART's: a source is `<s> x </s>`, and the decoder starts from `</s>`. With no
    tokens around it, a source is a text to go on from, and one that is too long keeps its end.
    `opening` is what `arm` reads before a text, if not `decoder_start` and `<s>`. An empty one
    makes it go on from the source's last token.
    """

    before_source: tuple[str | int, ...] = ("bos",)
    after_source: tuple[str | int, ...] = ("eos",)
    decoder_start: str = "eos"
    opening: tuple[str, ...] | None = None
    whole_pairs: bool = False  # If so, training leaves out a pair that is too long, and cuts none.
    strips_source: bool = False  # if the network has never seen white space at a source's ends

    def around_source(self, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
        """Returns the ids before a source, and those after it."""
        before, after = (
            [getattr(vocabulary, token) if isinstance(token, str) else token for token in side]
            for side in (self.before_source, self.after_source)
        )
        return before, after


@dataclass(frozen=True)
class Stock:
    """How its authors' code runs a model that jaxdiff did not train."""

    # The tokens that the decoder is given: its start token, and any forced one. If there are none,
    # the model goes on from its source, and lengths and repeats count the source too.
    opening: tuple[int, ...]
    forbidden: tuple[int, ...]  # such as the tokens that jaxdiff added
    forces_end: bool  # whether the last token that `max_length` allows is always the end token
    positions: int
    other_ends: tuple[int, ...] = ()  # tokens that end a text as the end token does
    unlearned: tuple[int, ...] = ()  # those whose logits were never trained, such as MDLM's mask
    own_tokens: int = 0  # how many it has embeddings for, if jaxdiff added any


CHANGES = 7  # that keep a word's letters: see `diffusion.word_jumps`


@dataclass(frozen=True)
class Lexicon:
    """What `edit` needs to jump by words. Rows of tokens are padded with −1."""

    digest: str  # of the arrays, in whose place it is compared
    letters: UInt8[np.ndarray, "vocabulary bytes"] = field(compare=False)  # padded with 0
    begins_with_letter: Bool[np.ndarray, "vocabulary"] = field(compare=False)
    ends_with_letter: Bool[np.ndarray, "vocabulary"] = field(compare=False)
    # With a capital, in upper case, in lower case, and with its leading space added or taken away.
    respellings: Int[np.ndarray, "4 vocabulary tokens"] = field(compare=False)
    table: Int[np.ndarray, "entries pieces"] = field(compare=False)


@dataclass(frozen=True)
class Task:
    """What a method knows of the data. Lengths are in tokens, without the start and end tokens."""

    vocabulary: Vocabulary
    room: int  # the maximum length of a target
    longest_target: int
    mean_target: float
    framing: Framing = Framing()
    stock: Stock | None = None
    phrases: bytes = field(default=b"", repr=False)  # as `sampling.phrases` packs them
    spelling: bytes = field(default=b"", repr=False)  # `Words.spelling` in int32, to train `edit`
    pass_width: int | None = None  # positions known to be enough for a text and its gap slots
    # The batch size that sets a sampler's shapes, if rows are to move between batches of others.
    shaping_rows: int | None = None
    is_open_ended: bool = False  # whether `room` is all the network's, and far more than is used
    shared_positions: int = 0  # If not 0, the source and the text together may take so many.
    lexicon: Lexicon | None = field(default=None, repr=False)

    @property
    def decoder_start(self) -> int:
        """The token that a decoder reads when it predicts `<s>`."""
        return getattr(self.vocabulary, self.framing.decoder_start)

    @property
    def opening(self) -> tuple[int, ...]:
        """The tokens that `arm` is given before a text. With none it goes on from the source."""
        if self.stock:
            return self.stock.opening
        if self.framing.opening is None:
            return self.decoder_start, self.vocabulary.bos
        return tuple(getattr(self.vocabulary, role) for role in self.framing.opening)

    @property
    def ends(self) -> tuple[int, ...]:
        """The tokens that end a text."""
        return self.vocabulary.eos, *(self.stock.other_ends if self.stock else ())

    @property
    def added_tokens(self) -> tuple[int, ...]:
        """Those that a stock model was given after its own, which must take no probability."""
        forbidden = self.stock.forbidden if self.stock else ()
        size = self.vocabulary.size
        return tuple(i for i in forbidden if set(range(i, size)) <= set(forbidden))

    @property
    def continues_source(self) -> bool:
        """Whether rules take the source and the output for one text, as for a stock GPT-2."""
        return self.stock is not None and not self.stock.opening

    def room_after(self, source_length: int) -> int:
        """Returns the most tokens of a target. Without an encoder, the source takes some."""
        if self.stock and self.continues_source:
            return min(self.room, self.stock.positions - source_length)
        if self.shared_positions:
            return min(self.room, self.shared_positions - source_length - 2)
        return self.room


@dataclass(frozen=True)
class Needs:
    """What a method asks of the network and the batches."""

    causal: bool | None = False  # None leaves it to model.causal_decoder
    timed: bool = False  # the network is told the time
    scalar_head: bool = False  # it gives a number for each position, beside the logits
    extra_tokens: tuple[str, ...] = ()  # "mask" and "blank"
    full_canvas: bool = False  # targets are padded to `Task.room`, and never trimmed
    infills: bool = False  # the sampler keeps a Prompt's given tokens
    gap_slots: bool = False  # the network reads a mask in each gap, and so twice the positions
    closes_gaps: bool = False  # it learns from drafts, whose closed gaps have no slot
    caches: bool = False  # it keeps keys and values, though the network is not causal
    edits: bool = False  # the network has an edit head, and a text starts as its source
    markov_head: bool = False  # the network has one, if it can
    reads_blocks: bool = False  # a sampler is shown one block at a time, and never the canvas
    table_size: int = 0  # of the task's Lexicon, if it needs one

    @property
    def word_kinds(self) -> int:
        """Among how many kinds of new word the edit head chooses, or 0 if there is no such head."""
        return 1 + CHANGES + self.table_size if self.table_size else int(self.edits)


class Tokens(NamedTuple):
    """Rows of different lengths, padded on the right."""

    ids: Int[Array, "batch length"]
    length: Int[Array, "batch"]


class Prefix(NamedTuple):
    """An attention mask under which a row's first `length` keys are visible.

    It is the one kind that cuDNN takes at full speed. If `causal`, query i sees no key past i.
    """

    length: Int[Array, "batch"]
    causal: bool = False


class Batch(NamedTuple):
    """Training rows, before any noise."""

    source: Tokens  # with its start and end tokens; zero columns wide where there is no source
    target: Tokens  # clean, without them
    is_cut: Bool[Array, "batch"] | None = None  # None if no target is

    @property
    def has_end(self) -> Bool[Array, "batch"]:
        """Whether a target is whole. Of one that was cut, nothing after its tokens is known."""
        return jnp.ones(len(self.target.length), bool) if self.is_cut is None else ~self.is_cut

    def known(self, width: int) -> Places:
        """Returns the places of the canvas `y </s> …` that hold a known token."""
        return self.has_end[:, None] | (jnp.arange(width) < self.target.length[:, None])


class Deletion(NamedTuple):
    """Sparse targets: each deleted position of the clean text names its gap.

    Gap i lies before remaining token i.
    """

    remaining: Tokens
    deleted: Bool[Array, "batch length"]
    gap: Int[Array, "batch length"]

    def within(self, room: int) -> "Deletion":
        """With the remaining tokens in a buffer of `room` columns."""
        return self._replace(remaining=Tokens(self.remaining.ids[:, :room], self.remaining.length))


class Prompt(NamedTuple):
    """The source, and any tokens that the output must keep."""

    source: Tokens
    given: Tokens
    open_gaps: Bool[Array, "batch room+1"]  # gap i lies before given token i
    expected: Float[Array, "batch"]  # about how many tokens to add; 0 if the user did not say


class Words(NamedTuple):
    """What a sampler knows of words, to leave a Prompt's as they are and to repeat none."""

    ends: Bool[Array, "batch room+1"]  # the gaps that follow a given word
    starts: Bool[Array, "vocabulary"]  # the tokens that begin with white space
    joins: Bool[Array, "vocabulary"]  # those that would become part of a word before them
    spelling: Int[Array, "vocabulary"]  # one id for the tokens that differ in case or spaces alone


class Output(NamedTuple):
    """What a sampler wrote, without control tokens."""

    tokens: Tokens
    unfinished: Bool[Array, "batch"]  # ran out of steps or room


class Loss(NamedTuple):
    """Per example. The trainer divides the summed total by the summed weight, once a step."""

    total: Float[Array, "batch"]
    weight: Float[Array, "batch"]
    terms: dict[str, Float[Array, "batch"]]  # logged like the total
    counts: dict[str, Bool[Array, "batch"]]  # logged as a number of rows


GROUP = 32  # inputs whose weights share a scale in int8
TIMED_TOKENS = (1, 4, 16)  # the numbers of tokens at which a pass's cost is measured


class Matrix(NamedTuple):
    """A layer's weights as a sampler reads them: see `ops.projection`."""

    values: Shaped[Array, "*outputs inputs"]
    scales: Float[Array, "*outputs groups"] | None = None  # if the values are int8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    """The bits of a Matrix, as the CPU kernels read them: see `ops.cpu.panels`."""

    values: Shaped[Array, "streams panels rounds 32 inputs_a_step"]
    scales: Shaped[Array, "panels groups 32"]
    dtype: str = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    inputs: int = field(metadata={"static": True})
    wanted: Bool[Array, "batch length"] | None = None  # Other tokens are read as zeros.


class Standardized(NamedTuple):
    """A table in int8, whose rows are mean + spread ⊙ the rows of `matrix`."""

    matrix: Matrix | Panels
    mean: Float[Array, "width"]
    spread: Float[Array, "width"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int16Matrix:
    """A matrix in 16-bit integers, as training multiplies it on a CPU: see `ops.cpu.int16`."""

    pairs: Shaped[Array, "half_panels pairs_of_inputs 16"]
    scales: Float[Array, "panels blocks 32"]
    outputs: int = field(metadata={"static": True})


class Frozen(NamedTuple):
    """A matrix that does not train, rounded once for the forward pass and once for the backward."""

    forward: Int16Matrix
    backward: Int16Matrix
    rows: Float[Array, "outputs inputs"] | None = None  # if it also embeds tokens


Packed = Matrix | Panels | Standardized | Frozen
Table = Float[Array, "vocabulary width"] | Packed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    """The vocabulary projection, left unapplied so that it can be fused with what follows."""

    # In float32, since a gradient summed in bfloat16 stops growing.
    table: Float[Array, "vocabulary width"]
    bias: Float[Array, "vocabulary"]
    dtype: str = field(default="float32", metadata={"static": True})  # of the products
    kernel: bool = field(default=False, metadata={"static": True})  # fused, on a GPU
    packed: Packed | None = None  # the table as a sampler reads it, which may be in int8
    rounded: str = field(default="", metadata={"static": True})  # any type of `ops.rounded`


class Network(Protocol):
    """All that a method sees of a network.

    `dropout` holds a key for each row in training; None turns dropout off. The package's networks
    derive `decode` and `extend` from one more general call: see `networks.base.Decoder`.
    """

    def encode(self, source: Tokens, dropout: Keys | None = None) -> Memory:
        """Whatever of the source can be computed once, for all passes."""

    def decode(
        self,
        memory: Memory,
        tokens: Tokens,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> Hidden:
        """The last layer's states for whole rows."""

    def head(self) -> Head:
        """The projection from those states to logits."""

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        """A number for each position, for the methods that ask for a `scalar_head`."""

    def start_cache(self, memory: Memory, length: int) -> Cache:
        """An empty cache with `length` slots."""

    def extend(
        self, memory: Memory, cache: Cache, token: Int[Array, "batch"], position: Index
    ) -> tuple[Float[Array, "batch width"], Cache]:
        """Returns the state at `token`, and the cache that now holds it.

        Under `run_sampler` all rows share the position. A `Decoder` also takes one for each row.
        """


@runtime_checkable
class WindowNetwork(Network, Protocol):
    """A network that reads several tokens under any mask, as `networks.base.Decoder` explains."""

    def __call__(
        self,
        memory: Memory,
        ids: Int[Array, "batch length"],
        positions: Positions,
        mask: Mask,
        cache: Cache = None,
        *,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, Cache]:
        """The last layer's states, and the new cache if there was one."""


@runtime_checkable
class SkippingNetwork(WindowNetwork, Protocol):
    """A network whose pass costs by the tokens that are wanted, and not by those that it has."""

    @property
    def pass_costs(self) -> Float[Array, "timed"]:
        """Of a pass with each number of TIMED_TOKENS, on this machine."""

    def only(self, wanted: Bool[Array, "batch length"]) -> WindowNetwork:
        """The network for one call, whose other tokens no token may see, and mean nothing."""


class MarkovNetwork(WindowNetwork, Protocol):
    """A network whose guess at a mask may depend on the token before it."""

    def markov(self, hidden: Hidden, previous: Hidden) -> Hidden:
        """Returns what to add to the masks' states, given the embeddings of those tokens."""


class DraftingNetwork(WindowNetwork, Protocol):
    """A left-to-right network with a drafter, which has read whatever is in the cache."""

    @property
    def draft_masks(self) -> int:
        """The most tokens that it guesses at once."""

    def draft(
        self,
        memory: Memory,
        cache: Cache,
        anchor: Int[Array, "batch 1"],
        position: Int[Array, "batch 1"],
        masks: int,
    ) -> tuple[Hidden, Cache]:
        """Returns the states that guess the `masks` tokens after the newest one, and the cache."""


class Sampler(NamedTuple):
    """A reverse process on one batch of prompts, for the driver to run.

    `SamplerSpec.bind` makes one, and documents its functions; `draft` is that class's `preview`.
    With several `candidates`, the state has that many rows in turn for each prompt, and the driver
    chooses among their outputs.
    """

    steps: Count
    init: Callable[[], Any]
    step: Callable[[Any, Index, Keys], Any]
    finish: Callable[[Any], Output]
    done: Callable[[Any], Bool[Array, "batch"] | None] | None = None
    draft: Callable[[Any], Tokens] | None = None
    candidates: int = 1
    same_keys: bool = False
    so_far: Callable[[Any], tuple[Tokens, Int[Array, "batch"]]] | None = None
    log_probabilities: Callable[[Any], Float[Array, "batch length"] | None] | None = None
    waits: Callable[[Any], Bool[Array, "batch"] | None] | None = None
    refresh: Callable[[Any, Index, Keys], Any] | None = None
    abandon: Callable[[Any, Bool[Array, "batch"]], Any] | None = None


class Method(Protocol):
    """A frozen dataclass whose fields are the config's `method` section."""

    @property
    def title(self) -> str:
        """For the model card."""

    @property
    def options(self) -> Callable[..., Any]:
        """Makes the `options` of `sampler` from the keys of the config's `sample` section."""

    @property
    def needs(self) -> Needs:
        """What it asks of the network and the batches."""

    def loss(
        self, task: Task, net: Network, batch: Batch, keys: Keys, progress: Float[Array, ""]
    ) -> Loss:
        """Noises the batch and scores the network. `progress` goes from 0 to 1 over a run."""

    def sampler(self, task: Task, net: Network, prompt: Prompt, options: Any) -> Sampler:
        """Encodes the prompt, and returns the steps that write its outputs."""


class CanvasLayout(NamedTuple):
    """How a masked diffusion method lays a text out."""

    width: int
    starts_with_bos: bool
    filler: int | None  # what stands after `</s>`; None under CTC, where places are not tokens


@runtime_checkable
class CanvasMethod(Protocol):
    """A method whose network fills the masks of a canvas."""

    @property
    def revises(self) -> bool:
        """Whether the network has learned to correct the tokens that it reads."""

    def canvas_layout(self, task: Task) -> CanvasLayout:
        """Returns the layout of its canvas."""

    def denoise(
        self, task: Task, net: Network, memory: Memory, canvas: Canvas, rows: Array | None = None
    ) -> Hidden:
        """Returns the state that predicts each place, in the flagged `rows` or in all."""


@runtime_checkable
class Deleting(Protocol):
    """A method whose network reads only what the noise leaves.

    The trainer calls `delete` with the keys that `loss` will get, groups rows by what remains of
    them, and narrows `task.room` to each group's width.
    """

    def delete(self, task: Task, clean: Tokens, keys: Keys) -> Deletion:
        """The deletion that `loss` makes with these keys."""


@runtime_checkable
class Closing(Protocol):
    """A method that `closes_gaps`. The trainer groups its rows, and sets `task.pass_width`."""

    def pass_length(self, task: Task, clean: Tokens, keys: Keys) -> Int[Array, "batch"]:
        """The positions that `loss` reads with these keys."""


@runtime_checkable
class Aligned(Protocol):
    """A method whose drafts line up with the gold text, position by position."""

    def path_losses(
        self, task: Task, net: Network, batch: Batch, keys: Keys
    ) -> Float[Array, "2 batch"]:
        """Exposure bias: the loss on its own drafts, and on the gold text under the same masks."""


@runtime_checkable
class HasLikelihood(Protocol):
    """A method that gives −log p(target | source), or an upper bound on it."""

    @property
    def is_exact(self) -> bool:
        """If so, the estimate depends on neither its keys nor its level."""

    def likelihood(self, task: Task, net: Network, batch: Batch) -> Estimate:
        """Encodes the source. Over keys and uniform levels, the estimate's mean is the figure."""
