"""Perplexity over many texts: exp(Σ nll / Σ tokens), or an upper bound on it."""

import math
from collections.abc import Sequence

from jaxdiff.data.encoding import Cut
from jaxdiff.data.examples import Row
from jaxdiff.evaluation.bootstrap import Score, estimate
from jaxdiff.inference.likelihood import Likelihood, perplexity, perplexity_name, scorer
from jaxdiff.inference.loaded_model import GenerationConfig, LoadedModel
from jaxdiff.types import HasLikelihood

_DRAWS = 2  # The interval over the rows covers their noise too.


def score(
    model: LoadedModel, rows: Sequence[Row], config: GenerationConfig | None = None
) -> dict[str, Score]:
    """Returns the first references' perplexity, cut as in training, if the method has one."""
    method = model.settings.method
    if not isinstance(method, HasLikelihood):
        return {}
    pairs = model.encoder(config).pairs([(row.source, row.references[0]) for row in rows])
    room_after = model.metadata.task.room_after
    pairs = [(source, _within(target, room_after(len(source)))) for source, target in pairs]
    if not pairs:
        return {}
    scores = scorer(model, seed=None, batch_size=None, draws=_DRAWS)(pairs)
    sums = [(each.nll, each.tokens) for each in scores]
    kind = "exact" if method.is_exact else "an upper bound"
    name = f"{kind}, of the references in the model's own tokens"
    return {perplexity_name(method): estimate(name, sums, lambda mean: perplexity(*mean))}


def _within(target: list[int], room: int) -> list[int]:
    return target if len(target) <= room else Cut(target[:room])


def in_words(scores: Sequence[Likelihood]) -> str:
    """Returns a sentence that sums up the scores."""
    nll = sum(each.nll for each in scores)
    tokens = sum(each.tokens for each in scores)
    counts = f"{len(scores):,} texts, {tokens:,} tokens"
    figure = f"{perplexity(nll, tokens):.2f}"
    if scores[0].exact:
        return f"{counts}: {nll / tokens:.4f} nats a token, a perplexity of {figure}."
    error = math.hypot(*(each.standard_error for each in scores)) / tokens
    return (
        f"{counts}: a bound of {nll / tokens:.4f} ± {error:.4f} nats a token, "
        f"a perplexity of at most {figure}."
    )
