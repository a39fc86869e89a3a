"""Pairs from clean text: `data.damage` spoils words as people do, and a model learns to mend them.

A run's stored digest covers the damage of its rows, so a change here stops old runs from resuming.
"""

import functools
import random
import re
import string
from collections.abc import Callable

from jaxdiff.errors import UserError, require
from jaxdiff.utils.registry import Registry

# From a word with the marks that touch it, to what is typed in its place, which may be nothing.
Damage = Callable[[str, random.Random], str]

DAMAGES: Registry[Damage] = Registry("damage")
DEFAULT_MIX = "slips=0.08,capitals=0.04,marks=0.04,doubled=0.004,dropped=0.004,confused=0.04"

_WORD = re.compile(r"(\s*)(\S+)")
_LETTERS = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")
_KEYBOARD = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_VOWELS = "aeiou"
_CONFUSABLE = (
    "a/an accept/except advice/advise affect/effect are/our bare/bear brake/break buy/by "
    "choose/chose complement/compliment form/from has/have hear/here is/are its/it's knew/new "
    "know/no lead/led loose/lose of/off passed/past peace/piece principal/principle quiet/quite "
    "right/write sight/site than/then their/there/they're threw/through to/too/two was/were "
    "weak/week weather/whether were/where whose/who's your/you're"
)
_GROUPS = [group.split("/") for group in _CONFUSABLE.split()]


def register_damage(name: str) -> Callable[[Damage], Damage]:
    """Decorates a function `(word, random.Random) -> str`, so that `data.damage` can name it."""

    def register(function: Damage) -> Damage:
        DAMAGES.add(name, function)
        return function

    return register


@functools.lru_cache(maxsize=8)
def chances_in(mix: str) -> dict[str, float]:
    """Returns each damage's chance for a word, from a mix such as `slips=0.1,marks=0.05`."""
    chances = {}
    for part in mix.split(","):
        name, _, chance = (each.strip() for each in part.partition("="))
        try:
            chances[name] = float(chance)
        except ValueError:
            raise UserError(f"data.damage has {part!r}, where NAME=CHANCE is needed.") from None
        require(
            name in DAMAGES,
            f"data.damage names {name!r}, and the kinds are: {', '.join(DAMAGES)}. "
            "jaxdiff.research.register_damage adds your own.",
        )
        require(0 <= chances[name] <= 0.5, f"In data.damage, {name} must be from 0 to 0.5.")
    return chances


def damaged(mix: str, text: str, seed: str = "") -> str:
    """Returns the text with faults, as a pure function of the arguments.

    Each text scales the mix's chances by a factor from 0 to 2, since some writers are careful.
    """
    chances = chances_in(mix)
    rng = random.Random(f"{seed} {text}")
    carelessness = 2 * rng.random()

    def typed(match: re.Match[str]) -> str:
        space, word = match.groups()
        for name, chance in chances.items():
            if word and rng.random() < carelessness * chance:
                word = DAMAGES[name](word, rng)
                require(isinstance(word, str), f"The damage {name} must return a string.")
        return word and space + word

    end = len(text.rstrip())  # The pattern would scan white space at the end once from each place.
    result = _WORD.sub(typed, text[:end])
    if not text[:1].isspace():  # The first word may have gone.
        result = result.lstrip()
    return result + text[end:] if result else text


@register_damage("slips")
def slip(word: str, rng: random.Random) -> str:
    """Returns the word with a letter wrong, dropped, doubled, added, or swapped with the next."""
    places = [place for place, character in enumerate(word) if character.isalpha()]
    if len(places) < 2:
        return word
    place = rng.choice(places)
    before, letter, after = word[:place], word[place], word[place + 1 :]
    stray = _stray_letter(letter.lower(), word, rng)
    wrong = stray.upper() if letter.isupper() else stray
    slips = [wrong + after, after, letter + rng.choice([letter.lower(), stray]) + after]
    if after[:1].isalpha():
        slips.append(after[0] + letter + after[1:])
    return before + rng.choice(slips)


@register_damage("capitals")
def without_capitals(word: str, rng: random.Random) -> str:
    """Returns the word in lower case."""
    return word.lower()


@register_damage("marks")
def without_a_mark(word: str, rng: random.Random) -> str:
    """Returns the word without an apostrophe, or without the mark that ends it."""
    marks = [match.start() for match in re.finditer(r"(?<=\w)['’](?=\w)|[.,;:?!]$", word)]
    place = rng.choice(marks) if marks else len(word)
    return word[:place] + word[place + 1 :]


@register_damage("doubled")
def doubled(word: str, rng: random.Random) -> str:
    """Returns the word twice, unless a mark touches it."""
    return f"{word} {word}" if word.isalpha() else word


@register_damage("dropped")
def dropped(word: str, rng: random.Random) -> str:
    """Returns nothing for a short word. A long one could seldom be guessed."""
    return "" if word.isalpha() and len(word) <= 4 else word


@register_damage("confused")
def confused(word: str, rng: random.Random) -> str:
    """Returns an English word that is often written for this one, if there is any."""

    def other(match: re.Match[str]) -> str:
        own = match[0].lower()
        others = [each for group in _GROUPS if own in group for each in group if each != own]
        if not others:
            return match[0]
        return rng.choice(others).capitalize() if match[0][0].isupper() else rng.choice(others)

    return _LETTERS.sub(other, word, count=1)


def _stray_letter(letter: str, word: str, rng: random.Random) -> str:
    """Returns a key beside the letter's, a vowel for a vowel, or any letter."""
    for number, row in enumerate(_KEYBOARD):
        if (column := row.find(letter)) >= 0:
            rows = _KEYBOARD[max(number - 1, 0) : number + 2]
            beside = "".join(each[max(column - 1, 0) : column + 2] for each in rows)
            alike = _VOWELS if letter in _VOWELS else beside
            pool = rng.choice([beside, alike, string.ascii_lowercase])
            return rng.choice(pool.replace(letter, ""))
    return rng.choice([each for each in word.lower() if each.isalpha()])  # of another alphabet


DAMAGES.built_in = tuple(DAMAGES)
