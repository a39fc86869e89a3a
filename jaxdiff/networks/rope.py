"""The frequencies of rotary positions, and the ways of stretching them for longer texts.

Coordinate pair i turns by ω_i = base^(−2i/depth) a position. Each scaling divides some of them by
its `factor`, and takes its settings under the names of Hugging Face's `rope_parameters`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxdiff.errors import require
from jaxdiff.networks import config_values

Frequencies = Float[np.ndarray, "depth/2"]
# `dynamic` stretches only past max_position_embeddings, which no text here reaches.
TYPES = ("default", "dynamic", "linear", "llama3", "yarn")
_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("factor", _ORIGINAL, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _ORIGINAL),
}


def parameters_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings in a config.json, which in `transformers` 4 had them in two keys."""
    given = config_values.section(config, "rope_scaling")
    given = given or config_values.section(config, "rope_parameters")
    # A spec is hashed, and only the types that are refused read a list.
    rope = {key: x for key, x in given.items() if not isinstance(x, list | dict | None)}
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000.0))
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    require(
        rope.get("partial_rotary_factor", config.get("partial_rotary_factor")) in (None, 1),
        "only partial_rotary_factor=1 is supported.",
    )
    has_mscale = rope.get("mscale") and rope.get("mscale_all_dim")
    require(not has_mscale, "YaRN's mscale is not supported.")
    positions = config["max_position_embeddings"]
    if kind in ("llama3", "yarn"):
        rope[_ORIGINAL] = config.get(_ORIGINAL) or rope.get(_ORIGINAL, positions)
    if kind == "yarn":
        rope.setdefault("factor", positions / config_values.number(rope, _ORIGINAL, above=0))
        if "truncate" in given:
            rope["truncate"] = config_values.flag(given, "truncate")
    return rope


def check(pairs: Any) -> None:
    """Refuses a spec's pairs of keys and values, unless they give finite frequencies."""
    are_pairs = isinstance(pairs, tuple) and all(type(x) is tuple and len(x) == 2 for x in pairs)
    require(are_pairs, "rope must be a list of pairs.")
    rope = dict(pairs)
    kind = rope.get("rope_type", "")
    require(kind in TYPES, f"rope_type={kind} is not supported. These are: {', '.join(TYPES)}.")
    for key in ("rope_theta", *_REQUIRED.get(kind, ())):
        require(key in rope, f"rope_type={kind} needs the key {key}.")
        config_values.number(rope, key, above=1 if key == "rope_theta" else 0)
    for key in ("attention_factor", "beta_fast", "beta_slow"):
        config_values.number(rope, key, 0)


def plain(depth: int, base: float) -> Frequencies:
    """Returns ω, rounded as in PyTorch: a last bit can move ModernBERT's logits by 1e-3."""
    half = depth // 2
    return 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)


def frequencies(depth: int, rope: Mapping[str, Any]) -> Frequencies:
    """Returns (1 − s_i)·ω_i + s_i·ω_i/factor, where the scaling gives each pair's share s_i."""
    unscaled = plain(depth, rope["rope_theta"])
    match rope["rope_type"]:
        case "linear":
            share = np.ones_like(unscaled)
        case "llama3":
            share = _llama3_share(unscaled, rope)
        case "yarn":
            share = _yarn_share(depth, rope)
        case _:
            return unscaled
    return ((1 - share) * unscaled + share * unscaled / rope["factor"]).astype(np.float32)


def amplitude(rope: Mapping[str, Any]) -> float:
    """Returns by how much YaRN lengthens queries and keys, to keep attention as sharp."""
    if rope["rope_type"] != "yarn":
        return 1.0
    return rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))


def _llama3_share(unscaled: Frequencies, rope: Mapping[str, Any]) -> Frequencies:
    """Falls from 1 to 0 with the turns that a pair made within the original length."""
    turns = rope["original_max_position_embeddings"] * unscaled / (2 * math.pi)
    return np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1, 0])


def _yarn_share(depth: int, rope: Mapping[str, Any]) -> Frequencies:
    """Rises between the pairs that made `beta_fast` and `beta_slow` turns (Peng et al., 2024)."""

    def pair_that_makes(turns: float) -> float:
        frequency = 2 * math.pi * turns / rope["original_max_position_embeddings"]
        return -depth / 2 * math.log(frequency, rope["rope_theta"])

    first = pair_that_makes(rope.get("beta_fast") or 32)
    last = pair_that_makes(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, depth - 1)
    return np.clip((np.arange(depth // 2) - first) / (last - first or 1e-3), 0, 1)
