"""Your own plain text or pairs, with any method started from GPT-2 (Radford et al., 2019)."""

from ml_collections import ConfigDict

from jaxdiff.config import from_words
from jaxdiff.config.presets import preset


@preset("custom_gpt2")
def get_config(words: str = "") -> ConfigDict:
    config, small = from_words(words, method="dilm_m")
    config.model.update(network="gpt2", pretrained="openai-community/gpt2", attention_dropout=0.0)
    config.train.update(steps=20_000, batch_size=64, learning_rate=1e-4, warmup_fraction=0.02)
    config.eval.max_examples = 1000
    if "shifted" in config.method:
        config.method.shifted = True
    if small:
        config.data.update(max_source_len=128, max_target_len=64)
        config.model.dropout = 0.0
        config.train.update(
            steps=100, batch_size=8, microbatch_size=4, length_buckets=2, warmup_fraction=0.1
        )
        config.train.update(lora_rank=16, learning_rate=1e-3)
        config.train.update(log_every=10, checkpoint_every=100)
        config.sample.steps = config.sample.steps and 128
        config.eval.update(max_examples=8, batch_size=4)
        if "weight_offset" in config.method:
            config.method.weight_offset = 0.05
    return config
