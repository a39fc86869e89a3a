"""Mistakes that the user can mend."""

import difflib
from collections.abc import Collection


class UserError(ValueError):
    """The command line prints this message without a traceback."""


class Stopped(KeyboardInterrupt):
    """A run has saved its state and stopped on request, on every host."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    require(value in choices, f"{name} is {value!r}; it must be one of: {', '.join(choices)}.")


def suggestion(word: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
