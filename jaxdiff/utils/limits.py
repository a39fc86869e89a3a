"""The largest sizes that are taken. Past them a run would hang or exhaust the memory."""

from jaxdiff.errors import require

MAX_ROW_CHARACTERS = 2_000_000
MAX_NESTING = 200
MAX_MODEL_JSON_BYTES = 20_000_000  # a config.json, an adapter's config, or an index of shards
MAX_ADDED_TOKENS = 4_096  # beyond those that a pretrained model has embeddings for
# The least and the most, by the field of a network's spec.
NETWORK_SIZES = {
    **dict.fromkeys(("layers", "encoder_layers", "decoder_layers"), (1, 512)),
    **dict.fromkeys(("heads", "key_value_heads"), (1, 512)),
    **dict.fromkeys(("width", "head_dim", "condition_width"), (1, 32_768)),
    **dict.fromkeys(("source_positions", "first_position", "window", "reach"), (0, 100_000_000)),
    "positions": (1, 100_000_000),
    "vocabulary": (1, 4_194_304),
    "hidden_width": (1, 262_144),
    "block_size": (1, 131_072),
    "segments": (1, 4_096),
    "buckets": (4, 131_072),
    "max_distance": (1, 1_000_000),
    "lora_rank": (0, 4_096),
    "edit_head": (0, 8_192),
}

_ANY_OTHER = 10**18
_LIMITS = {
    "data.max_source_len": 131_072,
    "data.max_target_len": 131_072,
    "data.source_budget": 131_072,
    "data.target_budget": 131_072,
    "data.vocabulary_size": 4_000_000,
    "model.layers": 512,
    "model.width": 32_768,
    "model.heads": 512,
    "method.timesteps": 1_000_000,
    "method.block_size": 131_072,
    "method.draft_masks": 16,
    "method.table_size": 4_096,
    "method.sources": 10_000_000,
    "method.total_noise": 1_000_000,
    "method.sigma_max": 1_000_000,
    "train.steps": 1_000_000_000,
    "train.batch_size": 65_536,
    "train.length_buckets": 256,
    "train.noised_copies": 256,
    "train.lora_rank": 4_096,
    "eval.batch_size": 65_536,
    "eval.replays": 10_000,
    "sample.steps": 100_000,
    "sample.patience": 100_000,
    "sample.lookahead": 131_072,
    "sample.block_size": 131_072,
    "sample.candidates": 256,
    "sample.beams": 256,
    "sample.top_k": 1_000_000_000,
    "sample.window": 256,
    "sample.min_length": 1_000_000_000,
    "sample.max_length": 1_000_000_000,
    "sample.max_new_tokens": 1_000_000_000,
    "sample.no_repeat_ngram_size": 256,
    "num_return_sequences": 1_024,
    "draws": 65_536,
    "num_samples": 1_000_000_000,
    "--repeats": 10_000,
    "--num_processes": 65_536,
}


def check_limit(key: str, value: float, called: str = "") -> None:
    """Refuses a value above the key's limit. `called` is the user's name for it, if another."""
    limit = _LIMITS.get(key, _ANY_OTHER)
    require(value <= limit, f"{called or key} must be at most {limit:,}.")
