"""Progress bars that suit a terminal and a log file."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from tqdm import tqdm


def progress_bar(
    name: str, total: int | None, initial: int = 0, shown: bool = True, leave: bool = True
) -> tqdm:
    """Returns a bar that off a terminal is seldom redrawn, and is hidden unless INFO is shown."""
    interval = 0.2 if sys.stderr.isatty() else 30
    quiet = not (shown and logging.getLogger("jaxdiff").isEnabledFor(logging.INFO))
    return tqdm(
        desc=name,
        total=total,
        initial=initial,
        mininterval=interval,
        maxinterval=60,
        disable=quiet,
        leave=leave,
    )


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Shows jaxdiff's INFO messages and bars meanwhile, unless its logger has a level set."""
    log = logging.getLogger("jaxdiff")
    with contextlib.ExitStack() as stack:
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
            stack.callback(log.setLevel, logging.NOTSET)
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
        yield
