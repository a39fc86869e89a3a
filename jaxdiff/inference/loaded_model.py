"""A model in memory: its weights as a sampler reads them, and the settings of a call on it."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh
from jaxtyping import Array

from jaxdiff.config import sampler_for
from jaxdiff.data import in_memory
from jaxdiff.data.chat_templates import checked_variables
from jaxdiff.data.encoding import Encoder
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.distributed import hosts, sharding
from jaxdiff.errors import UserError, require
from jaxdiff.inference.kv_cache import KVCache
from jaxdiff.inference.model_spec import ModelSpec, choose_runtime, sampled_spec
from jaxdiff.inference.prompt_formats import PromptFormat, format_of
from jaxdiff.networks import dflash, lora
from jaxdiff.sampling.base import SamplerSpec
from jaxdiff.sampling.verified import Verified
from jaxdiff.settings import Settings
from jaxdiff.storage import lengths
from jaxdiff.storage.weights import InFiles, as_params
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.types import Params
from jaxdiff.utils.limits import check_limit
from jaxdiff.utils.randomness import fresh_seed
from jaxdiff.utils.values import convert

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
class LoadedModel:
    """Weights with their metadata, of which `jaxdiff.Model` is the public face."""

    metadata: ModelMetadata
    weights: Mapping[str, Array]  # which may still be in their files
    step: int = 0
    folder: Path | None = None
    fingerprint: str = ""  # of the saved weights, by which results name them
    drafter: tuple[dflash.DFlashSpec, Mapping[str, Array]] | None = None
    own_sampler: SamplerSpec | None = None  # a user's, in place of that of the settings
    max_memory: int = 0  # bytes of KV cache on each device, or 0 for whatever the batch needs
    _packed: dict[str, Params] = field(default_factory=dict, init=False)  # by `quantize`
    warm_sizes: set[int] = field(default_factory=set, init=False)  # of a batch
    # The length of the last lone request's source and its KV cache, by `quantize`.
    last_turn: dict[str, tuple[int, KVCache]] = field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls,
        metadata: ModelMetadata,
        weights: Mapping[str, Array],
        step: int = 0,
        folder: Path | None = None,
        fingerprint: str = "",
    ) -> "LoadedModel":
        """Returns the model for weights as training left them, with any adapters merged."""
        spec = sampled_spec(metadata.settings.method, metadata.network_spec)
        merged = weights if spec == metadata.network_spec else lora.merge(dict(weights))
        return cls(metadata._replace(network_spec=spec), merged, step, folder, fingerprint)

    def with_settings(self, settings: Settings) -> "LoadedModel":
        """Returns the same weights under other settings."""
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
