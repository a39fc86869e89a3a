"""Pairs in, and out a model that rewrites a text in place. Set data.train.

It suits tasks that change a few words: grammar, disfluencies, punctuation. The maximum lengths come
from the training rows, and a longer document is edited in windows.
"""

from ml_collections import ConfigDict

from jaxdiff.config import from_words
from jaxdiff.config.presets import preset
from jaxdiff.configs._masked_lm import suit_masked_lm


@preset("edit")
def get_config(words: str = "") -> ConfigDict:
    config, small = from_words(words, method="edit")
    suit_masked_lm(config, small)
    config.data.update(max_source_len=0, max_target_len=0, source_budget=256, target_budget=256)
    if config.method.name != "edit":
        config.eval.edits = True
        config.data.target_budget = 120  # With a slot in each gap, a target counts twice.
        return config
    # A pass reads the text alone, and nothing else.
    config.method.update(gap_slots=False, reads_source=False, table_size=64)
    config.method.update(start_probability=0.95, clean_probability=0.1, scored_tokens=4)
    # Words that cannot be guessed would otherwise swamp the gradient of where to edit.
    config.method.token_weight = 0.25
    config.method.own_probability = 0.0  # It takes longer, and on Disfl-QA gains nothing.
    config.sample.update(steps=2, threshold=0.6)
    config.data.damage = "auto"
    config.eval.tune_threshold = True
    if small:
        config.model.pretrained = "distilbert/distilroberta-base"
        config.train.update(steps=1600, batch_size=0, learning_rate=1.5e-3)
        config.train.update(length_buckets=2, checkpoint_every=800)
        config.eval.batch_size = 8
    return config
