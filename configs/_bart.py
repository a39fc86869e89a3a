"""Asada and Miwa's settings for fine-tuning BART, and a preset for two CPU cores.

Their settings are the package's defaults.
"""

from ml_collections import ConfigDict

from jaxdiff.config import from_words, make_method
from jaxdiff.sampling.confidence import UNTIL_SETTLED


def fine_tuning(
    words: str, *, steps: int, canvas: int, questions: bool = False
) -> tuple[ConfigDict, bool]:
    config, small = from_words(words, method="two_step")
    needs = make_method(config).needs
    config.model.pretrained = "facebook/bart-base"
    # The authors' 0.1, which launch/ keeps, would rule out fused attention.
    config.model.attention_dropout = 0.0
    config.data.max_target_len = canvas
    config.train.steps = steps
    config.eval.rouge_l = "coco" if questions else "rouge-score"
    config.eval.meteor = questions
    if needs.causal or needs.infills:
        config.sample.greedy = True
    if needs.infills and "weight_offset" in config.method:
        config.method.weight_offset = 0.05
        config.sample.steps = 4 * canvas
    if small:
        _shrink(config)
    return config, small


def _shrink(config: ConfigDict) -> None:
    """For minutes of training: LoRA, and an objective close to BART's own.

    docs/results.md has its scores.
    """
    config.data.max_source_len = 128
    config.model.dropout = 0.0
    config.train.update(steps=260, batch_size=8, microbatch_size=8, length_buckets=2)
    config.train.update(
        lora_rank=16, learning_rate=1e-3, freeze_embeddings=True, log_every=10, checkpoint_every=50
    )
    config.eval.max_examples = 200
    if "shifted" in config.method:
        config.method.shifted = True
    if "objective" in config.method:
        config.method.update(objective="cross_entropy", own_prediction="never")
        config.method.update(final_mask_rate=0.002, replace_probability=0.0)
        config.sample.update(UNTIL_SETTLED)
    if make_method(config).needs.verifies and config.model.causal_decoder:
        config.sample.sampler = "verified"
