"""Opens a model that jaxdiff did not train, with its authors' defaults.

A left-to-right one is an `arm`, and a diffusion model an `mdm`.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxdiff import config as configs
from jaxdiff.data import chat_templates, conventions
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import UserError, require
from jaxdiff.networks import NetworkSpec, pretrained
from jaxdiff.networks.dflash import DFlashSpec
from jaxdiff.networks.published import PublishedSpec
from jaxdiff.storage import hub, lengths, published, weights
from jaxdiff.storage.workdir import ModelMetadata, framing_of
from jaxdiff.types import Stock, Task, Vocabulary
from jaxdiff.utils.files import partial_name, read_json
from jaxdiff.utils.model_files import GENERATION_CONFIG

FILES = [*hub.MODEL_FILES, *hub.TOKENIZER_FILES, GENERATION_CONFIG]

# With the values that `transformers` takes when the key is absent.
_SUPPORTED: dict[str, Any] = {
    **{"min_length": 0, "max_length": 0, "max_new_tokens": 0, "no_repeat_ngram_size": 0},
    **{"num_beams": 1, "length_penalty": 1.0, "early_stopping": False},
    **{"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0},
    "repetition_penalty": 1.0,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "decoder_start_token_id")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
}
_NEW_TOKENS = 1024  # if neither limit on the length is given
# Not supported, unless they have these values, which turn them off. No other key changes the text.
_TURNED_OFF: dict[str, Any] = {
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0},
    **{"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "min_new_tokens": 0},
    **{"num_beam_groups": 1, "diversity_penalty": 0, "num_return_sequences": 1},
    **{"renormalize_logits": False, "token_healing": False},
    **{"bad_words_ids": [], "suppress_tokens": [], "begin_suppress_tokens": []},
    **{
        "guidance_scale": 1,
        "penalty_alpha": 0,
        "top_h": 1,
        "sequence_bias": [],
        "stop_strings": [],
    },
    **{"force_words_ids": [], "forced_decoder_ids": [], "constraints": []},
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
}
_OF_DRAWS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
_OF_BEAMS = ("num_beam_groups", "diversity_penalty", "renormalize_logits")


def is_stock(folder: Path) -> bool:
    """Whether `folder` holds a Hugging Face model that is no export of ours, whole or not."""
    marker = folder / hub.EXPORT_MARKER
    ours = marker, partial_name(marker), folder / "model.json", folder / "custom_generate"
    if any(path.exists() for path in ours) or not (folder / "config.json").is_file():
        return False
    return pretrained.model_type(folder) not in (None, pretrained.OWN_TYPE)


def read_spec(folder: Path, name: str) -> NetworkSpec:
    """Refuses a model that cannot write on its own."""
    spec = pretrained.read_spec(folder)
    require(
        not spec.is_masked_lm,
        f"{name} is a masked language model, which writes no text until it is fine-tuned: "
        f"--config=configs/infill.py --config.model.pretrained={name}.",
    )
    require(
        not isinstance(spec, DFlashSpec),
        f"{name} is a drafter. Open the model that it drafts for, and name this as its drafter.",
    )
    return spec


def read_metadata(folder: Path, name: str) -> ModelMetadata:
    """`name` is the model's, as the user gave it."""
    spec = read_spec(folder, name)
    own_tokens = spec.vocabulary
    tokenizer = _tokenizer(folder, spec)
    vocabulary = tokenizer.vocabulary
    require(
        set(range(own_tokens, vocabulary.size)) <= tokenizer.special,
        f"{name} has {vocabulary.size:,} tokens, but embeddings for {own_tokens:,}.",
    )
    spec = dataclasses.replace(spec, vocabulary=max(own_tokens, max(vocabulary.control) + 1))

    config = configs.defaults("mdm" if isinstance(spec, PublishedSpec) else "arm")
    positions = lengths.positions_of(spec, config.data)
    if isinstance(spec, PublishedSpec):
        config.method.update(published.method_of(spec, name))
        options = published.options_of(spec, folder)
        stock = published.stock_of(spec, tokenizer, positions)
    else:
        generation = _generation_config(folder, name)
        options = _options(generation, name)
        stock = Stock(
            opening=_opening(generation, spec, name),
            forbidden=tuple(sorted({vocabulary.pad, *range(own_tokens, spec.vocabulary)})),
            forces_end=_forces_end(generation, vocabulary, name),
            positions=positions,
            other_ends=_other_ends(generation, vocabulary, name),
            own_tokens=own_tokens,
        )

    config.data.tokenizer = name
    dtype = "auto" if is_in_bfloat16(folder) else "float32"
    config.model.update(pretrained=name, network=spec.kind, dtype=dtype)
    config.data.max_source_len = lengths.longest_stock_source(spec, positions)
    config.data.max_target_len = positions
    configs.override(config, {f"sample.{key}": value for key, value in options.items()})
    settings = configs.freeze(config)
    configs.sampler_for(settings, {})  # to refuse a value that is out of range
    room = settings.data.room
    task = Task(vocabulary, room, room, float(room), framing_of(spec, stock, tokenizer), stock)
    return ModelMetadata(settings, tokenizer, spec, task, data_digest="")


