"""Questions from an answer and its passage, on SQuAD v1.1 (Rajpurkar et al., 2016)."""

from jaxdiff.configs._bart import fine_tuning
from jaxdiff.configs._masked_lm import suit_masked_lm
from ml_collections import ConfigDict


def get_config(words: str = "") -> ConfigDict:
    config, small = fine_tuning(words, steps=10_000, canvas=48, questions=True)
    config.data.update(train="hf:rajpurkar/squad:train", eval="hf:rajpurkar/squad:validation")
    config.data.update(source="{answer} [SEP] {context}", target="{question}")
    config.data.window.update(column="context", around="answer")
    if small:
        config.data.update(max_source_len=56, max_target_len=24)
        config.data.window.words = 20
        config.train.update(steps=200, length_buckets=1, checkpoint_every=100)
        if "objective" in config.method:
            # The paper's noise, which teaches it to write in few passes as well.
            config.method.update(final_mask_rate=0.005, replace_probability=0.1)
            config.method.draft_masks = 2
    else:
        config.train.length_buckets = 5  # The passages vary widely in length.
    if "gap_slots" in config.method:
        suit_masked_lm(config, small)
        if small:
            config.train.update(steps=200, batch_size=12)
        if "repeat_penalty" in config.sample:
            config.sample.update(steps=16, repeat_penalty=2.0, neighbour_penalty=8.0)
    return config
