"""Your own pairs or plain text.

Set data.train, and data.source and data.target if the columns have other names.

The methods that suit BART's causal decoder fine-tune it; the others train a rotary transformer and
its tokenizer from scratch. The maximum lengths come from the training rows, up to the budgets here.
"""

from ml_collections import ConfigDict

from jaxdiff.config import from_words
from jaxdiff.config.presets import preset
from jaxdiff.configs import custom_bart
from jaxdiff.configs._rotary import from_scratch, shrink_for_text


@preset("custom")
def get_config(words: str = "") -> ConfigDict:
    config = custom_bart.get_config(words)
    _, small = from_words(words, method="two_step")
    if config.model.causal_decoder:
        budgets = (384, 64) if small else (1024, 256)
    else:
        config, _ = from_scratch(words, sigmas=(5.0, 500.0))
        config.train.update(steps=50_000, batch_size=64, learning_rate=2e-4)
        if small:
            shrink_for_text(config)
        budgets = (256, 96) if small else (1024, 512)
    config.data.update(max_source_len=0, max_target_len=0)
    config.data.source_budget, config.data.target_budget = budgets
    return config
