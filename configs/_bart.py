"""Asada and Miwa's settings for fine-tuning BART, which are the package's defaults, and a preset for two CPU cores."""

from ml_collections import ConfigDict

from jaxdiff.config import from_words, make_method


def fine_tuning(words: str, *, steps: int, canvas: int, questions: bool = False) -> tuple[ConfigDict, bool]:
    config, small = from_words(words, method="two_step")
    needs = make_method(config).needs
    config.model.pretrained = "facebook/bart-base"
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
        config.data.max_source_len = 128
        config.model.attention_dropout = 0.0
        config.train.update(steps=260, batch_size=16, microbatch_size=8, length_buckets=2, learning_rate=2e-4)
        config.train.update(freeze_embeddings=True, validation_examples=32, log_every=10, checkpoint_every=50)
        config.eval.max_examples = 200
        if "objective" in config.method:
            config.method.objective = "cross_entropy"
            config.sample.steps = 20
    return config, small


def adapt_quickly(config: ConfigDict) -> None:
    """The best recipe found for minutes of training and 8 passes. docs/results.md has the evidence."""
    config.model.dropout = 0.0
    config.train.update(lora_rank=16, learning_rate=1e-3, batch_size=8)
    if "shifted" in config.method:
        config.method.shifted = True
    if "own_prediction" in config.method:
        config.method.own_prediction = "never"
        config.sample.update(sampler="confidence", steps=8, lookahead=3, merge_repeats=True)
