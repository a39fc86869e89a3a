"""Plain text in, and out a model that fills `___` and writes around keywords. Set data.train."""

from ml_collections import ConfigDict

from jaxdiff.config import from_words, make_method
from jaxdiff.config.presets import preset
from jaxdiff.configs._masked_lm import suit_masked_lm


@preset("infill")
def get_config(words: str = "") -> ConfigDict:
    config, small = from_words(words, method="dilm_m")
    config.data.update(source="", target="{text}")
    suit_masked_lm(config, small)
    config.eval.update(
        infill=make_method(config).needs.infills, max_examples=200 if small else 1000
    )
    config.sample.greedy = False
    if "repeat_penalty" in config.sample:
        config.sample.update(temperature=0.8, top_k=50, min_count=0.2)
        config.sample.update(repeat_penalty=2.0, neighbour_penalty=8.0)
    if "corrupt_probability" in config.method:
        config.method.update(corrupt_probability=0.5, scored_tokens=16)
        # To `confidence` a drawn word is an unlikely one, so it would never stop adding more.
        config.sample.update(sampler="paper", steps=24, temperature=0.4, top_k=50)
    if "infill_probability" in config.method:
        config.method.infill_probability = 0.3
    return config
