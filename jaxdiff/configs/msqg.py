"""Search queries from a passage, from the GLGE benchmark (Liu et al., 2021)."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._bart import paper_task


@preset("msqg")
def get_config(words: str = "") -> ConfigDict:
    config, small = paper_task(words, steps=10_000, canvas=32, questions=True)
    config.data.update(train="data/msqg/train.src", eval="data/msqg/dev.src")
    if small:
        config.data.max_target_len = 24
    return config
