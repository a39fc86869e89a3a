"""Fine-tuning a model of the Llama family, or T5."""

from ml_collections import ConfigDict

from jaxdiff.config import defaults, limit_lengths


def suit_language_model(config: ConfigDict, small: bool) -> None:
    """Replaces a config's network, optimiser and method settings, and keeps its data.

    A preset goes through this when its model.pretrained is set to such a model.
    """
    name = config.method.name
    fresh = defaults(name)
    config.model = fresh.model
    config.model.update(dropout=0.0, attention_dropout=0.0, causal_decoder=name == "arm")
    config.data.update(tokenizer="", vocabulary_size=fresh.data.vocabulary_size)
    if name != "edit":  # Its settings suit any network.
        config.method = fresh.method
    config.train = fresh.train
    config.train.update(steps=20_000, batch_size=64, learning_rate=2e-5, warmup_fraction=0.02)
    if name not in ("arm", "edit"):
        config.sample = fresh.sample
    if "shifted" in config.method:  # A token is then predicted where pretraining predicted it.
        config.method.shifted = True
    if "weight_offset" in config.method:
        config.method.weight_offset = 0.05
    if small:
        limit_lengths(config, source=256, target=64)
        config.train.update(steps=200, batch_size=8, microbatch_size=4, length_buckets=2)
        config.train.update(lora_rank=16, learning_rate=1e-3, warmup_fraction=0.05)
        config.train.update(log_every=10, checkpoint_every=100)
        config.sample.steps = min(config.sample.steps, 128)
        config.eval.update(max_examples=32, batch_size=8)
