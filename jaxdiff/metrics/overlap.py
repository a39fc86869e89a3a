"""Overlap with references, from 0 to 100. An empty prediction scores 0 and stays in the average."""

import re
import shutil
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxdiff.metrics.bootstrap import Score, as_results, estimate

_COCO_BETA = 1.2

# What Penn Treebank tokenization keeps whole, and then any other character on its own.
_TOKEN = re.compile(
    r"""
    \w+(?=n't\b) | n't\b | '(?:s|d|m|ll|re|ve)\b       # clitics
    | (?:[a-z]\.){2,} | -[lr][rsc]b- | -- | \.\.\. | `` | ''
    | \w+(?:(?:-|(?<=\d)[.,:](?=\d))\w+)*              # words with hyphens, numbers and times
    | \S
    """,
    re.VERBOSE,
)


def split_punctuation(text: str) -> str:
    """Lower case with the punctuation apart, as in the GLGE files."""
    return " ".join(_TOKEN.findall(text.lower()))


def score(predictions: Sequence[str], references: Sequence[str], rouge_l: str, meteor: bool) -> dict[str, Any]:
    """The scores, and under `scorers` what made each."""
    pairs = list(zip(predictions, references, strict=True))
    split = [(split_punctuation(prediction), split_punctuation(reference)) for prediction, reference in pairs]
    scores = _rouge(pairs)
    if rouge_l == "coco":
        scores["rougeL_rouge_score"], scores["rougeL"] = scores["rougeL"], _coco_rouge_l(split)
    scores["bleu4"] = _bleu(split)
    if meteor:
        scores["meteor"] = _meteor(split)
    exact = [100 * (prediction.split() == reference.split()) for prediction, reference in pairs]
    return as_results(scores | {"exact_match": estimate("equal apart from white space", exact)})


def _rouge(pairs: Sequence[tuple[str, str]]) -> dict[str, Score]:
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(names, use_stemmer=True)
    rows = [scorer.score(reference, prediction) for prediction, reference in pairs]
    return {
        name: estimate("rouge-score, F-measure, stemmed", [100 * row[name].fmeasure for row in rows]) for name in names
    }


def _coco_rouge_l(pairs: Sequence[tuple[str, str]]) -> Score:
    from rouge_score.rouge_scorer import RougeScorer

    scorer, weight = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split)), _COCO_BETA**2
    rows = [scorer.score(reference, prediction)["rougeL"] for prediction, reference in pairs]
    values = [100 * (1 + weight) * p * r / (r + weight * p) if p else 0.0 for p, r, _ in rows]
    return estimate("coco-caption's ROUGE-L, beta 1.2", values)


def _bleu(pairs: Sequence[tuple[str, str]]) -> Score:
    from sacrebleu.metrics import BLEU

    def of_corpus(means: np.ndarray) -> float:
        length, reference_length, *counts = np.rint(means * len(pairs)).astype(int).tolist()
        return min(100.0, BLEU.compute_bleu(counts[:4], counts[4:], length, reference_length, "none").score)

    scorer = BLEU(tokenize="none", smooth_method="none", force=True)
    rows = [scorer.corpus_score([prediction], [[reference]]) for prediction, reference in pairs]
    counts = [[row.sys_len, row.ref_len, *row.counts, *row.totals] for row in rows]
    return estimate("corpus BLEU-4 without smoothing, as coco-caption's (sacrebleu)", counts, of_corpus)


def _meteor(pairs: Sequence[tuple[str, str]]) -> Score:
    """It has no interval: the scorer gives no counts to resample."""
    try:
        from pycocoevalcap.meteor.meteor import Meteor
    except ImportError:
        return Score("not computed: it needs jaxdiff's meteor extra (make install EXTRAS=meteor) and Java")
    if not shutil.which("java"):
        return Score("not computed: METEOR 1.5 needs Java on the PATH")
    predictions, references = ({row: [text] for row, text in enumerate(side)} for side in zip(*pairs, strict=True))
    scorer = Meteor()
    try:
        return Score("METEOR 1.5 (pycocoevalcap)", 100 * scorer.compute_score(references, predictions)[0])
    except (OSError, ValueError):
        scorer.lock.release()  # Its destructor would wait for the lock for ever.
        return Score("not computed: METEOR's Java process failed")
