"""Web pages from OpenWebText (Gokaslan and Cohen, 2019), split at the model's length."""

from jaxdiff.configs._rotary import language_model
from ml_collections import ConfigDict


def get_config(words: str = "") -> ConfigDict:
    config, small = language_model(words, learning_rate=1e-5, sigmas=(50.0, 3000.0))
    name, rows = "hf:Skylion007/openwebtext", ":10000" if small else ":-100000"
    config.data.update(train=f"{name}:train[{rows}]", eval=f"{name}:train[-100000:]")
    if not small:
        config.data.update(tokenizer="openai-community/gpt2", max_target_len=1024)
    return config
