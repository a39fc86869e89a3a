"""The files that `transformers` reads."""

import importlib.resources
import json
from pathlib import Path
from typing import Any

import tokenizers

from jaxdiff.config import sampler_for
from jaxdiff.data.conventions import CHAT_TEMPLATE
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.sampling.base import cap
from jaxdiff.sampling.confidence import Confidence
from jaxdiff.sampling.options import default_options
from jaxdiff.sampling.unmask import Unmask
from jaxdiff.settings import Settings
from jaxdiff.storage import hub, lengths
from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.files import write_json, write_text

SAMPLER = "custom_generate/generate.py"
_OF_SPEED_ALONE = ("window", "drafts", "quantize")  # PyTorch has none of them


def can_run(metadata: ModelMetadata) -> bool:
    """Returns whether `transformers` has the network, and it or torch_sampler.py a sampler."""
    settings = metadata.settings
    spec = metadata.network_spec
    has_sampler = settings.method_name == "arm"
    if settings.method_name in ("two_step", "mdm") and spec.has_torch_samplers:
        in_blocks = settings.method.needs.reads_blocks or settings.sample.sampler == "unmask"
        has_sampler = not in_blocks
    can_be_read_back = spec.model_type is not None
    return has_sampler and can_be_read_back and spec.hugging_face_config(settings.model) is not None


def is_published(metadata: ModelMetadata) -> bool:
    """Returns whether it is written in the format of the published model that it came from."""
    return isinstance(metadata.network_spec, PublishedSpec)


def published_config(metadata: ModelMetadata) -> dict[str, Any]:
    """Returns the config.json that it came with, for weights in float32."""
    origin = metadata.settings.model.pretrained
    config = metadata.network_spec.hugging_face_config(metadata.settings.model) or {}
    changes = {"dtype": "float32", "torch_dtype": "float32"}
    classes = config.get("auto_map")
    if isinstance(classes, dict) and hub.is_id(origin) and not hub.is_local(origin):
        # The code stays with its authors.
        repository = origin.partition("@")[0]
        named = {key: x if "--" in x else f"{repository}--{x}" for key, x in classes.items()}
        config["auto_map"] = named
    return {key: changes.get(key, value) for key, value in config.items()}


def is_left_to_right(metadata: ModelMetadata) -> bool:
    """Returns whether the method writes a token at a time, as `transformers` does."""
    return metadata.settings.method.needs.causal is True


def is_causal_lm(metadata: ModelMetadata) -> bool:
    """Returns whether `transformers` runs it as one text, which goes on from its prompt."""
    return can_run(metadata) and metadata.network_spec.is_causal_lm


def uses_chat(metadata: ModelMetadata) -> bool:
    """Returns whether a source goes through a chat template."""
    return bool(metadata.tokenizer.chat_template and metadata.settings.data.source)


def write_tokenizer(folder: Path, metadata: ModelMetadata) -> None:
    """Writes a tokenizer that gives a source the tokens that it has here."""
    task = metadata.task
    backend = tokenizers.Tokenizer.from_str(metadata.tokenizer.to_json())
    if not uses_chat(metadata) or metadata.tokenizer.fixed_prompt:
        before, after = _around_text(metadata)
        spelt = {token: str(backend.id_to_token(token)) for token in [*before, *after]}
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*map(spelt.get, before), "$A", *map(spelt.get, after)],
            special_tokens=[(name, token) for token, name in spelt.items()],
        )
    if uses_chat(metadata):
        write_text(folder / CHAT_TEMPLATE, metadata.tokenizer.chat_template)
    write_text(folder / "tokenizer.json", backend.to_str())
    conventions = metadata.tokenizer.conventions
    data = metadata.settings.data
    longest = data.max_source_len if data.cut_sources else lengths.longest_source(metadata)
    if task.stock and not data.cut_sources:  # as in the model that it came from
        longest = task.stock.positions
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": longest,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": not (uses_chat(metadata) or metadata.tokenizer.reads_special),
        "clean_up_tokenization_spaces": bool(conventions and conventions.cleans_up),
    }
    if is_causal_lm(metadata):
        settings["padding_side"] = "left"
        if not metadata.tokenizer.chat_template:
            settings["model_max_length"] = longest + len(task.opening)
    if metadata.network_spec.model_type == "qwen2" and not _is_qwens(backend):
        # AutoTokenizer rebuilds this type's tokenizer as Qwen's own, unless this key is there.
        settings["auto_map"] = {"AutoTokenizer": [None, "transformers.PreTrainedTokenizerFast"]}
    write_json(folder / "tokenizer_config.json", settings | _named_tokens(metadata, backend))


def _is_qwens(backend: tokenizers.Tokenizer) -> bool:
    """Returns whether it splits and normalises a text as `Qwen2Tokenizer` does."""
    from transformers import Qwen2Tokenizer  # slow to import

    own, qwens = (json.loads(x.to_str()) for x in (backend, Qwen2Tokenizer().backend_tokenizer))
    return all(own[part] == qwens[part] for part in ("normalizer", "pre_tokenizer"))


