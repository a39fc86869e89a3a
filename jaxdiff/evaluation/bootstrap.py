"""Scores with the uncertainty that comes from the choice of examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 1000


class Score(NamedTuple):
    """A value and its 95% interval. `scorer` says what made it, or why there is no value."""

    scorer: str
    value: float | None = None
    interval: tuple[float, float] | None = None


def estimate(scorer: str, rows: Any, statistic: Callable[[Any], float] = float) -> Score:
    """Returns `statistic` of the rows' mean, with a 95% percentile interval.

    Every score gets the same resamples.
    """
    rows = np.asarray(rows, float)
    rng = np.random.RandomState(0)
    resampled = [
        statistic(rows[rng.randint(len(rows), size=len(rows))].mean(axis=0))
        for _ in range(_RESAMPLES)
    ]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Score(scorer, float(statistic(rows.mean(axis=0))), (float(low), float(high)))


def as_results(scores: dict[str, Score]) -> dict[str, Any]:
    """Returns the scores as results.json holds them: by name, with `scorers` and `intervals`."""
    values = {name: score.value for name, score in scores.items() if score.value is not None}
    intervals = {name: score.interval for name, score in scores.items() if score.interval}
    return values | {
        "scorers": {name: score.scorer for name, score in scores.items()},
        "intervals": intervals,
    }
