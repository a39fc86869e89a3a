"""Paths in star graphs of 5 chains of 6 to 12 nodes."""

from ml_collections import ConfigDict

from jaxdiff.configs._stars import star_graphs


def get_config(words: str = "") -> ConfigDict:
    return star_graphs(words, "star_hard", small_steps=6000, sigmas=(5.0, 50.0))