def _named_tokens(metadata: ModelMetadata, backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Returns the tokens by role. A chat template may write the base model's, so those win."""
    tokenizer = metadata.tokenizer
    unknown = [tokenizer.id_of(spelling) for spelling in ("<unk>", "[UNK]")]
    ids = {role: getattr(tokenizer.vocabulary, role) for role in ("pad", "bos", "eos", "mask")}
    ids["unk"] = next((token for token in unknown if token in tokenizer.special), None)
    if uses_chat(metadata) and not tokenizer.fixed_prompt:
        del ids["bos"]
    ours = {f"{role}_token": backend.id_to_token(x) for role, x in ids.items() if x is not None}
    return ours | (tokenizer.conventions.named_tokens if tokenizer.conventions else {})


def _around_text(metadata: ModelMetadata) -> tuple[list[int], list[int]]:
    """Returns the tokens before and after a text. A causal model's include its opening."""
    task = metadata.task
    before, after = task.framing.around_source(task.vocabulary)
    if not is_causal_lm(metadata):
        return before, after
    if metadata.settings.data.source:
        return before, [*after, *task.opening]
    return list(task.opening or [task.decoder_start]), []


def write_configs(folder: Path, metadata: ModelMetadata) -> None:
    """Writes config.json, generation_config.json and any sampler, for a model that `can_run`."""
    settings = metadata.settings
    vocabulary = metadata.task.vocabulary
    tokens = {"pad_token_id": vocabulary.pad, "eos_token_id": vocabulary.eos}
    network = metadata.network_spec.hugging_face_config(settings.model) or {}
    network |= {
        "bos_token_id": vocabulary.bos,
        "decoder_start_token_id": metadata.task.decoder_start,
    }
    if is_left_to_right(metadata):
        write_json(folder / "generation_config.json", tokens | _left_to_right(metadata))
    else:
        # With no token to start from, `transformers` fails where it would write nonsense.
        write_json(folder / "generation_config.json", tokens)
        sampler = importlib.resources.files(__package__).joinpath("torch_sampler.py")
        write_text(folder / SAMPLER, sampler.read_text("utf-8"))
        network["jaxdiff"] = sampling_options(settings) | {
            "markov_head": metadata.network_spec.markov_head,
            "seed": settings.seed,
            "room": metadata.task.room,
            "mask_token_id": vocabulary.mask,
            "blank_token_id": vocabulary.blank,
        }
    write_json(folder / "config.json", network | tokens)


def sampling_options(settings: Settings) -> dict[str, Any]:
    """Returns what torch_sampler.py needs to choose a sampler, so that it keeps no tables."""
    method: Any = settings.method
    absent = {*_OF_SPEED_ALONE, *Unmask.defaults().keys() - Confidence.defaults().keys()}
    samplers = {
        name: [key for key in sampler.defaults() if key not in absent]
        for name, sampler in method.samplers.items()
        if sampler is not Unmask and (settings.verifies or not sampler.left_to_right)
    }
    return {
        "method": settings.to_dict()["method"],
        "samplers": samplers,  # in the order in which one stands in for another
        "sample": {key: x for key, x in settings.sample.to_dict().items() if key not in absent},
        "defaults": {key: x for key, x in default_options(method).items() if key not in absent},
    }


def _left_to_right(metadata: ModelMetadata) -> dict[str, Any]:
    sample = metadata.settings.sample
    task = metadata.task
    vocabulary = task.vocabulary
    forbidden = [token for token in vocabulary.control if token != vocabulary.eos]
    settings = _lengths(metadata)
    if sample.no_repeat_ngram_size:
        settings["no_repeat_ngram_size"] = sample.no_repeat_ngram_size
    if sample.repetition_penalty != 1:
        settings["repetition_penalty"] = sample.repetition_penalty
    if task.stock and task.stock.other_ends:
        settings["eos_token_id"] = [vocabulary.eos, *task.stock.other_ends]
    if not task.stock:
        settings["bad_words_ids"] = [[token] for token in forbidden]
    elif task.stock.forces_end:
        settings["forced_eos_token_id"] = vocabulary.eos
    if sample.beams > 1:
        return settings | {
            "num_beams": sample.beams,
            "length_penalty": sample.length_penalty,
            "early_stopping": "never" if sample.exact_stopping else sample.early_stopping,
            "renormalize_logits": not task.stock,
        }
    if sample.greedy:
        return settings
    drawing = {name: getattr(sample, name) for name in ("temperature", "top_k", "top_p")}
    drawing |= {"min_p": sample.min_p} if sample.min_p else {}
    return settings | {"do_sample": True} | drawing


def _lengths(metadata: ModelMetadata) -> dict[str, Any]:
    """Returns the opening and the limits, which for a causal model count only new tokens."""
    sample = metadata.settings.sample
    task = lengths.task_for(metadata, sampler_for(metadata.settings, {}).sampler)
    if task.continues_source:
        limits = {
            key: getattr(sample, key) for key in ("min_length", "max_length", "max_new_tokens")
        }
        return {key: limit for key, limit in limits.items() if limit}
    given = len(task.opening) or 1
    longest = [cap(task.room + 1, sample.steps) + given, sample.max_length]
    longest.append(sample.max_new_tokens and sample.max_new_tokens + 1)
    max_length = min(filter(None, longest))
    if is_causal_lm(metadata):
        settings = {"max_new_tokens": max(max_length - given, 1)}
        if sample.min_length > given:
            settings["min_new_tokens"] = sample.min_length - given
        return settings
    start, *forced = task.opening
    settings = {"decoder_start_token_id": start, "max_length": max_length}
    if forced:
        settings["forced_bos_token_id"] = forced[0]
    if sample.min_length:
        settings["min_length"] = sample.min_length
    return settings
