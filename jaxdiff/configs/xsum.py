"""One-sentence summaries of BBC articles (Narayan et al., 2018)."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._bart import paper_task


@preset("xsum")
def get_config(words: str = "") -> ConfigDict:
    config, small = paper_task(words, steps=80_000, canvas=64)
    config.data.update(train="hf:EdinburghNLP/xsum:train", eval="hf:EdinburghNLP/xsum:validation")
    config.data.update(source="{document}", target="{summary}")
    if small:
        config.data.update(max_source_len=256, max_target_len=48)
        config.train.update(steps=125, length_buckets=1, checkpoint_every=63)
    if config.method.get("draft_masks"):
        config.data.max_target_len = 40
        config.sample.tolerance = 2.25
        config.train.update(steps=150, checkpoint_every=75)
    return config
