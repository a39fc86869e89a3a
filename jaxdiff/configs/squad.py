"""Questions from an answer and its passage, on SQuAD v1.1 (Rajpurkar et al., 2016)."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._bart import is_paper, paper_task
from jaxdiff.configs._masked_lm import suit_masked_lm


@preset("squad")
def get_config(words: str = "") -> ConfigDict:
    config, small = paper_task(words, steps=10_000, canvas=48, questions=True)
    config.data.update(train="hf:rajpurkar/squad:train", eval="hf:rajpurkar/squad:validation")
    config.data.update(source="{answer} [SEP] {context}", target="{question}")
    config.data.window.update(column="context", around="answer")
    if small:
        config.data.update(max_source_len=56, max_target_len=24)
        config.data.window.words = 20
        config.train.update(steps=200, length_buckets=1, checkpoint_every=100)
        if config.method.name == "arm":  # which takes as long for these
            config.train.steps = 315
        elif is_paper(words):
            config.train.update(steps=450, checkpoint_every=150, keep_checkpoints=3)
    else:
        config.train.length_buckets = 5  # The passages vary widely in length.
    if "gap_slots" in config.method:
        suit_masked_lm(config, small)
        if small:
            config.train.update(steps=200, batch_size=12)
        if "repeat_penalty" in config.sample:
            config.sample.update(steps=16, repeat_penalty=2.0, neighbour_penalty=8.0)
    return config
