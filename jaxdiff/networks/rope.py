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

Frequencies = Float[np.ndarray, "depth/2"]
# `dynamic` stretches only past max_position_embeddings, which no text here reaches.
TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def parameters_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a config.json, where `transformers` 4 had `rope_theta` and `rope_scaling` apart."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in given.items() if value is not None}
    rope.setdefault("rope_theta", config.get("rope_theta", 10_000.0))
    kind = rope.setdefault("rope_type", rope.pop("type", "default"))
    require(kind in TYPES, f"rope_type={kind} is not supported. These are: {', '.join(TYPES)}.")
    require(
        rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) == 1,
        "only partial_rotary_factor=1 is supported.",
    )
    require(not {"mscale", "mscale_all_dim"} & rope.keys(), "YaRN's mscale is not supported.")
    if kind in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    return rope


def plain(depth: int, base: float) -> Frequencies:
    """Rounded as PyTorch's are. The last bit of one can move ModernBERT's logits by 1e-3."""
    half = depth // 2
    return 1 / np.float32(base) ** (np.arange(half, dtype=np.float32) / half)


def frequencies(depth: int, rope: Mapping[str, Any]) -> Frequencies:
    """(1 − s_i)·ω_i + s_i·ω_i/factor, where the scaling gives each pair's share s_i."""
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
    """YaRN lengthens queries and keys by 1 + 0.1·ln(factor), to keep attention as sharp."""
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

    first = pair_that_makes(rope.get("beta_fast", 32))
    last = pair_that_makes(rope.get("beta_slow", 1))
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, depth - 1)
    return np.clip((np.arange(depth // 2) - first) / (last - first or 1e-3), 0, 1)
