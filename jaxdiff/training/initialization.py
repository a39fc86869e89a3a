"""What a new run starts from: its tokenizer, its network and the weights, pretrained or not."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import tokenizers
from jaxtyping import Array, Key

from jaxdiff import networks
from jaxdiff.data import conventions, corpus
from jaxdiff.data.chat_templates import checked_variables
from jaxdiff.data.tokenizer import LEARNED, Tokenizer, read_backend
from jaxdiff.errors import require
from jaxdiff.model import load
from jaxdiff.networks import NETWORKS, NetworkSpec, pretrained
from jaxdiff.networks.base import NetworkRequest
from jaxdiff.networks.dflash import DFlashSpec
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.settings import FEATURE_KEYS, SIZE_KEYS, DataSettings, ModelSettings, Settings
from jaxdiff.storage import hub, published, stock, workdir
from jaxdiff.storage.lengths import as_read
from jaxdiff.storage.migrate import migrate
from jaxdiff.storage.ownership import is_workdir
from jaxdiff.types import Method, Params, Vocabulary
from jaxdiff.utils.files import read_json
from jaxdiff.utils.randomness import root_key

log = logging.getLogger(__name__)


def new_tokenizer(settings: Settings, rows: DataSettings | None = None) -> Tokenizer:
    """The pretrained model's, one that is named, or one that is learned from `rows` or the data."""
    data = settings.data
    named = None
    if settings.model.pretrained:
        backend, named = _pretrained_tokenizer(settings.model.pretrained, data.tokenizer)
        variables = checked_variables(data.chat_template_kwargs, "data.chat_template_kwargs")
        named = named and named.for_a_run(data.chat and not settings.method.needs.edits, variables)
    elif data.tokenizer in LEARNED:
        backend = corpus.learned_backend(rows or data, data.tokenizer, data.vocabulary_size)
    else:
        backend = _named_backend(data.tokenizer)
    return Tokenizer(backend, settings.method.needs.extra_tokens, conventions=named)


def planned_vocabulary(settings: Settings) -> Vocabulary:
    """Without reading the data: a tokenizer that would be learned is taken at its largest.

    Of a pretrained model the config.json is enough.
    """
    name = settings.model.pretrained
    learned = settings.data.vocabulary_size
    if name:
        learned = stored_spec(name).vocabulary
        has_tokenizer = not hub.is_local(name) or hub.has_tokenizer(Path(name).expanduser())
    else:
        has_tokenizer = settings.data.tokenizer not in LEARNED
    if has_tokenizer:
        return new_tokenizer(settings).vocabulary
    if name and isinstance(stored_spec(name), PublishedSpec):  # It gains no tokens.
        return Vocabulary(learned, pad=0, bos=0, eos=0, mask=learned - 1)
    roles = "pad", "bos", "eos", *settings.method.needs.extra_tokens
    ids = {role: learned + place for place, role in enumerate(roles)}
    return Vocabulary(learned + len(roles), **ids)


def new_network_spec(settings: Settings, vocabulary: Vocabulary, warns: bool = True) -> NetworkSpec:
    """The network of `model.pretrained`, or else `model.network` at the config's sizes."""
    model = settings.model
    needs = settings.method.needs
    data = as_read(settings.method, settings.data)
    request = NetworkRequest(model, data, needs, vocabulary)
    kind = type(stored_spec(model.pretrained)) if needs.edits and model.pretrained else None
    fields = (kind or NETWORKS[model.network]).__dataclass_fields__
    require("edit_head" in fields or not needs.edits, "This network has no field edit_head.")
    if not model.pretrained:
        spec = NETWORKS[model.network].from_scratch(request)
    else:
        # Only the config is fetched, so a model that will not do is refused before its weights are.
        with hub.opened(model.pretrained, hub.CONFIG_FILES) as folder:
            spec = _adapted(folder, request)
            if warns:
                _warn_of_another_form(folder, model.pretrained, settings.method)
    spec = networks.with_markov_head(spec, needs.markov_head)
    check_model_keys(model, spec)
    is_published = isinstance(spec, PublishedSpec)
    is_joint = getattr(settings.method, "joint", False)
    require(
        is_joint or not is_published,
        f"{model.pretrained} is a masked diffusion model. Train it with the word mdm and "
        "method.joint=true, which --config=configs/custom.py:mdm sets for it.",
    )
    require(is_published or not is_joint, "method.joint needs a published diffusion model.")
    require(
        not (spec.is_masked_lm and model.causal_decoder),
        f"{model.pretrained or spec.kind} is a masked language model, which cannot be causal. It "
        "serves mdm, the insertion methods, and two_step with model.causal_decoder=false.",
    )
    require(
        not needs.caches or spec.can_cache(bool(data.source)),
        "method.block_size needs a cache. A masked language model has none, and the rotary network "
        "needs model.neighbour_embeddings=false and, with a source, model.encode_source_once=true.",
    )
    _check_lengths(data, spec, model.pretrained or "the network", needs.gap_slots)
    return dataclasses.replace(spec, lora_rank=settings.train.lora_rank)


