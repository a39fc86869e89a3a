"""Your own pairs or plain text.

Set data.train, and data.source and data.target if the columns have other names.

The methods that suit BART's causal decoder fine-tune it; the others train a rotary transformer and
its tokenizer from scratch.
"""

from jaxdiff.configs import custom_bart
from jaxdiff.configs._rotary import from_scratch, shrink_for_text
from ml_collections import ConfigDict


def get_config(words: str = "") -> ConfigDict:
    config = custom_bart.get_config(words)
    if config.model.causal_decoder:
        return config
    config, small = from_scratch(words, sigmas=(5.0, 500.0))
    config.train.update(steps=50_000, batch_size=64, learning_rate=2e-4)
    if small:
        shrink_for_text(config)
        config.data.max_source_len = 128
    return config
