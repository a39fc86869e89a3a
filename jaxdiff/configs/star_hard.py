"""Paths in star graphs of 5 chains of 6 to 12 nodes."""

from ml_collections import ConfigDict

from jaxdiff.config import defaults, make_method, split_words
from jaxdiff.config.presets import preset
from jaxdiff.configs._stars import star_graphs


@preset("star_hard")
def get_config(words: str = "") -> ConfigDict:
    config = star_graphs(words, "star_hard", small_steps=7500, sigmas=(5.0, 50.0))
    if "small" in split_words(words):
        _for_minutes(config)
    return config


def _for_minutes(config: ConfigDict) -> None:
    """What lets a network of three layers learn to look up an edge among forty."""
    # Among so many edges a first look-up is too faint to be found. Among six it is soon learned.
    config.data.curriculum = "task:star_short:train"
    config.train.curriculum_steps = 1700
    # The source is five times as long as the path, so it gets as little of the work as can be.
    config.model.shallow_source = True
    if make_method(config).needs.causal:
        config.train.batch_size = 32
    else:
        config.train.update(batch_size=16, noised_copies=4)
    # A wide gap's count is a guess, so each pass makes the one insertion that is surest.
    if config.method.name in ("dilm_s", "dilm_m"):
        config.sample = defaults(config.method.name).sample
        config.sample.update(sampler="confidence", greedy=True, greedy_gap=True, steps=64)
    if config.method.name == "dilm_s":  # which has 75% after 7,500 steps
        config.train.steps = 30_000
