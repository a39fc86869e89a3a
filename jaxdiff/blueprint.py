"""All of a model but its weights and tokenizer: hashable, so that compiled functions can be keyed by it."""

import dataclasses
import itertools
from dataclasses import dataclass

from ml_collections import ConfigDict

from jaxdiff import hub, networks, sharding
from jaxdiff.config import make_method
from jaxdiff.data import corpus
from jaxdiff.data.tokenizer import LEARNED, Tokenizer, learn_backend, read_backend
from jaxdiff.errors import require
from jaxdiff.networks import Params, Spec, pretrained
from jaxdiff.networks.bart import BartSpec
from jaxdiff.networks.layers import Runtime
from jaxdiff.networks.rotary import RotarySpec
from jaxdiff.randomness import root_key
from jaxdiff.types import Method, Network, Task, Vocabulary

_ROWS_FOR_TOKENIZER = 200_000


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
        return cls(make_method(config), task, spec, Runtime(dtype, model.dropout, model.attention_dropout))

    def network(self, params: Params) -> Network:
        return networks.bind(self.spec, self.runtime, params)


def new_tokenizer(config: ConfigDict) -> Tokenizer:
    data = config.data
    if data.tokenizer in LEARNED:
        require(not config.model.pretrained, f"A pretrained model cannot use data.tokenizer={data.tokenizer}.")
        rows = itertools.islice(corpus.training_examples(data), _ROWS_FOR_TOKENIZER)
        backend = learn_backend(data.tokenizer, [text for row in rows for text in row], data.vocabulary_size)
    else:
        backend = read_backend(hub.fetch(data.tokenizer, hub.TOKENIZER_FILES))
    return Tokenizer(backend, make_method(config).needs.extra_tokens)


def new_spec(config: ConfigDict, vocabulary: Vocabulary) -> Spec:
    model, data = config.model, config.data
    if model.pretrained:
        return _pretrained_spec(config, vocabulary)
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
        assert isinstance(spec, BartSpec)
        return pretrained.bart_params(hub.fetch(config.model.pretrained, hub.MODEL_FILES), spec)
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
