"""Scores for text without a reference.

A low NLL can be had by repeating words, so entropy always comes with it.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from jaxdiff.evaluation.bootstrap import Score, estimate

Texts = Sequence[Sequence[int]]


def entropy(tokens: Sequence[int]) -> float:
    """Returns the entropy of one text's own token counts, in nats."""
    shares = np.array(list(Counter(tokens).values())) / max(len(tokens), 1)
    return float(-(shares * np.log(shares)).sum())


def nll_score(texts: Texts, judge: str, nll: Callable[[Texts], Sequence[float]] | None) -> Score:
    """Returns Σ NLL / Σ tokens over the texts, which are in the judge's tokens."""
    if not (nll and any(texts)):
        return Score(f"not computed: {'every text is empty' if nll else 'eval.judge is not set'}")
    rows = np.transpose([nll(texts), list(map(len, texts))])
    return estimate(f"nats a token under {judge}", rows, lambda mean: mean[0] / (mean[1] or 1))


def score(
    samples: Texts,
    real: Texts,
    judge: str,
    nll: Callable[[Texts], Sequence[float]] | None,
    own: Sequence[Texts] = (),
) -> dict[str, Score]:
    """Returns the NLL, entropy and length of the samples, and under `real_` those of real text.

    Both sides are in the judge's tokens, and `nll` gives each text's sum. An empty one has length
    and entropy 0.

    `own` holds both sides in the model's tokens, which unlike the judge's do not grow in number
    with misspelling.
    """
    scores = {}
    for prefix, texts in (("", samples), ("real_", real)):
        lengths = list(map(len, texts))
        scores[prefix + "nll"] = nll_score(texts, judge, nll)
        scores[prefix + "entropy"] = estimate(
            "of each text's own token counts, in nats, averaged", list(map(entropy, texts))
        )
        scores[prefix + "mean_length"] = estimate(f"in {judge}'s tokens", lengths)
    for prefix, texts in zip(("", "real_"), own, strict=False):
        scores[prefix + "own_mean_length"] = estimate(
            "in the model's tokens", list(map(len, texts))
        )
    return scores
