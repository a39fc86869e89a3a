"""Adapters that let a left-to-right model draft ahead, and leave its text as it is.

Set model.pretrained to a stock model or to an `arm` workdir or export, and data.train to a file of
sources. The model's own source template, lengths and sampler options carry over.
"""

from ml_collections import ConfigDict

from jaxdiff.config import from_words
from jaxdiff.config.presets import preset


@preset("drafter")
def get_config(words: str = "") -> ConfigDict:
    config, small = from_words(words, method="drafter")
    config.model.update(dropout=0.0, attention_dropout=0.0)
    config.train.update(steps=5_000, batch_size=32, lora_rank=32, learning_rate=1e-3)
    config.train.warmup_fraction = 0.05
    config.eval.max_examples = 200
    if small:
        config.train.update(steps=400, batch_size=8, microbatch_size=8, length_buckets=1)
        config.train.update(learning_rate=2e-3, log_every=10, checkpoint_every=200)
    elif "sources" in config.method:
        config.method.sources = 80_000
    return config
