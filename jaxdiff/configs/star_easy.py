"""Paths in star graphs of 3 chains of 5 nodes, which start at the centre."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._stars import star_graphs


@preset("star_easy")
def get_config(words: str = "") -> ConfigDict:
    return star_graphs(words, "star_easy", small_steps=6000, sigmas=(3.0, 30.0))
