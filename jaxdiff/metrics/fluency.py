"""Scores for text without a reference. A low NLL can be had by repeating words, so entropy always comes with it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Texts = Sequence[Sequence[int]]


def entropy(tokens: Sequence[int]) -> float:
    shares = np.array(list(Counter(tokens).values())) / max(len(tokens), 1)
    return float(-(shares * np.log(shares)).sum())


def score(samples: Texts, real: Texts, judge: str, nll: Callable[[Texts], float] | None) -> dict[str, Any]:
    """Both sides are in the judge's tokens, and `nll` sums over them. An empty text has length and entropy 0."""
    values: dict[str, float] = {}
    scorers: dict[str, str] = {}
    for prefix, texts in (("", samples), ("real_", real)):
        tokens = sum(map(len, texts))
        if nll and tokens:
            values[prefix + "nll"], scorers[prefix + "nll"] = nll(texts) / tokens, f"nats a token under {judge}"
        else:
            scorers[prefix + "nll"] = "not computed: " + ("every text is empty" if nll else "eval.judge is not set")
        values[prefix + "entropy"] = float(np.mean([entropy(text) for text in texts]))
        scorers[prefix + "entropy"] = "of each text's own token counts, in nats, averaged"
        values[prefix + "mean_length"], scorers[prefix + "mean_length"] = tokens / len(texts), f"in {judge}'s tokens"
    return values | {"scorers": scorers}
