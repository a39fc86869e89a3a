"""Scores for generated text, and the loop that makes and writes them."""
