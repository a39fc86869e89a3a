"""All of a model but its weights and tokenizer: hashable, so that compiled functions can be keyed by it."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import jax
import tokenizers
from jax.sharding import Mesh
from jaxtyping import Array
from ml_collections import ConfigDict

from jaxdiff import networks
from jaxdiff.config import make_method
from jaxdiff.data import corpus
from jaxdiff.data.tokenizer import LEARNED, Tokenizer, read_backend
from jaxdiff.distributed import sharding
from jaxdiff.errors import require
from jaxdiff.networks import Params, Spec, pretrained
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.gpt2 import Gpt2Spec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.ops import kernel_choice
from jaxdiff.storage import hub
from jaxdiff.types import Method, Network, Task, Vocabulary
from jaxdiff.utils.files import read_json
from jaxdiff.utils.randomness import root_key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    method: Method
    task: Task
    spec: Spec
    runtime: Runtime

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        task: Task,
        spec: Spec,
        mesh: Mesh | None = None,
        training: bool = True,
        check_kernels: bool = True,
    ) -> "Blueprint":
        """For the devices of `mesh`, or else for those that are here."""
        model = config.model
        dtype = model.dtype
        if dtype == "auto":
            dtype = "float32" if sharding.on_cpu(mesh) else "bfloat16"
        dropout, attention_dropout = (model.dropout, model.attention_dropout) if training else (0.0, 0.0)
        use = kernel_choice.Use(dtype, spec.width, spec.heads, attention_dropout)
        fused = kernel_choice.choose(model.kernels, use, sharding.on_gpu(mesh), check_kernels)
        runtime = Runtime(
            dtype, dropout, attention_dropout, "head" in fused, "attention" in fused, config.train.rematerialize
        )
        return cls(make_method(config), task, spec, runtime)

    def network(self, params: Params) -> Network:
        return networks.bind(self.spec, self.runtime, params)


def new_tokenizer(config: ConfigDict) -> Tokenizer:
    data = config.data
    if config.model.pretrained:
        backend = _pretrained_backend(config.model.pretrained, data.tokenizer)
    elif data.tokenizer in LEARNED:
        backend = corpus.learned_backend(data)
    else:
        backend = _named_backend(data.tokenizer)
    return Tokenizer(backend, make_method(config).needs.extra_tokens)


def planned_vocabulary(config: ConfigDict) -> Vocabulary:
    """Without reading the data: a tokenizer that would be learned from it is taken at its largest."""
    if config.model.pretrained or config.data.tokenizer not in LEARNED:
        return new_tokenizer(config).vocabulary
    roles = "pad", "bos", "eos", *make_method(config).needs.extra_tokens
    ids = {role: config.data.vocabulary_size + place for place, role in enumerate(roles)}
    return Vocabulary(config.data.vocabulary_size + len(roles), **ids)


def new_spec(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model = config.model
    if not model.pretrained:
        return _spec_from_scratch(config, vocabulary)
    with hub.opened(model.pretrained, hub.CONFIG_FILES) as folder:  # A model that will not do is refused unfetched.
        return _pretrained_spec(folder, config, vocabulary)


def _pretrained_spec(folder: Path, config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model = config.model
    is_stock = model.network != "rotary" and pretrained.model_type(folder) != pretrained.OWN_TYPE
    spec = (_stock_spec if is_stock else _exported_spec)(folder, config, vocabulary)
    layers = spec.decoder_layers if isinstance(spec, BartSpec) else spec.layers
    for key, size in {"layers": layers, "width": spec.width, "heads": spec.heads}.items():
        require(
            model[key] in (0, size),
            f"A pretrained model has its own size: set model.{key}={size}, or leave model.pretrained empty.",
        )
    if isinstance(spec, RotarySpec):
        _check_features(config, spec)
    else:
        for keys, length in _lengths_read(config).items():
            require(
                length <= spec.positions,
                f"{keys} must be at most {spec.positions}, the positions of {model.pretrained}.",
            )
    if hub.is_export(folder):
        _warn_of_another_shift(config, read_json(folder / hub.EXPORT_MARKER)["settings"]["method"])
    return dataclasses.replace(spec, lora_rank=config.train.lora_rank)


def new_params(config: ConfigDict, spec: Spec) -> Params:
    """What a pretrained model lacks, such as adapters and new heads, starts as it would from scratch."""
    key = root_key(config.seed, "weights")
    if not config.model.pretrained:
        return networks.initial_params(spec, key)
    with hub.opened(config.model.pretrained, hub.MODEL_FILES) as folder:
        stored = pretrained.read_params(folder, spec)
    names = set(stored)

    def missing(key: Array) -> Params:
        return {name: array for name, array in networks.initial_params(spec, key).items() if name not in names}

    return stored | jax.jit(missing)(key)


def _named_backend(name: str) -> tokenizers.Tokenizer:
    with hub.opened(name, hub.TOKENIZER_FILES) as folder:
        return read_backend(folder)


def _pretrained_backend(model: str, tokenizer: str) -> tokenizers.Tokenizer:
    """Embeddings mean nothing under other ids, so an export brings its tokenizer whatever the config names."""
    folder = hub.fetch(model, [hub.EXPORT_MARKER, *hub.TOKENIZER_FILES])
    if hub.is_export(folder):
        if tokenizer not in (model, *LEARNED):
            log.info("The tokenizer is that of %s, and data.tokenizer=%s is not read.", model, tokenizer)
        return read_backend(folder)
    require(tokenizer not in LEARNED, f"A pretrained model cannot use data.tokenizer={tokenizer}.")
    backend = _named_backend(tokenizer)
    if tokenizer != model and (folder / "tokenizer.json").is_file():
        own = read_backend(folder).get_vocab()
        if any(own.get(token, number) != number for token, number in backend.get_vocab().items()):
            log.warning(
                "data.tokenizer=%s numbers its tokens unlike %s, whose embeddings will not fit them. "
                "An empty data.tokenizer takes the model's own.",
                tokenizer,
                model,
            )
    return backend


def _spec_from_scratch(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model, needs = config.model, make_method(config).needs
    common = {"vocabulary": vocabulary.size, "width": model.width, "heads": model.heads, "causal": model.causal_decoder}
    common |= {"timed": needs.timed, "scalar_head": needs.scalar_head}
    if model.network == "rotary":
        return RotarySpec(
            **common,
            layers=model.layers,
            source_sees_target=not (model.encode_source_once or model.causal_decoder),
            neighbours=model.neighbour_embeddings,
            source_positions=config.data.max_source_len if model.source_positions else 0,
        )
    positions = max(_lengths_read(config).values())
    if model.network == "gpt2":
        return Gpt2Spec(**common, layers=model.layers, positions=positions)
    depths = {"encoder_layers": model.layers, "decoder_layers": model.layers}
    return BartSpec(**common, **depths, hidden_width=4 * model.width, positions=positions)


def _lengths_read(config: ConfigDict) -> dict[str, int]:
    """The longest sequences that a table of positions must cover, by the keys that set them."""
    source, target = config.data.max_source_len, config.data.max_target_len
    if config.model.network == "bart":
        return {"data.max_source_len": source, "data.max_target_len": target}
    if config.data.source:
        return {"data.max_source_len + data.max_target_len": source + target}
    return {"data.max_target_len": target}


def _stock_spec(folder: Path, config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model, needs = config.model, make_method(config).needs
    found = pretrained.model_type(folder)
    require(
        found == model.network or found not in networks.KINDS,
        f"{model.pretrained} is a {found} model: set model.network={found}.",
    )
    spec = (pretrained.bart_spec if model.network == "bart" else pretrained.gpt2_spec)(folder, model.causal_decoder)
    require(
        set(range(spec.vocabulary, vocabulary.size)) <= set(vocabulary.control),
        f"The tokenizer has {vocabulary.size:,} tokens, but {model.pretrained} has embeddings for {spec.vocabulary:,}. "
        "Set data.tokenizer to the model's own.",
    )
    size = max(spec.vocabulary, vocabulary.size)
    return dataclasses.replace(spec, vocabulary=size, timed=needs.timed, scalar_head=needs.scalar_head)


def _exported_spec(folder: Path, config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    name, network, needs = config.model.pretrained, config.model.network, make_method(config).needs
    require(
        hub.is_export(folder),
        f"With model.network={network}, model.pretrained must be an export of one, and {name} is not.",
    )
    spec = networks.spec_from_json(read_json(folder / hub.EXPORT_MARKER)["network"])
    kind = networks.kind(spec)
    require(kind == network, f"{name} is a {kind} model: set model.network={kind}.")
    wanted = config.model.causal_decoder, needs.timed, needs.scalar_head
    # A pretrained table may have spare rows.
    fits = spec.vocabulary == vocabulary.size if network == "rotary" else spec.vocabulary >= vocabulary.size
    require(
        fits and (spec.causal, spec.timed, spec.scalar_head) == wanted,
        f"{name} was made for another method or tokenizer than {config.method.name} has here.",
    )
    return spec


def _warn_of_another_shift(config: ConfigDict, trained: dict[str, object]) -> None:
    if "shifted" in trained and config.method.get("shifted", trained["shifted"]) != trained["shifted"]:
        log.warning(
            "%s was trained with method.shifted=%s. Without that, it starts by predicting each token one place off.",
            config.model.pretrained,
            trained["shifted"],
        )


def _check_features(config: ConfigDict, spec: RotarySpec) -> None:
    name = config.model.pretrained
    features = {"neighbour_embeddings": spec.neighbours, "source_positions": bool(spec.source_positions)}
    for key, value in (features | ({} if spec.causal else {"encode_source_once": not spec.source_sees_target})).items():
        require(config.model[key] == value, f"{name} needs model.{key}={value}.")
    require(
        config.data.max_source_len <= (spec.source_positions or config.data.max_source_len),
        f"data.max_source_len must be at most {spec.source_positions}, the positions of {name}.",
    )