def read_tokenizer(
    folder: Path, spec: NetworkSpec
) -> tuple[tokenizers.Tokenizer, conventions.Conventions]:
    """Returns the tokenizer in `folder`, as the model with this network reads it."""
    if isinstance(spec, PublishedSpec):
        return published.read_tokenizer(folder, spec)
    return conventions.read(folder, chats=spec.is_causal_lm)


def _tokenizer(folder: Path, spec: NetworkSpec) -> Tokenizer:
    backend, named = read_tokenizer(folder, spec)
    if named.chat_template:  # A broken one is to be refused before the weights are read.
        chat_templates.render(named, [{"role": "user", "content": "a"}])
    return Tokenizer(backend, ["mask"] * isinstance(spec, PublishedSpec), conventions=named)


def is_in_bfloat16(folder: Path) -> bool:
    """Returns whether config.json says that the weights were so saved."""
    config = read_json(folder / "config.json")
    named = config.get("dtype") or config.get("torch_dtype") or config.get("precision")
    return named in ("bfloat16", "amp_bf16")  # The second is LLaDA's.


def read_drafter(name: str, target: NetworkSpec) -> tuple[DFlashSpec, weights.InFiles]:
    """Returns a DFlash drafter. One for another target is refused before it is fetched."""
    with hub.opened(name, hub.CONFIG_FILES) as folder:
        spec = pretrained.read_spec(folder)
    if not isinstance(spec, DFlashSpec):
        raise UserError(f"{name} is not a DFlash drafter.")
    require(
        spec.suits(target),
        f"{name} drafts for another model: a left-to-right Llama or Qwen of width {spec.width}, "
        f"with {spec.target_depth or 'enough'} layers and {spec.vocabulary:,} tokens.",
    )
    with hub.opened(name, hub.MODEL_FILES) as folder:
        return spec, weights.read_hugging_face(folder, spec)


def _generation_config(folder: Path, name: str) -> dict[str, Any]:
    """The supported keys. Older models keep them in config.json."""
    model = read_json(folder / "config.json")
    if (folder / GENERATION_CONFIG).is_file():
        file = GENERATION_CONFIG
        values = read_json(folder / file)
    else:
        file = "config.json"
        values = {key: model[key] for key in model if key in _SUPPORTED | _TURNED_OFF}
    values = {key: value for key, value in values.items() if value is not None}
    idle = [
        *_OF_DRAWS * (not values.get("do_sample")),
        *_OF_BEAMS * (values.get("num_beams", 1) == 1),
    ]
    for key in sorted(values.keys() & _TURNED_OFF.keys() - set(idle)):
        require(
            values[key] == _TURNED_OFF[key],
            f"The {file} of {name} sets {key}={values[key]}, which is not supported. To run the "
            "model without it, take it out in a copy of the folder.",
        )
    return {key: values.get(key, default) for key, default in _SUPPORTED.items()}


def _options(generation: Mapping[str, Any], name: str) -> dict[str, Any]:
    """As in `transformers`, beam search and drawing each read only their own keys."""
    rules = "min_length", "no_repeat_ngram_size", "repetition_penalty"
    options = {key: generation[key] for key in rules}
    if generation["max_length"] and not generation["max_new_tokens"]:
        options["max_length"] = generation["max_length"]
    else:
        options["max_new_tokens"] = generation["max_new_tokens"] or _NEW_TOKENS
    options["greedy"] = not generation["do_sample"]
    if generation["num_beams"] == 1:
        drawing = ("temperature", "top_k", "top_p", "min_p") if generation["do_sample"] else ()
        return options | {key: generation[key] for key in drawing} | {"sampler": "verified"}
    require(not generation["do_sample"], f"{name} samples within beams, which is not supported.")
    search = {key: generation[key] for key in ("length_penalty", "early_stopping")}
    if search["early_stopping"] == "never":
        search |= {"early_stopping": False, "exact_stopping": True}
    return options | search | {"sampler": "beam", "beams": generation["num_beams"]}


def _opening(generation: Mapping[str, Any], spec: NetworkSpec, name: str) -> tuple[int, ...]:
    forced = generation["forced_bos_token_id"]
    if not spec.has_encoder:
        require(forced is None, f"{name} sets forced_bos_token_id, but has no encoder.")
        return ()
    start = generation["decoder_start_token_id"]
    start = generation["bos_token_id"] if start is None else start
    opening = (start,) if forced is None else (start, forced)
    require(
        all(token in range(spec.vocabulary) for token in opening),
        f"{name} must have tokens of its own as decoder_start_token_id and forced_bos_token_id.",
    )
    return opening


def _forces_end(generation: Mapping[str, Any], vocabulary: Vocabulary, name: str) -> bool:
    forced = generation["forced_eos_token_id"]
    require(
        forced in (None, vocabulary.eos, [vocabulary.eos]),
        f"{name} sets forced_eos_token_id={forced}. Only its tokenizer's end token, "
        f"{vocabulary.eos}, is supported.",
    )
    return forced is not None


def _other_ends(
    generation: Mapping[str, Any], vocabulary: Vocabulary, name: str
) -> tuple[int, ...]:
    given = generation["eos_token_id"]
    ends = given if isinstance(given, list) else [vocabulary.eos if given is None else given]
    require(
        vocabulary.eos in ends,
        f"{name} sets eos_token_id={given}, which lacks its tokenizer's end token, "
        f"{vocabulary.eos}.",
    )
    return tuple(token for token in ends if token != vocabulary.eos)
