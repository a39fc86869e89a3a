"""Methods, networks and samplers, by the names that they registered under."""

import dataclasses
import importlib
import pkgutil
import re
from typing import Any, TypeVar

from jaxdiff.errors import require

T = TypeVar("T")


class Registry(dict[str, T]):
    """A config file may add entries, and add them again when it is run again.

    If entries are `replaceable`, it may take the name of one of ours.
    """

    def __init__(self, noun: str, replaceable: bool = False) -> None:
        super().__init__()
        self.noun = noun
        self._replaceable = replaceable
        self.built_in: tuple[str, ...] = ()

    def add(self, name: str, entry: T) -> None:
        """Adds an entry. Names go into paths, flags and model cards, and so are plain words."""
        require(
            re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and name != "small",
            f"A {self.noun} cannot be called {name!r}. Use letters, digits and underscores.",
        )
        if self._replaceable:
            self.built_in = tuple(other for other in self.built_in if other != name)
        require(name not in self.built_in, f"jaxdiff has its own {self.noun} {name}. Rename yours.")
        self[name] = entry

    def import_built_in(self, package: str) -> None:
        """Imports every module of `package`, so that a new file there needs no other change."""
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
        self.built_in = tuple(self)

    def saved(self, name: str) -> T:
        """Returns the entry that a workdir or an export names. No code is ever run from those."""
        require(
            name in self,
            f"The {self.noun} {name!r} is not registered. Import the file that registers it "
            "first; on the command line, name that file with --config=FILE.py.",
        )
        return self[name]


def config_keys(section: Any, what: str) -> list[str]:
    """Returns the fields of a class of settings, which must be hashable and have plain defaults."""
    is_frozen = dataclasses.is_dataclass(section) and vars(section).get("__hash__")
    require(is_frozen, f"{what} must be a @dataclass(frozen=True).")
    for field in dataclasses.fields(section):
        require(
            isinstance(field.default, bool | int | float | str),
            f"{what}: the field {field.name} needs a default that is a bool, a number or a string.",
        )
    return [field.name for field in dataclasses.fields(section)]
