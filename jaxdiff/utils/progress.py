"""Progress bars that suit a terminal and a log file."""

import logging
import sys

from tqdm import tqdm


def progress_bar(
    name: str, total: int | None, initial: int = 0, shown: bool = True, leave: bool = True
) -> tqdm:
    """Redrawn only rarely off a terminal, and hidden when jaxdiff logs nothing at INFO."""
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
