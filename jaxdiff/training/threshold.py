"""Finds the threshold of an `edit` model on the validation rows, once it is trained."""

import itertools
import logging

from jaxdiff.config import resolution
from jaxdiff.data import corpus
from jaxdiff.data.examples import examples_of
from jaxdiff.evaluation import edit_scores
from jaxdiff.inference import generation
from jaxdiff.inference.loaded_model import LoadedModel
from jaxdiff.inference.requests import Job
from jaxdiff.settings import Settings

log = logging.getLogger(__name__)

_THRESHOLDS = (0.8, 0.7, 0.6, 0.5, 0.4)  # A tie goes to the first, which edits least.
_MOST_ROWS = 200
_MOST_CHARACTERS = 60_000  # Long rows hold many edits each, so fewer of them are enough.


def with_best_threshold(model: LoadedModel) -> Settings:
    """Returns the model's settings, with the `sample.threshold` whose edits have the best F0.5."""
    first = itertools.islice(examples_of(corpus.validation_rows(model.settings.data)), _MOST_ROWS)
    rows = next(corpus.sized_chunks(first, _MOST_CHARACTERS))
    sources = [row.source for row in rows]
    references = [[row.target] for row in rows]

    def f05(threshold: float) -> float:
        config = model.configure(options={"threshold": threshold})
        texts = list(generation.generate(model, map(Job, sources), config))
        return edit_scores.score(sources, texts, references)["edit_f05"].value or 0.0

    scores = {threshold: f05(threshold) for threshold in _THRESHOLDS}
    best = max(scores, key=scores.__getitem__)
    tried = ", ".join(f"{score:.1f} at {threshold}" for threshold, score in scores.items())
    log.info("sample.threshold=%s. On %d validation rows F0.5 is %s.", best, len(rows), tried)
    return resolution.changed(model.settings, {"sample.threshold": best})
