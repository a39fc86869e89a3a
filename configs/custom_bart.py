"""Your own pairs, with any method started from pretrained BART."""

from jaxdiff.configs._bart import fine_tuning
from ml_collections import ConfigDict


def get_config(words: str = "") -> ConfigDict:
    config, small = fine_tuning(words, steps=5_000, canvas=64)
    if small:
        config.data.max_target_len = 32
    else:
        config.train.batch_size = 64
    return config
