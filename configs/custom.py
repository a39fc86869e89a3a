"""Your own pairs or plain text: set data.train, and data.source and data.target if the columns have other names.

two_step and arm fine-tune BART; the other methods train a rotary transformer and its tokenizer from scratch.
"""

from jaxdiff.configs._bart import fine_tuning
from jaxdiff.configs._rotary import from_scratch, shrink_for_text
from ml_collections import ConfigDict

from jaxdiff.config import from_words


def get_config(words: str = "") -> ConfigDict:
    if from_words(words, method="two_step")[0].method.name in ("two_step", "arm"):
        config, small = fine_tuning(words, steps=5_000, canvas=64)
        if small:
            config.data.max_target_len = 32
    else:
        config, small = from_scratch(words, sigmas=(5.0, 500.0))
        config.train.update(steps=50_000, learning_rate=2e-4)
        if small:
            shrink_for_text(config)
            config.data.max_source_len = 128
    if not small:
        config.train.batch_size = 64
    return config
