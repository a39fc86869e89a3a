"""Progress bars that suit a terminal and a log file."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress_bar(name: str, total: int | None, initial: int = 0) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 30
    quiet = not logging.getLogger("jaxdiff").isEnabledFor(logging.INFO)
    return tqdm(desc=name, total=total, initial=initial, mininterval=interval, maxinterval=60, disable=quiet)


def tracked(items: Iterable[T], name: str, total: int | None = None) -> Iterator[T]:
    with progress_bar(name, total) as bar:
        for item in items:
            yield item
            bar.update()
