"""What both sides are given, and how they are timed. It imports neither JAX nor PyTorch."""

import concurrent.futures
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

PRETRAINED = "facebook/bart-base"
BOS, PAD, EOS = 0, 1, 2
PAPER_SOURCE = 512
PAPER_CANVAS = 128
SQUAD_CANVAS = 48  # of configs/squad.py

# 24 evenly spaced quantiles of validation rows: SQuAD v1.1 and XSum in BART's tokens, and LM1B in
# BERT's.
# fmt: off
SQUAD_SOURCES = (59, 84, 103, 111, 118, 122, 127, 132, 137, 142, 146, 152,
                 159, 164, 171, 178, 185, 194, 204, 215, 230, 253, 279, 367)
SQUAD_QUESTIONS = (6, 7, 8, 9, 9, 10, 10, 10, 11, 11, 11, 12,
                   12, 13, 13, 14, 14, 15, 15, 16, 17, 18, 19, 23)
XSUM_SOURCES = (69, 89, 113, 150, 183, 214, 243, 269, 288, 310, 334, 352,
                371, 402, 441, 486, 535, 603, 661, 718, 845, 1000, 1182, 1584)
XSUM_SUMMARIES = (14, 17, 19, 20, 21, 21, 22, 23, 23, 24, 25, 25,
                  26, 26, 27, 28, 29, 29, 30, 31, 32, 33, 36, 41)
LM1B = (7, 10, 12, 14, 16, 17, 19, 20, 21, 23, 24, 26,
        27, 29, 30, 32, 33, 35, 37, 39, 42, 45, 51, 63)
# fmt: on

Rows = list[list[int]]


@dataclass(frozen=True)
class Workload:
    gpu: bool
    weights: str  # pretrained, random, or tiny to try the benchmark itself
    repeats: int
    sources: Rows  # with their start and end tokens
    questions: Rows

    @property
    def bart(self) -> dict[str, int]:
        if self.weights == "tiny":
            return {"vocabulary": 300, "width": 16, "heads": 2, "layers": 1}
        return {"vocabulary": 50265, "width": 768, "heads": 12, "layers": 6}

    def typical_sources(self, count: int) -> Rows:
        """At evenly spaced quantiles of length."""
        ordered = sorted(self.sources, key=len)
        return [ordered[(2 * index + 1) * len(ordered) // (2 * count)] for index in range(count)]

    def seconds(self, run: Callable[[], Any], warm_up: Callable[[], Any] | None = None) -> float:
        """The median, after a call that is not timed. `run` must wait for its result."""
        (warm_up or run)()
        times = []
        for _ in range(self.repeats):
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
        return statistics.median(times)


def in_its_own_process(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Returns the call's result. Its peak memory is its own, and its threads end with it."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(call, *arguments, **options).result()


def random_rows(lengths: tuple[int, ...], count: int, seed: int = 0) -> Rows:
    """No timing depends on which tokens a row holds."""
    rng = np.random.RandomState(seed)
    return [rng.randint(4, 256, (length,)).tolist() for length in rng.choice(lengths, count)]


def framed(rows: Rows) -> Rows:
    return [[BOS, *row[: PAPER_SOURCE - 2], EOS] for row in rows]


def squad_rows(path: str | None) -> tuple[Rows, Rows]:
    """The sources and questions of a file, or else random tokens in rows of their lengths."""
    if path is None:
        return framed(random_rows(SQUAD_SOURCES, 2048)), random_rows(SQUAD_QUESTIONS, 2048, seed=1)
    import tokenizers

    from jaxdiff.data.examples import read_examples

    tokenizer = tokenizers.Tokenizer.from_pretrained(PRETRAINED)
    examples = list(read_examples(path, "{answer} [SEP] {context}", "{question}"))
    sources, questions = (
        [row.ids for row in tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]
        for texts in zip(*examples[:: len(examples) // 2048 + 1], strict=True)
    )
    return framed(sources), questions
