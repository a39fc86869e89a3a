"""A run's settings: a frozen dataclass for each section of the config, with its defaults.

docs/configuration.md explains each key. A workdir that lacks a key gets its default, so a new
key's default must keep the old behaviour.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jaxdiff.types import Method


def only_with(default: Any, **context: Any) -> Any:
    """A field that has an effect only while other fields of its section have these values."""
    return dataclasses.field(default=default, metadata={"only_with": context})


@dataclass(frozen=True)
class WindowSettings:
    """Cuts one column of a source to the words around another."""

    words: int = 0
    column: str = ""
    around: str = ""


@dataclass(frozen=True)
class DataSettings:
    """Where the rows are, and how they become tokens."""

    train: str = ""
    eval: str = ""
    test: str = ""
    teacher: str = ""
    curriculum: str = ""
    damage: str = ""
    source: str = "{source}"
    target: str = "{target}"
    encoding: str = "utf-8"
    format: str = ""
    max_source_len: int = 512
    max_target_len: int = 128
    cut_sources: bool = False  # in generation too, though the network could read more
    source_budget: int = 512
    target_budget: int = 128
    split_documents: bool = only_with(True, source="")
    tokenizer: str = ""
    chat: bool = True
    chat_template_kwargs: str = ""  # in JSON
    vocabulary_size: int = 8192
    window: WindowSettings = WindowSettings()

    @property
    def room(self) -> int:
        """The maximum length of a target, without its start and end tokens."""
        return self.max_target_len - 2


# In a config, a length of 0 is taken from the training rows, up to its budget.
BUDGETS = {"max_source_len": "source_budget", "max_target_len": "target_budget"}


@dataclass(frozen=True)
class ModelSettings:
    """The network, and how it is run."""

    pretrained: str = ""
    network: str = "bart"
    layers: int = 0
    width: int = 0
    heads: int = 0
    encode_source_once: bool = False
    neighbour_embeddings: bool = False
    source_positions: bool = False
    shallow_source: bool = False
    causal_decoder: bool = True  # unless the method needs otherwise
    dropout: float = 0.1
    attention_dropout: float = 0.1
    dtype: str = "auto"
    kernels: str = "auto"


# The keys of `model` that shape a network from scratch. A pretrained one brings its own.
SIZE_KEYS = ("layers", "width", "heads")
FEATURE_KEYS = ("encode_source_once", "neighbour_embeddings", "source_positions", "shallow_source")


@dataclass(frozen=True)
class MeshSettings:
    """How the weights are laid out on the devices."""

    fsdp: int = 1


@dataclass(frozen=True)
class TrainSettings:
    """The batches, the optimiser, and what is logged and saved."""

    steps: int = 10_000
    curriculum_steps: int = 0
    batch_size: int = 512
    microbatch_size: int = 0
    noised_copies: int = 1
    length_buckets: int = 4
    optimizer: str = "adamw"
    learning_rate: float = 5e-5
    warmup_fraction: float = 0.1
    final_rate_fraction: float = 0.0
    weight_decay: float = 0.001
    clip_norm: float = 1.0
    freeze_embeddings: bool = False
    lora_rank: int = 0
    frozen_dtype: str = "float32"
    ema_decay: float = 0.0
    rematerialize: bool = False
    validation_examples: int = -1
    log_every: int = 50
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2


@dataclass(frozen=True)
class EvalSettings:
    """Which rows are scored, and by what."""

    max_examples: int = 0
    batch_size: int = 16
    replays: int = 4
    rouge_l: str = "rouge-score"
    meteor: bool = False
    language: str = "auto"
    group_by_source: bool = False
    glge: bool = False
    judge: str = "openai-community/gpt2"
    infill: bool = False
    edits: bool = False
    tune_threshold: bool = False


@dataclass(frozen=True)
class Settings:
    """All the sections. A function that reads only one or two of them takes just those."""

    seed: int
    preset: str
    method_name: str
    data: DataSettings
    model: ModelSettings
    mesh: MeshSettings
    method: Method
    train: TrainSettings
    sample: Any  # a FrozenConfigDict of flat options, from which `config.sampler_for` chooses
    eval: EvalSettings

    @property
    def verifies(self) -> bool:
        """Whether the model can run `sampler=verified`."""
        return getattr(self.method, "predicts_next_token", False) and self.model.causal_decoder

    def to_dict(self) -> dict[str, Any]:
        """As config.json holds them."""
        values = dataclasses.asdict(dataclasses.replace(self, sample=self.sample.to_dict()))
        values["method"]["name"] = values.pop("method_name")
        return values
