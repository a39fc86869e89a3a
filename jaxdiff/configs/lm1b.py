"""Short news sentences from the One Billion Word Benchmark (Chelba et al., 2013)."""

from ml_collections import ConfigDict

from jaxdiff.config.presets import preset
from jaxdiff.configs._rotary import language_model


@preset("lm1b")
def get_config(words: str = "") -> ConfigDict:
    config, small = language_model(words, learning_rate=5e-5, sigmas=(5.0, 500.0))
    # The data set's own repository holds a loading script, which `datasets` no longer runs.
    name = "hf:billion-word-benchmark/lm1b@refs/convert/parquet"
    config.data.update(train=f"{name}:train", eval=f"{name}:test", split_documents=False)
    if small:
        config.data.train += "[:200000]"
    else:
        config.data.update(tokenizer="google-bert/bert-base-uncased", max_target_len=128)
    return config
