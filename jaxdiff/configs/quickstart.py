"""A tiny BART learns from scratch to write dates in words.

It downloads nothing and suits two CPU cores.
"""

from ml_collections import ConfigDict

from jaxdiff.config import from_words, make_method
from jaxdiff.config.presets import preset


@preset("quickstart")
def get_config(words: str = "") -> ConfigDict:
    config, _ = from_words(words, method="two_step")
    config.data.update(
        train="task:dates:train", eval="task:dates:validation", test="task:dates:test"
    )
    config.data.update(max_source_len=16, max_target_len=16)
    config.model.update(layers=2, width=64, heads=4, dropout=0.0, attention_dropout=0.0)
    config.train.update(
        steps=800, batch_size=32, microbatch_size=32, learning_rate=4e-3, optimizer="muon"
    )
    config.train.checkpoint_every = 100
    config.eval.update(max_examples=500, batch_size=128)
    needs = make_method(config).needs
    if needs.timed or needs.scalar_head:
        config.model.network = "rotary"
    if "objective" in config.method:
        config.sample.steps = 8
    return config
