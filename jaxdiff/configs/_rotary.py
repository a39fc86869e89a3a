"""Patel et al.'s network and optimiser, and what every small preset changes in them."""

from ml_collections import ConfigDict

from jaxdiff.config import from_words


def from_scratch(words: str, sigmas: tuple[float, float]) -> tuple[ConfigDict, bool]:
    """`sigmas` are the ends of the authors' schedule, used with method.schedule=geometric."""
    config, small = from_words(words, method="dilm_m")
    config.model.update(network="rotary", layers=12, width=768, heads=12, attention_dropout=0.0)
    config.train.update(weight_decay=0.03, clip_norm=0.5, warmup_fraction=0.025)
    if "sigma_min" in config.method:
        config.method.sigma_min, config.method.sigma_max = sigmas
    if small:
        config.model.update(dropout=0.0, neighbour_embeddings=True, encode_source_once=True)
        config.train.optimizer = "muon"
        if "weight_offset" in config.method:
            config.method.weight_offset = 0.05
    return config, small


def language_model(
    words: str, *, learning_rate: float, sigmas: tuple[float, float]
) -> tuple[ConfigDict, bool]:
    config, small = from_scratch(words, sigmas)
    config.data.update(source="", target="{text}")
    config.train.update(
        steps=1_000_000, learning_rate=learning_rate, warmup_fraction=0.002, checkpoint_every=5000
    )
    config.train.final_rate_fraction = 1e-6 / learning_rate
    config.eval.update(max_examples=1000, judge="openai-community/gpt2-large")
    if small:
        shrink_for_text(config)
    return config, small


def shrink_for_text(config: ConfigDict) -> None:
    config.data.update(tokenizer="bpe", max_target_len=96)
    config.model.update(layers=3, width=128, heads=4)
    config.train.update(steps=2400, batch_size=32, microbatch_size=8, learning_rate=6e-3)
    config.train.update(warmup_fraction=0.025, final_rate_fraction=0.0, checkpoint_every=400)
    config.sample.steps = config.sample.steps and 256
    config.eval.update(max_examples=128, batch_size=8, judge="openai-community/gpt2")
