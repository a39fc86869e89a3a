"""Overlap with references, from 0 to 100. An empty prediction scores 0 and stays in the average."""

import functools
import shutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxdiff.evaluation import words
from jaxdiff.evaluation.bootstrap import Score, estimate

_COCO_BETA = 1.2


class Row(NamedTuple):
    """A prediction with its references, and the name of the tokenizer that suits them."""

    prediction: str
    references: Sequence[str]
    tokenizer: str

    def split_by(self, split: Callable[[str, str], str]) -> "Row":
        """Returns the row with `split(text, tokenizer)` in place of each text."""
        references = [split(text, self.tokenizer) for text in self.references]
        return Row(split(self.prediction, self.tokenizer), references, self.tokenizer)


def score(
    predictions: Sequence[str],
    references: Sequence[str | Sequence[str]],
    rouge_l: str,
    meteor: bool,
    language: str = "auto",
    treebank: bool = False,
) -> dict[str, Score]:
    """Returns the scores by name. A row may have several references."""
    groups = [[texts] if isinstance(texts, str) else texts for texts in references]
    tokenizers = words.choose_tokenizers([" ".join(group) for group in groups], language)
    rows = [Row(*fields) for fields in zip(predictions, groups, tokenizers, strict=True)]
    split = [row.split_by(words.treebank_tokens if treebank else words.tokens) for row in rows]

    scores = _rouge(rows)
    on_tokens = {"bleu4": _bleu(split)}
    if rouge_l == "coco":
        scores["rougeL_rouge_score"] = scores["rougeL"]
        on_tokens["rougeL"] = _coco_rouge_l(split)
    if meteor:
        on_tokens["meteor"] = _meteor(split)
    remark = _other_tokenizers(rows) + (", on Treebank tokens as GLGE's" if treebank else "")
    for name, result in on_tokens.items():
        scores[name] = result._replace(scorer=result.scorer + remark)
    return scores | {"chrf": _chrf(rows), "exact_match": _exact_match(rows)}


def _other_tokenizers(rows: Sequence[Row]) -> str:
    """Returns a remark for a scorer's name, on what split the rows that are not English."""
    names = sorted({row.tokenizer for row in rows} - {words.ENGLISH})
    count = sum(row.tokenizer != words.ENGLISH for row in rows)
    some = f" for {count} rows that are not English" if count < len(rows) else ""
    return f", split by sacrebleu's {' and '.join(names)}{some}" if names else ""


def _rouge(rows: Sequence[Row]) -> dict[str, Score]:
    """Returns each ROUGE, by a row's best reference. For rougeLsum a line is a sentence."""
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL", "rougeLsum"]

    def of_row(row: Row) -> dict[str, Any]:
        split = functools.partial(words.rouge_words, tokenizer=row.tokenizer)
        scorer = RougeScorer(names, tokenizer=SimpleNamespace(tokenize=split))
        return scorer.score_multi(row.references, row.prediction)

    results = [of_row(row) for row in rows]
    stemmed = ", stemmed" if any(row.tokenizer == words.ENGLISH for row in rows) else ""
    scorer = f"rouge-score, F-measure{stemmed}{_other_tokenizers(rows)}"
    return {name: estimate(scorer, [100 * x[name].fmeasure for x in results]) for name in names}


def _coco_rouge_l(rows: Sequence[Row]) -> Score:
    """Returns F = (1 + β²)·P·R / (R + β²·P), with the best P and R over the references."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split))
    weight = _COCO_BETA**2

    def of_row(row: Row) -> float:
        results = [scorer.score(text, row.prediction)["rougeL"] for text in row.references]
        precision, recall, _ = np.max(results, axis=0)
        return precision and 100 * (1 + weight) * precision * recall / (recall + weight * precision)

    return estimate("coco-caption's ROUGE-L, beta 1.2", [of_row(row) for row in rows])


def _bleu(rows: Sequence[Row]) -> Score:
    from sacrebleu.metrics import BLEU

    scorer = BLEU(tokenize="none", smooth_method="none", force=True)
    name = "corpus BLEU-4 without smoothing, as coco-caption's (sacrebleu)"
    return _of_corpus(name, scorer, rows)


def _chrf(rows: Sequence[Row]) -> Score:
    from sacrebleu.metrics import CHRF

    return _of_corpus("corpus chrF2 on the text as it is (sacrebleu)", CHRF(), rows)


def _of_corpus(name: str, scorer: Any, rows: Sequence[Row]) -> Score:
    """Resamples the rows' n-gram counts, through the calls that sacrebleu's own bootstrap uses."""

    def counts(row: Row) -> list[int]:
        streams = [[text] for text in row.references]
        return scorer._extract_corpus_statistics([row.prediction], streams)[0]

    def from_means(means: np.ndarray) -> float:
        totals = np.rint(means * len(rows)).astype(int).tolist()
        return min(100.0, scorer._compute_score_from_stats(totals).score)

    return estimate(name, [counts(row) for row in rows], from_means)


def _exact_match(rows: Sequence[Row]) -> Score:
    matches = [row.prediction.split() in [text.split() for text in row.references] for row in rows]
    return estimate("equal apart from white space", 100 * np.array(matches))


def _meteor(rows: Sequence[Row]) -> Score:
    """Returns METEOR without an interval, since its scorer gives no counts to resample."""
    try:
        from pycocoevalcap.meteor.meteor import Meteor
    except ImportError:
        need = "jaxdiff's meteor extra (pip install '.[meteor]') and Java"
        return Score(f"not computed: it needs {need}")
    if not shutil.which("java"):
        return Score("not computed: METEOR 1.5 needs Java on the PATH")
    predictions = {number: [row.prediction] for number, row in enumerate(rows)}
    references = {number: list(row.references) for number, row in enumerate(rows)}
    scorer = Meteor()
    try:
        value = 100 * scorer.compute_score(references, predictions)[0]
    except (OSError, ValueError):
        scorer.lock.release()  # Its destructor would wait for the lock for ever.
        return Score("not computed: METEOR's Java process failed")
    return Score("METEOR 1.5 (pycocoevalcap)", value)
