"""Generated tasks, named `task:NAME:SPLIT`. No source is in two splits."""

import datetime
import functools
import random
from collections.abc import Callable, Hashable, Iterator

from jaxdiff.data.star_graphs import LEVELS
from jaxdiff.errors import require_choice

SPLITS = {"test": range(5_000), "validation": range(5_000, 10_000), "train": range(10_000, 60_000)}
Drawn = tuple[Hashable, str, str]  # what makes the example distinct, its source and its target

_MONTHS = "January February March April May June July August September October November December"
_SMALL = (
    "- one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety"
_IRREGULAR_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
    "twenty": "twentieth",
    "thirty": "thirtieth",
}


def _cardinal(number: int) -> list[str]:
    if number < 20:
        return [_SMALL.split()[number]] if number else []
    return [_TENS.split()[number // 10], *_cardinal(number % 10)]


def date_in_words(date: datetime.date) -> str:
    """As in "the third of May nineteen oh five"."""
    *day, last = _cardinal(date.day)
    day.append(_IRREGULAR_ORDINALS.get(last, last + "th"))
    century, year = divmod(date.year, 100)
    if year >= 10:
        years = [*_cardinal(century), *_cardinal(year)]
    elif century % 10 == 0:
        years = [*_cardinal(century // 10), "thousand", *_cardinal(year)]
    else:
        years = [*_cardinal(century), "oh" if year else "hundred", *_cardinal(year)]
    return " ".join(["the", *day, "of", _MONTHS.split()[date.month - 1], *years])


def _draw_date(rng: random.Random) -> Drawn:
    date = datetime.date(1500, 1, 1) + datetime.timedelta(rng.randrange(600 * 365))
    return date, date.isoformat(), date_in_words(date)


def number_in_words(number: int) -> str:
    """For a number from 1 to 999,999,999, with no "and" and no hyphens."""
    words = []
    for size, name in ((10**6, ["million"]), (1000, ["thousand"]), (1, [])):
        if group := number // size % 1000:
            hundreds = [*_cardinal(group // 100), "hundred"] if group >= 100 else []
            words += [*hundreds, *_cardinal(group % 100), *name]
    return " ".join(words)


def _draw_number(rng: random.Random) -> Drawn:
    """Zeros and teens are frequent.

    They shorten the text, so a word's place depends on all the digits before it.
    """
    digits = rng.choice("123456789") + "".join(rng.choices("0001123456789", k=rng.randint(5, 8)))
    return digits, digits, number_in_words(int(digits))


_TASKS: dict[str, Callable[[random.Random], Drawn]] = {"dates": _draw_date, "numbers": _draw_number}
_TASKS |= {name: level.draw for name, level in LEVELS.items()}


@functools.cache
def _examples(name: str) -> list[dict[str, str]]:
    rng = random.Random(name)
    distinct: dict[Hashable, dict[str, str]] = {}
    while len(distinct) < SPLITS["train"].stop:
        identity, source, target = _TASKS[name](rng)
        distinct.setdefault(identity, {"source": source, "target": target})
    return list(distinct.values())


def task_rows(location: str) -> Iterator[dict[str, str]]:
    """The rows of `task:NAME:SPLIT`, which are the same in every run."""
    name, _, split = location.removeprefix("task:").partition(":")
    require_choice(f"The task in {location}", name, _TASKS)
    require_choice(f"The split in {location}", split, SPLITS)
    return (_examples(name)[index] for index in SPLITS[split])
