"""Keeps other libraries from configuring the program's logging."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Leaves the root logger as it was, after a block that calls Orbax or TFDS.

    They log through absl, which gives the root logger a handler whenever it has none.
    """
    handler = _StandIn(logging.WARNING)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


class _StandIn(logging.Handler):
    """Does what Python does without a handler: prints the warnings that no other one takes."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers: list[logging.Handler] = []
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger:
            handlers += logger.handlers
            logger = logger.parent
        is_alone = all(isinstance(handler, _StandIn) for handler in handlers)
        if is_alone and handlers[:1] == [self] and logging.lastResort:
            logging.lastResort.handle(record)
