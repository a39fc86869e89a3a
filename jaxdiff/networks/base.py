"""What a network's file defines: a spec, which describes it, and a decoder, which runs it."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxdiff.errors import UserError, require
from jaxdiff.networks.conditioning import EditHead, MarkovHead, ScalarHead, TimeShift
from jaxdiff.networks.layers import Runtime
from jaxdiff.ops.attention import Visible
from jaxdiff.settings import DataSettings, ModelSettings
from jaxdiff.types import (
    Cache,
    Framing,
    Head,
    Hidden,
    Index,
    Keys,
    Memory,
    Needs,
    Positions,
    Prefix,
    Tokens,
    Vocabulary,
)
from jaxdiff.utils.registry import Registry

Tensors = dict[str, np.ndarray]
SpecClass = TypeVar("SpecClass", bound=type["NetworkSpec"])

NETWORKS: Registry[type["NetworkSpec"]] = Registry("network", replaceable=True)


def register_network(name: str) -> Callable[[SpecClass], SpecClass]:
    """Decorates a NetworkSpec, so that `model.network=NAME` chooses it."""

    def register(spec_class: SpecClass) -> SpecClass:
        require(
            issubclass(spec_class, NetworkSpec) and dataclasses.is_dataclass(spec_class),
            f"The network {name} must be a frozen dataclass that derives from NetworkSpec.",
        )
        NETWORKS.add(name, spec_class)
        spec_class.kind = name
        return spec_class

    return register


@dataclass(frozen=True)
class NetworkRequest:
    """What a run asks of its network."""

    model: ModelSettings
    data: DataSettings
    needs: Needs
    vocabulary: Vocabulary

    @property
    def common_fields(self) -> dict[str, Any]:
        """The fields that every spec has, for a network from scratch."""
        return {
            "vocabulary": self.vocabulary.size,
            "width": self.model.width,
            "heads": self.model.heads,
            "causal": self.model.causal_decoder,
            "timed": self.needs.timed,
            "scalar_head": self.needs.scalar_head,
            "lora_rank": 0,
            **({"edit_head": self.needs.word_kinds} if self.needs.edits else {}),
        }


class NetworkSpec(abc.ABC):
    """A network's architecture, without weights. Workdirs and exports store its fields.

    A subclass is a frozen dataclass with the fields that are annotated below, and any others.
    """

    vocabulary: int
    width: int
    heads: int
    causal: bool
    timed: bool
    scalar_head: bool
    lora_rank: int
    edit_head: int = 0  # its `Needs.word_kinds`; a field only of the networks that can have one
    markov_head: bool = False  # likewise

    kind: ClassVar[str]  # the name that it is registered under
    # The modules whose matrices take adapters and Muon's updates, by their dotted names.
    layer_stacks: ClassVar[tuple[str, ...]]
    # Weights that are frozen with the embedding tables.
    head_weights: ClassVar[tuple[str, ...]] = ()
    # The tables and biases that have a row for each token, if tokens can be added.
    token_weights: ClassVar[tuple[str, ...]] = ()
    framing: ClassVar[Framing] = Framing()
    # Whether the source has weights and positions of its own, or is a prefix of the target.
    has_encoder: ClassVar[bool] = False
    # Whether it names the token at a mask from both sides, and so cannot be causal.
    is_masked_lm: ClassVar[bool] = False
    # The `model_type` in the config.json of the Hugging Face models that it reads.
    model_type: ClassVar[str | None] = None
    # The keys of that config.json, by the fields of the sizes that they give.
    size_keys: ClassVar[Mapping[str, str]] = {}
    # The names in its files of the token embeddings and the head, if it can be `untied`.
    table_names: ClassVar[tuple[str, ...]] = ()
    # Whether its files hold a layer's matrix as [inputs, outputs].
    stores_inputs_first: ClassVar[bool] = False
    # Whether `transformers` runs it as a decoder alone.
    is_causal_lm: ClassVar[bool] = False
    # Whether an export's PyTorch samplers for two_step and mdm can drive it.
    has_torch_samplers: ClassVar[bool] = True

    if TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    @abc.abstractmethod
    def from_scratch(cls, request: NetworkRequest) -> Self:
        """Returns the spec of a new network, with the sizes in the config."""

    @abc.abstractmethod
    def build(self, runtime: Runtime, rngs: nnx.Rngs) -> "Decoder":
        """Returns the Flax module, with initial weights."""

    @abc.abstractmethod
    def forward_flops(self, source: float, target: float) -> float:
        """Returns the FLOPs of the matmuls, for one example of these lengths."""

    def can_cache(self, has_source: bool) -> bool:
        """Returns whether it can have a KV cache, which needs a source that sees no target."""
        return not self.is_masked_lm

    def cache_shape(self) -> tuple[int, int, int]:
        """Returns the layers, heads and depth of a token's keys, if it `is_causal_lm`."""
        raise NotImplementedError

    def attention_depth(self) -> int:
        """Returns the width of one attention head."""
        return self.width // self.heads

    def model_keys(self) -> dict[str, Any]:
        """Returns the values of the config's `model` keys that describe it."""
        return {"width": self.width, "heads": self.heads}

    def length_limits(self, data: DataSettings) -> dict[str, tuple[int, int]]:
        """Returns each table's longest sequence and its rows, by the keys that set the former."""
        return {}

    def check_sizes(self, keys: Mapping[str, str]) -> None:
        """Refuses sizes that do not fit each other. `keys` has the fields' names in their file."""
        return

    def untied(self, changed: Collection[str], vocabulary: int) -> Self | None:
        """Returns the spec in which these tables can change on their own, or None if none can."""
        return None

    @classmethod
    def from_hugging_face(cls, config: Mapping[str, Any]) -> Self:
        """Returns the spec for the config.json of a model of type `model_type`."""
        raise UserError(f"The network {cls.kind} reads no Hugging Face models.")

    def read_hugging_face(self, tensors: Tensors) -> Tensors:
        """Returns a file's tensors under the names of the module's weights, and in their layout.

        Here `.kernel`, `.scale` and `.embedding` all stay `.weight`.
        """
        return tensors

    def with_new_tokens(self, params: Tensors, count: int) -> Tensors:
        """Returns pretrained weights with rows for `count` more tokens."""
        names = params.keys() & self.token_weights
        require(names, f"The network {self.kind} cannot add the {count} tokens that are needed.")
        return params | {name: _with_new_rows(params[name], count) for name in names}

    def hugging_face_config(self, model: ModelSettings) -> dict[str, Any] | None:
        """Returns the config.json by which `transformers` runs these weights, or None for none."""
        return None

    def write_hugging_face(self, tensors: Tensors) -> Tensors:
        """Returns the tensors as a file holds them: the inverse of `read_hugging_face`."""
        return tensors


