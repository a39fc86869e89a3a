"""All of a model but its weights and tokenizer: hashable, so that compiled functions can be keyed by it."""

import dataclasses
from dataclasses import dataclass

from ml_collections import ConfigDict

from jaxdiff import hub, networks, sharding
from jaxdiff.config import make_method
from jaxdiff.data import corpus
from jaxdiff.data.tokenizer import LEARNED, Tokenizer, read_backend
from jaxdiff.errors import UserError, require
from jaxdiff.files import read_json
from jaxdiff.networks import Params, Spec, pretrained
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.randomness import root_key
from jaxdiff.types import Method, Network, Task, Vocabulary


@dataclass(frozen=True)
class Blueprint:
    method: Method
    task: Task
    spec: Spec
    runtime: Runtime

    @classmethod
    def of(cls, config: ConfigDict, task: Task, spec: Spec) -> "Blueprint":
        model = config.model
        dtype = model.dtype if model.dtype != "auto" else "float32" if sharding.on_cpu() else "bfloat16"
        head, attention = (model.kernels in (name, "all") for name in ("head", "attention"))
        require(sharding.on_gpu() or model.kernels == "none", "model.kernels needs a GPU. Set it to none.")
        runtime = Runtime(dtype, model.dropout, model.attention_dropout, head, attention, config.train.rematerialize)
        return cls(make_method(config), task, spec, runtime)

    def network(self, params: Params) -> Network:
        return networks.bind(self.spec, self.runtime, params)


def new_tokenizer(config: ConfigDict) -> Tokenizer:
    data = config.data
    if data.tokenizer in LEARNED and config.model.pretrained:  # An export brings the one that was learned for it.
        folder = hub.fetch(config.model.pretrained, [hub.EXPORT_MARKER, *hub.TOKENIZER_FILES])
        require(hub.is_export(folder), f"A pretrained model cannot use data.tokenizer={data.tokenizer}.")
        backend = read_backend(folder)
    elif data.tokenizer in LEARNED:
        backend = corpus.learned_backend(data)
    else:
        backend = read_backend(hub.fetch(data.tokenizer, hub.TOKENIZER_FILES))
    return Tokenizer(backend, make_method(config).needs.extra_tokens)


def new_spec(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model, data = config.model, config.data
    if model.pretrained:
        spec = (_exported_rotary_spec if model.network == "rotary" else _pretrained_spec)(config, vocabulary)
        layers = spec.decoder_layers if isinstance(spec, BartSpec) else spec.layers
        for key, size in {"layers": layers, "width": spec.width, "heads": spec.heads}.items():
            require(
                model[key] in (0, size),
                f"A pretrained model has its own size: set model.{key}={size}, or leave model.pretrained empty.",
            )
        return spec
    if model.network == "rotary":
        needs = make_method(config).needs
        return RotarySpec(
            vocabulary=vocabulary.size,
            width=model.width,
            heads=model.heads,
            layers=model.layers,
            causal=model.causal_decoder,
            timed=needs.timed,
            scalar_head=needs.scalar_head,
            source_sees_target=not (model.encode_source_once or model.causal_decoder),
            neighbours=model.neighbour_embeddings,
            source_positions=data.max_source_len if model.source_positions else 0,
        )
    return BartSpec(
        vocabulary=vocabulary.size,
        width=model.width,
        heads=model.heads,
        hidden_width=4 * model.width,
        encoder_layers=model.layers,
        decoder_layers=model.layers,
        positions=max(data.max_source_len, data.max_target_len),
        causal=model.causal_decoder,
    )


def new_params(config: ConfigDict, spec: Spec) -> Params:
    if config.model.pretrained:
        folder = hub.fetch(config.model.pretrained, hub.MODEL_FILES)
        return (
            pretrained.bart_params(folder, spec)
            if isinstance(spec, BartSpec)
            else pretrained.exported_params(folder, spec)
        )
    return networks.initial_params(spec, root_key(config.seed, "weights"))


def _pretrained_spec(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    name = config.model.pretrained
    spec = pretrained.bart_spec(hub.fetch(name, hub.MODEL_FILES), config.model.causal_decoder)
    for key in ("max_source_len", "max_target_len"):
        require(
            config.data[key] <= spec.positions, f"data.{key} must be at most {spec.positions}, the positions of {name}."
        )
    require(
        set(range(spec.vocabulary, vocabulary.size)) <= set(vocabulary.control),
        f"The tokenizer has {vocabulary.size:,} tokens, but {name} has embeddings for {spec.vocabulary:,}. "
        "Set data.tokenizer to the model's own.",
    )
    return dataclasses.replace(spec, vocabulary=max(spec.vocabulary, vocabulary.size))


def _exported_rotary_spec(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    name, needs = config.model.pretrained, make_method(config).needs
    folder = hub.fetch(name, hub.MODEL_FILES)
    spec = networks.spec_from_json(read_json(folder / hub.EXPORT_MARKER)["network"]) if hub.is_export(folder) else None
    if not isinstance(spec, RotarySpec):
        raise UserError(f"With model.network=rotary, model.pretrained must be an export of one, and {name} is not.")
    wanted = config.model.causal_decoder, needs.timed, needs.scalar_head, vocabulary.size
    require(
        (spec.causal, spec.timed, spec.scalar_head, spec.vocabulary) == wanted,
        f"{name} was made for another method or tokenizer than {config.method.name} has here.",
    )
    features = {"neighbour_embeddings": spec.neighbours, "source_positions": bool(spec.source_positions)}
    for key, value in (features | ({} if spec.causal else {"encode_source_once": not spec.source_sees_target})).items():
        require(config.model[key] == value, f"{name} needs model.{key}={value}.")
    require(
        config.data.max_source_len <= (spec.source_positions or config.data.max_source_len),
        f"data.max_source_len must be at most {spec.source_positions}, the positions of {name}.",
    )
    return spec
