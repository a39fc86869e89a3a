"""Paths in star graphs of 5 chains of 6 to 12 nodes."""

from jaxdiff.configs._stars import star_graphs
from ml_collections import ConfigDict


def get_config(words: str = "") -> ConfigDict:
    return star_graphs(words, "star_hard", small_steps=6000, sigmas=(5.0, 50.0))
