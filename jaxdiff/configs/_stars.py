"""Patel et al.'s settings for star graphs, and a preset for two CPU cores."""

from ml_collections import ConfigDict

from jaxdiff.configs._rotary import from_scratch
from jaxdiff.data.star_graphs import LEVELS


def star_graphs(
    words: str, level: str, *, small_steps: int, sigmas: tuple[float, float]
) -> ConfigDict:
    config, small = from_scratch(words, sigmas)
    edges = LEVELS[level].most_nodes - 1
    config.data.update(
        train=f"task:{level}:train", eval=f"task:{level}:validation", test=f"task:{level}:test"
    )
    config.data.update(
        tokenizer="words",
        max_source_len=2 * edges * LEVELS[level].chains + 4,
        max_target_len=2 * edges + 4,
    )
    config.train.update(steps=80_000, batch_size=64, microbatch_size=64, learning_rate=1e-4)
    if "greedy" in config.sample:
        config.sample.greedy = True
    config.sample.steps = config.sample.steps and 200
    config.eval.batch_size = 128
    if small:
        config.model.update(layers=3, width=64, heads=2, source_positions=True)
        config.train.update(steps=small_steps, batch_size=32, learning_rate=4e-3, length_buckets=1)
        config.eval.max_examples = 1000
        if "grid_power" in config.sample:
            config.sample.update(steps=1600, grid_power=2.0, min_count=0.2)
        if config.method.name == "mdm":  # In a random order it has to guess the first hop.
            config.sample.sampler = "confidence"
        if "total_noise" in config.method:
            # The default leaves nothing to learn from in half of the rows, since it empties them.
            config.method.total_noise = 3.0 * edges
    return config
