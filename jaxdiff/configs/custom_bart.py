"""Your own pairs, with any method started from pretrained BART."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._bart import decode_left_to_right, fine_tuning


@preset("custom_bart")
def get_config(words: str = "") -> ConfigDict:
    config, small = fine_tuning(words, steps=5_000, canvas=64)
    if small:
        config.data.max_target_len = 32
        decode_left_to_right(config)
    else:
        config.train.batch_size = 64
    return config
