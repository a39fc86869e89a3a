"""Web pages from OpenWebText (Gokaslan and Cohen, 2019), split at the model's length."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._rotary import language_model


@preset("owt")
def get_config(words: str = "") -> ConfigDict:
    config, small = language_model(words, learning_rate=1e-5, sigmas=(50.0, 3000.0))
    rows = "hf:Skylion007/openwebtext:train"
    if small:  # Slices from the start, which need only the first shard.
        config.data.update(train=f"{rows}[:10000]", eval=f"{rows}[10000:11000]")
    else:
        config.data.update(train=f"{rows}[:-100000]", eval=f"{rows}[-100000:]")
        config.data.update(tokenizer="openai-community/gpt2", max_target_len=1024)
    return config
