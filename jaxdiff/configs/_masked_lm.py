"""Fine-tuning a masked language model: BERT, RoBERTa or ModernBERT."""

from ml_collections import ConfigDict

from jaxdiff.config import defaults, limit_lengths

PRETRAINED = "FacebookAI/roberta-base"


def suit_masked_lm(config: ConfigDict, small: bool) -> None:
    """Replaces a config's network, optimiser and sampler, and keeps its data.

    A preset goes through this when its model.pretrained is set to such a model.
    """
    fresh = defaults(config.method.name)
    was_from_scratch = not config.model.pretrained
    config.model = fresh.model
    config.model.update(pretrained=PRETRAINED, network="roberta", attention_dropout=0.0)
    config.model.causal_decoder = config.method.name == "arm"  # which is then refused
    config.data.update(tokenizer="", vocabulary_size=fresh.data.vocabulary_size)
    limit_lengths(config, source=256, target=64 if small else 128)
    if was_from_scratch:
        config.train = fresh.train
        config.train.update(steps=20_000, batch_size=64, warmup_fraction=0.02)
    if "shifted" in config.method:  # Its other settings suited a causal decoder too.
        config.method = fresh.method
    if "weight_offset" in config.method:
        config.method.weight_offset = 0.05
    if "gap_slots" in config.method:
        config.method.gap_slots = True
    if "own_probability" in config.method:
        config.method.own_probability = 0.4
    if config.method.name in ("two_step", "mdm", "dilm_s", "dilm_m", "edit"):
        config.sample = fresh.sample
        config.sample.update(sampler="confidence", steps=64, greedy=True)
    if "repeat_penalty" in config.sample:
        config.sample.update(greedy_gap=True, min_count=0.25)
        config.sample.neighbour_penalty = 3.0  # Mild, since a target may have to copy `7 7 7`.
    if small:
        config.model.dropout = 0.0
        config.train.update(steps=300, batch_size=16, microbatch_size=4, length_buckets=4)
        config.train.update(lora_rank=16, learning_rate=1e-3, warmup_fraction=0.05)
        config.train.update(log_every=10, checkpoint_every=100)
        config.eval.update(max_examples=200, batch_size=40)