def refuse_overruled_keys(
    settings: Settings, keys: Collection[str], saved: Settings | None
) -> None:
    """Refuses those of the `keys` that a user set which `model.pretrained` decides otherwise."""
    name = settings.model.pretrained
    asks_to_learn = "data.tokenizer" in keys and settings.data.tokenizer in LEARNED
    if not name or not (asks_to_learn or "model.network" in keys):
        return
    if saved:  # A run that is resumed no longer needs the model that it began from.
        kind = saved.model.network
    else:
        with hub.opened(name, hub.CONFIG_FILES) as folder:
            kind = _stored_spec(folder).kind
            require(
                _is_ours(folder) or not asks_to_learn,
                f"A pretrained model cannot use data.tokenizer={settings.data.tokenizer}.",
            )
    require(
        "model.network" not in keys or settings.model.network == kind,
        f"model.network={settings.model.network} would do nothing: model.pretrained chooses the "
        f"network, and {name} is a {kind} model.",
    )


def stored_spec(name: str) -> NetworkSpec:
    """The network of a pretrained model. Only its config is fetched."""
    with hub.opened(name, hub.CONFIG_FILES) as folder:
        return _stored_spec(folder)


def new_params(spec: NetworkSpec, pretrained_name: str, seed: int) -> Params:
    """What a pretrained model lacks, such as adapters and new heads, starts as from scratch.

    The others are still in their files, in whatever type: `TrainStep.place` reads them in turn.
    """
    if not pretrained_name:
        return networks.initial_params(spec, root_key(seed, "weights"))
    with hub.opened(pretrained_name, hub.MODEL_FILES) as folder:
        read = _trained_params if is_workdir(folder) else pretrained.mapped_params
        return with_missing_params(spec, read(folder, spec), seed)


def _trained_params(folder: Path, spec: NetworkSpec) -> dict[str, Any]:
    """Returns those of a workdir's weights that `spec` has, with rows for any new tokens."""
    stored = _stored_spec(folder)
    params = dict(jax.device_get(load(folder).params))
    if added := spec.vocabulary - stored.vocabulary:
        params = stored.with_new_tokens(params, added)
    return {name: params[name] for name in networks.param_shapes(spec) if name in params}


def with_missing_params(spec: NetworkSpec, stored: Mapping[str, Any], seed: int) -> Params:
    """Returns the `stored` weights, with initial ones for those that they lack."""
    missing = networks.param_shapes(spec).keys() - stored.keys()

    def initialize_missing(key: Key[Array, ""]) -> Params:
        params = networks.initial_params(spec, key)
        return {name: params[name] for name in missing}

    return {**stored, **jax.jit(initialize_missing)(root_key(seed, "weights"))}


def _is_ours(folder: Path) -> bool:
    return hub.is_export(folder) or is_workdir(folder)


def _stored_model(folder: Path) -> dict:
    if is_workdir(folder):
        with workdir.opening(folder):
            model, settings = workdir.read_stored(folder)
        return model | {"settings": settings}
    marker = read_json(folder / hub.EXPORT_MARKER)
    model, settings = migrate(marker, marker["settings"])
    return model | {"settings": settings}


def _named_backend(name: str) -> tokenizers.Tokenizer:
    with hub.opened(name, hub.TOKENIZER_FILES) as folder:
        return read_backend(folder)


def _pretrained_tokenizer(
    model: str, tokenizer: str
) -> tuple[tokenizers.Tokenizer, conventions.Conventions | None]:
    """Embeddings mean nothing under other ids, so none is learned, and an export keeps its own."""
    folder = hub.fetch(model, [hub.EXPORT_MARKER, *hub.TOKENIZER_FILES])
    if tokenizer != model and (_is_ours(folder) or tokenizer in LEARNED):
        log.info(
            "The tokenizer is that of %s, and data.tokenizer=%s is not read.", model, tokenizer
        )
        tokenizer = model
    if _is_ours(folder):
        return _named_backend(model), conventions.from_json(_stored_model(folder)["conventions"])
    with hub.opened(tokenizer, hub.TOKENIZER_FILES) as files:
        backend, named = stock.read_tokenizer(files, stored_spec(model))
    if tokenizer != model and (folder / "tokenizer.json").is_file():
        own = read_backend(folder).get_vocab()
        require(
            all(own.get(token, number) == number for token, number in backend.get_vocab().items()),
            f"data.tokenizer={tokenizer} numbers its tokens unlike {model}, whose embeddings would "
            "not fit them. An empty data.tokenizer takes the model's own.",
        )
    return backend, named


