"""The precision, recall and F0.5 of edits, from 0 to 100, as in grammatical error correction.

An edit is a run of the source's words and marks with its replacement. It is right only if the
reference has just the same one.
"""

import difflib
import re
from collections.abc import Sequence
from typing import Any

from jaxdiff.evaluation.bootstrap import Score, estimate

_WORD_OR_MARK = re.compile(r"\w+|\S")
_SCORER = "of runs of words and marks that are replaced just as in the reference"


def edits_between(source: str, text: str) -> set[tuple[int, int, tuple[str, ...]]]:
    """Returns each edit's first word, the word after its last, and its new words."""
    before, after = (_WORD_OR_MARK.findall(each) for each in (source, text))
    steps = difflib.SequenceMatcher(a=before, b=after, autojunk=False).get_opcodes()
    return {(i, j, tuple(after[k:m])) for kind, i, j, k, m in steps if kind != "equal"}


def score(
    sources: Sequence[str], texts: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, Score]:
    """Returns the scores over all edits. A row takes the reference that it agrees with best."""
    counts = []
    for source, text, own in zip(sources, texts, references, strict=True):
        made = edits_between(source, text)
        wanted = (edits_between(source, reference) for reference in own)
        best = max(wanted, key=lambda gold: (len(made & gold), -len(gold)))
        counts.append((len(made & best), len(made), len(best)))

    def weighted(share_of_made: float) -> Score:
        """F is right / (w·made + (1 − w)·wanted), with w = 1/(1 + β²). With no edits it is 100."""

        def figure(mean: Any) -> float:
            total = share_of_made * mean[1] + (1 - share_of_made) * mean[2]
            return 100 * mean[0] / total if total else 100.0

        return estimate(_SCORER, counts, figure)

    return {"edit_precision": weighted(1), "edit_recall": weighted(0), "edit_f05": weighted(0.8)}
