"""What a published diffusion model has beside its weights: tokens, and its authors' defaults."""

import dataclasses
from pathlib import Path
from typing import Any

import tokenizers

from jaxdiff.data import conventions
from jaxdiff.data.conventions import Conventions
from jaxdiff.data.tokenizer import Tokenizer
from jaxdiff.errors import require, require_choice
from jaxdiff.networks.published import DreamSpec, PublishedSpec
from jaxdiff.storage import hub
from jaxdiff.types import Stock
from jaxdiff.utils import model_files

# Their configs name one of these at most, and their chats may end with any.
_ENDS = ("<|endoftext|>", "<|eot_id|>", "<|im_end|>")
_DREAM_ORDERS = {
    "origin": "random",
    "maskgit_plus": "confidence",
    "topk_margin": "margin",
    "entropy": "entropy",
}


def read_tokenizer(folder: Path, spec: PublishedSpec) -> tuple[tokenizers.Tokenizer, Conventions]:
    """Returns a tokenizer whose control tokens are all the model's own, so that no table grows."""
    if spec.borrowed_tokenizer and not hub.has_tokenizer(folder):
        folder = hub.fetch(spec.borrowed_tokenizer, hub.TOKENIZER_FILES)
    backend, named = conventions.read(folder, chats=spec.is_causal_lm, own_type=True)
    require(named.eos, f"The tokenizer of {folder} names no eos_token.")
    if spec.borrowed_tokenizer:  # GPT-2's has no mask, and a text begins after an end token.
        backend.add_special_tokens(["<|mask|>"])
        named = dataclasses.replace(named, before=(backend.get_vocab()[named.eos],))
    mask = named.named_tokens.get("mask_token")
    if spec.mask_id is not None:
        mask = backend.id_to_token(spec.mask_id) if spec.mask_id in range(spec.vocabulary) else None
    require(
        mask in [token.content for token in backend.get_added_tokens_decoder().values()],
        f"{folder} has no mask token: neither mask_token_id nor mask_token names an added one.",
    )
    roles = {"pad": named.eos, "bos": named.bos or named.eos, "mask": str(mask)}
    variables = dict(spec.template_variables)
    return backend, dataclasses.replace(named, roles=roles, template_variables=variables)


def stock_of(spec: PublishedSpec, tokenizer: Tokenizer, positions: int) -> Stock:
    """Returns how it goes on from a prompt, whether or not it has been fine-tuned."""
    vocabulary = tokenizer.vocabulary
    ends = {tokenizer.id_of(spelling) for spelling in _ENDS} & tokenizer.special
    return Stock(
        opening=(),
        forbidden=(vocabulary.mask_id,),
        forces_end=False,
        positions=positions,
        other_ends=tuple(sorted(ends - {vocabulary.eos})),  # type: ignore[arg-type]
        unlearned=(vocabulary.mask_id,) if spec.borrowed_tokenizer else (),
    )


def method_of(spec: PublishedSpec, name: str) -> dict[str, Any]:
    """Returns the keys of `mdm` that say how the model `name` was trained."""
    path = Path(name).expanduser().resolve() if hub.is_local(name) else Path(name)
    in_cache = path.parent.name == "snapshots"  # The Hub's cache names a model above those.
    block_size = spec.trained_block_size((path.parents[1] if in_cache else path).name)
    return {"joint": True, "shifted": spec.shifted, "block_size": block_size}


def options_of(spec: PublishedSpec, folder: Path) -> dict[str, Any]:
    """Returns its authors' sampler options. Only Dream's sampler reads a generation config."""
    options = {"sampler": "unmask", **spec.sample_defaults}
    path = folder / model_files.GENERATION_CONFIG
    if not (isinstance(spec, DreamSpec) and path.is_file()):
        return options
    given = {key: x for key, x in model_files.read_object(path).items() if x}
    require("alg_temp" not in given, f"{path} sets alg_temp, which is not supported.")
    require_choice(f"alg in {path}", given.get("alg", "origin"), _DREAM_ORDERS)
    options["order"] = _DREAM_ORDERS[given.get("alg", "origin")]
    options["greedy"] = "temperature" not in given
    keys = ["steps", "max_new_tokens", *["temperature", "top_k", "top_p"] * (not options["greedy"])]
    return options | {key: given[key] for key in keys if key in given}
