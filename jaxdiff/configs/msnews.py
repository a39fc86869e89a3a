"""News headlines, from the GLGE benchmark (Liu et al., 2021)."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._bart import paper_task


@preset("msnews")
def get_config(words: str = "") -> ConfigDict:
    config, small = paper_task(words, steps=20_000, canvas=48)
    config.data.update(train="data/msnews/train.src", eval="data/msnews/dev.src")
    if small:
        config.data.max_target_len = 24
    return config
