"""The files that stock `transformers` reads."""

import importlib.resources
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import tokenizers

from jaxdiff.config import make_method
from jaxdiff.networks import Spec, pretrained
from jaxdiff.networks.bart import BartSpec
from jaxdiff.storage.workdir import Description
from jaxdiff.utils.files import write_json, write_text

SAMPLER = "custom_generate/generate.py"


def can_run(spec: Spec) -> TypeGuard[BartSpec]:
    return isinstance(spec, BartSpec) and not (spec.timed or spec.scalar_head)


def is_left_to_right(description: Description) -> bool:
    return make_method(description.config).needs.causal is True


def write_tokenizer(folder: Path, description: Description) -> None:
    """It frames a source as training did, and leaves text that spells a special token as text."""
    vocabulary, backend = description.task.vocabulary, tokenizers.Tokenizer.from_str(description.tokenizer.to_json())
    ids = {role: getattr(vocabulary, role) for role in ("pad", "bos", "eos", "mask")}
    names = {role: backend.id_to_token(token) for role, token in ids.items() if token is not None}
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=[names["bos"], "$A", names["eos"]], special_tokens=[(names[role], ids[role]) for role in ("bos", "eos")]
    )
    write_text(folder / "tokenizer.json", backend.to_str())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": description.config.data.max_source_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings | {f"{role}_token": name for role, name in names.items()})


def bart_tensors(params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    bias = params.pop("final_logits_bias")
    tensors = {
        "model." + pretrained.stock_name(name): x.T if name.endswith(".kernel") else x for name, x in params.items()
    }
    return tensors | {"final_logits_bias": bias[None]}


def write_bart_configs(folder: Path, description: Description, spec: BartSpec) -> None:
    config, vocabulary = description.config, description.task.vocabulary
    tokens = {"pad_token_id": vocabulary.pad, "eos_token_id": vocabulary.eos}
    network: dict[str, Any] = {
        "model_type": "bart",
        "architectures": ["BartForConditionalGeneration"],
        "vocab_size": spec.vocabulary,
        "d_model": spec.width,
        "max_position_embeddings": spec.positions,
        "scale_embedding": spec.scale_embedding,
        "activation_function": "gelu",
        "dropout": config.model.dropout,
        "activation_dropout": config.model.dropout,
        "attention_dropout": config.model.attention_dropout,
        "bos_token_id": vocabulary.bos,
        "decoder_start_token_id": vocabulary.eos,
        "forced_eos_token_id": None,
    }
    for side, layers in (("encoder", spec.encoder_layers), ("decoder", spec.decoder_layers)):
        network |= {
            f"{side}_layers": layers,
            f"{side}_attention_heads": spec.heads,
            f"{side}_ffn_dim": spec.hidden_width,
        }
    if not spec.causal:
        network["is_causal"] = False
    if is_left_to_right(description):
        write_json(folder / "generation_config.json", tokens | _left_to_right(description))
    else:
        # With no token to start from, stock `generate` raises an error where it would write nonsense.
        write_json(folder / "generation_config.json", tokens)
        write_text(
            folder / SAMPLER, importlib.resources.files(__package__).joinpath("torch_sampler.py").read_text("utf-8")
        )
        network["jaxdiff"] = {
            "method": config.method.to_dict(),
            "sample": config.sample.to_dict(),
            "seed": config.seed,
            "room": description.task.room,
            "mask_token_id": vocabulary.mask,
            "blank_token_id": vocabulary.blank,
        }
    write_json(folder / "config.json", network | tokens)


def _left_to_right(description: Description) -> dict[str, Any]:
    sample, vocabulary, most = description.config.sample, description.task.vocabulary, description.task.room + 1
    settings = {
        "decoder_start_token_id": vocabulary.eos,
        "forced_bos_token_id": vocabulary.bos,
        "bad_words_ids": [[token] for token in vocabulary.control if token != vocabulary.eos],
        "max_length": min(sample.steps or most, most) + 2,
    }
    if sample.beams > 1:
        return settings | {
            "num_beams": sample.beams,
            "length_penalty": sample.length_penalty,
            "renormalize_logits": True,
        }
    if sample.greedy:
        return settings
    return settings | {"do_sample": True} | {name: sample[name] for name in ("temperature", "top_k", "top_p")}
