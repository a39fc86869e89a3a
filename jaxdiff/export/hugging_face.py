"""The files that stock `transformers` reads."""

import dataclasses
import importlib.resources
from pathlib import Path
from typing import Any

import tokenizers

from jaxdiff.storage.workdir import ModelMetadata
from jaxdiff.utils.files import write_json, write_text

SAMPLER = "custom_generate/generate.py"
_OF_SPEED_ALONE = ("window", "drafts", "quantize")  # PyTorch has none of them


def can_run(metadata: ModelMetadata) -> bool:
    """Whether `transformers` has the network, and it or torch_sampler.py the method's sampler."""
    settings = metadata.settings
    has_sampler = settings.method_name in ("arm", "two_step", "mdm")
    spec = metadata.network_spec
    can_be_read_back = spec.model_type is not None
    return has_sampler and can_be_read_back and spec.hugging_face_config(settings.model) is not None


def is_left_to_right(metadata: ModelMetadata) -> bool:
    """Whether the method writes a token at a time, as stock `generate` does."""
    return metadata.settings.method.needs.causal is True


def write_tokenizer(folder: Path, metadata: ModelMetadata) -> None:
    """It frames a source as training did, and leaves text that spells a special token as text."""
    vocabulary = metadata.task.vocabulary
    backend = tokenizers.Tokenizer.from_str(metadata.tokenizer.to_json())
    ids = {role: getattr(vocabulary, role) for role in ("pad", "bos", "eos", "mask")}
    names = {role: backend.id_to_token(token) for role, token in ids.items() if token is not None}
    framing = metadata.task.framing
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[
            *map(names.get, framing.before_source),
            "$A",
            *map(names.get, framing.after_source),
        ],
        special_tokens=[
            (names[role], ids[role]) for role in {*framing.before_source, *framing.after_source}
        ],
    )
    write_text(folder / "tokenizer.json", backend.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": metadata.settings.data.max_source_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
    }
    write_json(
        folder / "tokenizer_config.json",
        settings | {f"{role}_token": name for role, name in names.items()},
    )


def write_configs(folder: Path, metadata: ModelMetadata) -> None:
    """config.json, generation_config.json and any sampler, for a model that `can_run`."""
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
        # With no token to start from, stock `generate` raises an error where it would write
        # nonsense.
        write_json(folder / "generation_config.json", tokens)
        sampler = importlib.resources.files(__package__).joinpath("torch_sampler.py")
        write_text(folder / SAMPLER, sampler.read_text("utf-8"))
        sample = dataclasses.asdict(settings.sample)
        network["jaxdiff"] = {
            "method": settings.to_dict()["method"],
            "sample": {key: x for key, x in sample.items() if key not in _OF_SPEED_ALONE},
            "verifies": settings.verifies,
            "seed": settings.seed,
            "room": metadata.task.room,
            "mask_token_id": vocabulary.mask,
            "blank_token_id": vocabulary.blank,
        }
    write_json(folder / "config.json", network | tokens)


def _left_to_right(metadata: ModelMetadata) -> dict[str, Any]:
    sample = metadata.settings.sample
    task = metadata.task
    vocabulary = task.vocabulary
    forbidden = [token for token in vocabulary.control if token != vocabulary.eos]
    start, *forced = task.stock.opening if task.stock else (task.decoder_start, vocabulary.bos)
    limits = [task.step_limit(sample.steps) + 1 + len(forced), sample.max_length]
    limits.append(sample.max_new_tokens and sample.max_new_tokens + 1)
    settings = {
        "decoder_start_token_id": start,
        "max_length": min(filter(None, limits)),
    }
    if forced:
        settings["forced_bos_token_id"] = forced[0]
    settings |= {
        key: x for key in ("min_length", "no_repeat_ngram_size") if (x := getattr(sample, key))
    }
    if not task.stock:
        settings["bad_words_ids"] = [[token] for token in forbidden]
    elif task.stock.forces_end:
        settings["forced_eos_token_id"] = vocabulary.eos
    if sample.beams > 1:
        return settings | {
            "num_beams": sample.beams,
            "length_penalty": sample.length_penalty,
            "early_stopping": sample.early_stopping,
            "renormalize_logits": not task.stock,
        }
    if sample.greedy:
        return settings
    drawing = {name: getattr(sample, name) for name in ("temperature", "top_k", "top_p")}
    return settings | {"do_sample": True} | drawing
