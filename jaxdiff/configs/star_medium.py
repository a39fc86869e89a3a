"""Paths in star graphs of 3 chains of 3 to 6 nodes."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._stars import star_graphs


@preset("star_medium")
def get_config(words: str = "") -> ConfigDict:
    # After 6,000 steps, dilm_s still leaves a node out of one path in fourteen.
    steps = 16_000 if "dilm_s" in words else 6000
    return star_graphs(words, "star_medium", small_steps=steps, sigmas=(3.0, 30.0))
