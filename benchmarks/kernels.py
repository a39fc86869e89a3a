"""Each GPU kernel against its plain version at BART's sizes, in bfloat16.

It measures the relative error, and the time of both.
"""

import functools

from benchmarks.workload import PAPER_CANVAS, PAPER_SOURCE, Workload
from jaxdiff.ops import parity


def compare(work: Workload) -> dict[str, dict[str, float]]:
    """Off a GPU the head runs in Pallas's interpreter, and cuDNN not at all."""
    vocabulary, width, heads, _ = work.bart.values()
    cases = parity.head_cases(16, PAPER_CANVAS, width, vocabulary)
    if work.gpu:
        cases |= parity.attention_cases(16, heads, width // heads, PAPER_CANVAS - 1, PAPER_SOURCE)
    return {
        name: {
            "error": case.error(),
            "kernel_seconds": work.seconds(functools.partial(case.run, kernel=True)),
            "plain_seconds": work.seconds(functools.partial(case.run, kernel=False)),
        }
        for name, case in cases.items()
    }
