"""Lets a training step finish, and its state be saved, before Ctrl-C or SIGTERM ends the run."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[threading.Event]:
    """The event is set by the first signal. A second one has its usual effect."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.getsignal(number) for number in signals}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        requested.set()
        restore()

    for number in previous:
        signal.signal(number, note)
    try:
        yield requested
    finally:
        restore()
