"""Overlap with references, from 0 to 100. An empty prediction scores 0 and stays in the average."""

import re
import shutil
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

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
    rouge, by_rouge_score = _rouge(pairs), "rouge-score, F-measure, stemmed"
    scores: dict[str, tuple[float | None, str]] = {name: (value, by_rouge_score) for name, value in rouge.items()}
    if rouge_l == "coco":
        scores["rougeL_rouge_score"] = scores["rougeL"]
        scores["rougeL"] = _coco_rouge_l(split), "coco-caption's ROUGE-L, beta 1.2"
    scores["bleu4"] = _bleu(split), "corpus BLEU-4 without smoothing, as coco-caption's (sacrebleu)"
    if meteor:
        scores["meteor"] = _meteor(split)
    exact = 100 * float(np.mean([prediction.split() == reference.split() for prediction, reference in pairs]))
    scores["exact_match"] = exact, "equal apart from white space"
    values = {name: value for name, (value, _) in scores.items() if value is not None}
    return values | {"scorers": {name: scorer for name, (_, scorer) in scores.items()}}


def _rouge(pairs: Sequence[tuple[str, str]]) -> dict[str, float]:
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL"]
    scorer = RougeScorer(names, use_stemmer=True)
    rows = [scorer.score(reference, prediction) for prediction, reference in pairs]
    return {name: 100 * float(np.mean([row[name].fmeasure for row in rows])) for name in names}


def _coco_rouge_l(pairs: Sequence[tuple[str, str]]) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    scorer, weight = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split)), _COCO_BETA**2
    rows = [scorer.score(reference, prediction)["rougeL"] for prediction, reference in pairs]
    return 100 * float(np.mean([(1 + weight) * p * r / (r + weight * p) if p else 0.0 for p, r, _ in rows]))


def _bleu(pairs: Sequence[tuple[str, str]]) -> float:
    from sacrebleu.metrics import BLEU

    predictions, references = zip(*pairs, strict=True)
    scorer = BLEU(tokenize="none", smooth_method="none", force=True)
    return min(100.0, scorer.corpus_score(predictions, [references]).score)


def _meteor(pairs: Sequence[tuple[str, str]]) -> tuple[float | None, str]:
    try:
        from pycocoevalcap.meteor.meteor import Meteor
    except ImportError:
        return None, "not computed: it needs jaxdiff's meteor extra (make install EXTRAS=meteor) and Java"
    if not shutil.which("java"):
        return None, "not computed: METEOR 1.5 needs Java on the PATH"
    predictions, references = ({row: [text] for row, text in enumerate(side)} for side in zip(*pairs, strict=True))
    scorer = Meteor()
    try:
        return 100 * scorer.compute_score(references, predictions)[0], "METEOR 1.5 (pycocoevalcap)"
    except (OSError, ValueError):
        scorer.lock.release()  # Its destructor would wait for the lock for ever.
        return None, "not computed: METEOR's Java process failed"