def _stored_spec(folder: Path) -> NetworkSpec:
    if not is_workdir(folder) and pretrained.model_type(folder) != pretrained.OWN_TYPE:
        found = pretrained.read_spec(folder)
        require(not isinstance(found, DFlashSpec), f"{folder} is a drafter, and cannot be trained.")
        return found
    require(_is_ours(folder), f"{folder} is not a whole export: it has no {hub.EXPORT_MARKER}.")
    model = _stored_model(folder)
    require(
        model["settings"]["method"]["name"] != "drafter",
        f"{folder} is a drafter. Start from the model that it drafts for.",
    )
    return networks.without_adapters(networks.spec_from_json(model["network"]))


def _adapted(folder: Path, request: NetworkRequest) -> NetworkSpec:
    """A Hugging Face model gains what the method needs. Any other must have it already."""
    stored = _stored_spec(folder)
    is_own_type = not stored.model_type
    if not is_workdir(folder):
        pretrained.check_depth(folder, stored)
        is_own_type = pretrained.model_type(folder) == pretrained.OWN_TYPE
    vocabulary = request.vocabulary
    needed = {key: request.common_fields[key] for key in ("causal", "timed", "scalar_head")}
    if request.needs.edits or stored.edit_head:
        needed["edit_head"] = request.needs.word_kinds
    require(
        not (stored.edit_head and request.needs.edits) or stored.edit_head == needed["edit_head"],
        f"{folder} was trained with another method.table_size than this run has.",
    )
    if is_own_type:
        # A table that was once a Hugging Face model's may have spare rows.
        spare_rows = stored.vocabulary - vocabulary.size
        has_the_tokens = spare_rows >= 0 if stored.model_type else spare_rows == 0
        require(
            has_the_tokens and all(getattr(stored, key) == x for key, x in needed.items()),
            f"{folder} was made for another method or tokenizer than this run has.",
        )
        return stored
    require(
        set(range(stored.vocabulary, vocabulary.size)) <= set(vocabulary.control),
        f"The tokenizer has {vocabulary.size:,} tokens, but {folder} has embeddings for "
        f"{stored.vocabulary:,}. Set data.tokenizer to the model's own.",
    )
    return dataclasses.replace(stored, vocabulary=max(stored.vocabulary, vocabulary.size), **needed)


def check_model_keys(model: ModelSettings, spec: NetworkSpec) -> None:
    """A size or a feature that the config asks for must be one that the network has."""
    actual = spec.model_keys()
    for key in SIZE_KEYS if model.pretrained else ():
        size = getattr(model, key)
        require(
            size in (0, actual.get(key, size)),
            f"A pretrained model has its own size: set model.{key}={actual.get(key)}, or leave "
            "model.pretrained empty.",
        )
    for key in FEATURE_KEYS:
        require(
            actual.get(key) or not getattr(model, key),
            f"model.{key} does not apply to {model.pretrained or f'model.network={spec.kind}'}.",
        )


def _check_lengths(data: DataSettings, spec: NetworkSpec, name: str, gap_slots: bool) -> None:
    for keys, (length, limit) in spec.length_limits(data).items():
        is_doubled = gap_slots and "max_target_len" in keys
        remark = " Under method.gap_slots, data.max_target_len counts twice." if is_doubled else ""
        require(
            length <= limit, f"{keys} must be at most {limit}, the positions of {name}.{remark}"
        )


def form_of(name: str) -> dict[str, Any]:
    """Returns the method's keys under which the weights of `name` predict what they were taught."""
    with hub.opened(name, hub.CONFIG_FILES) as folder:
        if not _is_ours(folder):
            spec = _stored_spec(folder)
            return published.method_of(spec, name) if isinstance(spec, PublishedSpec) else {}
        method = _stored_model(folder)["settings"]["method"]
    if method.get("joint"):
        return {key: method[key] for key in ("joint", "shifted", "block_size")}
    form: dict[str, Any] = {key: True for key in ("shifted", "gap_slots") if method.get(key)}
    return form | {"table_size": method["table_size"]} if "table_size" in method else form


def inherited_table(name: str) -> list[list[int]]:
    """Returns the table of edits for which the weights of `name` were trained, if there is one."""
    with hub.opened(name, hub.CONFIG_FILES) as folder:
        return list(_stored_model(folder)["edit_table"]) if _is_ours(folder) else []


def _warn_of_another_form(folder: Path, name: str, method: Method) -> None:
    if not _is_ours(folder):
        return
    before = {"gap_slots": False} | _stored_model(folder)["settings"]["method"]
    for key in sorted({"shifted", "gap_slots"} & before.keys()):
        if getattr(method, key, before[key]) != before[key]:
            log.warning(
                "%s was trained with method.%s=%s. Without that, it starts by predicting "
                "each token one place off.",
                name,
                key,
                before[key],
            )
