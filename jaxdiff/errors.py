"""Mistakes that the user can mend."""

import difflib
import re
from collections.abc import Collection

# Control characters, those that reorder a line, and bytes of a file's name that are no text.
_STEERS_A_TERMINAL = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# What other tools call our keys and options, where spelling alone would suggest a wrong one.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "bs": "batch_size",
    "wd": "weight_decay",
    "epochs": "steps",
    "max_steps": "steps",
    "max_grad_norm": "clip_norm",
    "max_tokens": "max_new_tokens",
    "num_beams": "beams",
    "gen_length": "max_new_tokens",
    "block_length": "block_size",
    "denoising_steps": "steps",
    "cfg_scale": "guidance",
    "confidence_threshold": "threshold",
    "alg": "order",
    "remasking": "order",
    "remasking_strategy": "order",
}


class UserError(ValueError):
    """The command line prints this message without a traceback."""


class Stopped(KeyboardInterrupt):
    """A run has saved its state and stopped on request, on every host."""


def require(condition: object, message: str) -> None:
    """Raises a UserError with `message` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises a UserError that lists the `choices` unless `value` is one of them."""
    require(value in choices, f"{name} is {value!r}; it must be one of: {', '.join(choices)}.")


def suggestion(word: str, known: Collection[str]) -> str:
    """A "Did you mean" to append to a message, or nothing if no known word is close."""
    close = nearest(word, known)
    return f" Did you mean {close}?" if close else ""


def nearest(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    """Returns the known word that was most likely meant. Words may be dotted keys."""
    word = word.replace("-", "_")
    section, dot, name = word.rpartition(".")
    name = _OTHER_NAMES.get(name, name)
    namesakes = [key for key in known if key.rpartition(".")[2] == name]
    close = difflib.get_close_matches(section + dot + name, namesakes, n=1, cutoff=0)
    return next(iter(close or difflib.get_close_matches(word, known, n=1, cutoff=cutoff)), None)


def require_no_typo(flag: str, known: Collection[str]) -> None:
    """Raises a UserError if `flag` is not known, but is very like one that is."""
    close = None if flag in known else nearest(flag, known, cutoff=0.75)
    require(not close, f"There is no flag --{flag}. Did you mean --{close}?")


def first_line(error: BaseException) -> str:
    """Of the error's message, or the name of its type if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def printable(text: str) -> str:
    """Users' text must not steer the terminal, so an escape is shown as `\\x1b`."""
    return _STEERS_A_TERMINAL.sub(lambda found: ascii(found[0])[1:-1], text)
