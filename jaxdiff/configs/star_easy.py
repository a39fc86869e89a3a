"""Paths in star graphs of 3 chains of 5 nodes, which start at the centre."""

from ml_collections import ConfigDict

from jaxdiff.configs._stars import star_graphs


def get_config(words: str = "") -> ConfigDict:
    return star_graphs(words, "star_easy", small_steps=6000, sigmas=(3.0, 30.0))