class Decoder(nnx.Module):
    """A `types.Network` whose ways of decoding are all one call."""

    spec: NetworkSpec
    edit_head: EditHead
    markov_head: MarkovHead

    @abc.abstractmethod
    def __call__(
        self,
        memory: Memory,
        ids: Int[Array, "batch length"],
        positions: Positions,
        mask: Visible,
        cache: Cache = None,
        *,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> tuple[Hidden, Cache]:
        """Reads any number of tokens, each row at positions of its own.

        Args:
            memory: From `encode`. Every token sees all of the source.
            ids: The tokens to read.
            positions: Where they stand, counted from the start of the target.
            mask: Which keys each token sees: the call's tokens, or with a cache its slots.
            cache: From `start_cache` or an earlier call. The tokens go into consecutive slots,
                from the position of the row's first one on, and must fit. They replace what was
                there, so rejected drafts need no undoing.
            time: For a `timed` network, the diffusion time.
            dropout: A key for each row; None turns dropout off.

        Returns:
            The last layer's states, and the new cache if there was one.
        """

    @abc.abstractmethod
    def encode(self, source: Tokens, dropout: Keys | None = None) -> Memory:
        """Returns whatever of the source can be computed once, for all passes."""

    @abc.abstractmethod
    def head(self) -> Head:
        """Returns the projection from the states to logits."""

    def add_conditioning(self, runtime: Runtime, rngs: nnx.Rngs) -> None:
        """Adds the time's embedding and the further heads, where the spec asks for them."""
        spec = self.spec
        if spec.timed:
            self.time_shift = TimeShift(spec.width, runtime, rngs)
        if spec.edit_head:
            self.edit_head = EditHead(spec.width, spec.edit_head, runtime, rngs)
        if spec.scalar_head:
            self.scalar_head = ScalarHead(spec.width, runtime, rngs)

    def scalar(self, hidden: Hidden) -> Float[Array, "batch length"]:
        """Returns a number for each position, if the spec has a `scalar_head`."""
        require(
            hasattr(self, "scalar_head"),
            f"The network {self.spec.kind} has no scalar head, which insertion needs.",
        )
        return self.scalar_head(hidden)

    def edits(self, hidden: Hidden) -> tuple[Float[Array, "batch length scores"], Hidden, Hidden]:
        """What its `edit_head` says, if the spec has one."""
        return self.edit_head(hidden)

    def markov(self, hidden: Hidden, previous: Hidden) -> Hidden:
        """Returns what its `markov_head` adds to the states of masks, or zeros if it has none."""
        if not self.spec.markov_head:
            return jnp.zeros_like(hidden)
        return self.markov_head(hidden, previous)

    def start_cache(self, memory: Memory, length: int) -> Cache:
        """Returns an empty KV cache with `length` slots."""
        raise UserError(f"The network {self.spec.kind} has no cache, which this sampler needs.")

    def cache_slots(self, memory: Memory, cache: Cache) -> int:
        """Returns the `length` that the cache was started with."""
        raise NotImplementedError

    def decode(
        self,
        memory: Memory,
        tokens: Tokens,
        time: Float[Array, "batch"] | None = None,
        dropout: Keys | None = None,
    ) -> Hidden:
        """Returns the last layer's states for whole rows, with no cache."""
        positions = jnp.arange(tokens.ids.shape[1])[None]
        mask = Prefix(tokens.length, self.spec.causal)
        hidden, _ = self(memory, tokens.ids, positions, mask, time=time, dropout=dropout)
        return hidden

    def extend(
        self, memory: Memory, cache: Cache, token: Int[Array, "batch"], position: Index
    ) -> tuple[Float[Array, "batch width"], Cache]:
        """Reads one token a row, which sees the slots up to its own."""
        positions = jnp.reshape(position, (-1, 1))
        mask = jnp.arange(self.cache_slots(memory, cache)) <= positions[..., None]
        hidden, cache = self(memory, token[:, None], positions, mask, cache)
        return hidden[:, 0], cache


def _with_new_rows(table: np.ndarray, count: int) -> np.ndarray:
    """Returns the table with rows that have the others' mean and covariance, or a bias their mean.

    At the mean itself a token could never have the largest logit while the table is frozen.
    """
    table = np.asarray(table, np.float32)
    if table.ndim == 1:
        return np.pad(table, (0, count), mode="mean")
    mean = table.mean(axis=0)
    some = table[:: -(-len(table) // 4096)]
    mixture = np.random.RandomState(0).normal(0, len(some) ** -0.5, (count, len(some)))
    return np.concatenate([table, mean + mixture @ (some - mean)], dtype=np.float32)
