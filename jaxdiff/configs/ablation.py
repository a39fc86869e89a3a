"""A tiny BART learns to write numbers of six to nine digits in words.

It stops early, so that settings show.
"""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs import quickstart


@preset("ablation")
def get_config(words: str = "") -> ConfigDict:
    config = quickstart.get_config(words)
    config.data.update(
        train="task:numbers:train", eval="task:numbers:validation", test="task:numbers:test"
    )
    config.data.max_target_len = 18
    config.train.update(steps=260, checkpoint_every=260, length_buckets=1, validation_examples=0)
    config.eval.update(max_examples=1000, replays=0)
    return config
