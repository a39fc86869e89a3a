"""Methods and networks, by the names that they registered under."""

import importlib
import pkgutil
import re
from typing import TypeVar

from jaxdiff.errors import require

T = TypeVar("T")


class Registry(dict[str, T]):
    """A config file may add entries, and add them again when it is run again.

    It may also take the name of a `yielding` entry of ours, which it may have had first.
    """

    def __init__(self, noun: str, yielding: tuple[str, ...] = ()) -> None:
        super().__init__()
        self.noun = noun
        self._yielding = yielding
        self.built_in: tuple[str, ...] = ()

    def add(self, name: str, entry: T) -> None:
        """Names go into paths, flags and model cards, and so are plain words."""
        require(
            re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and name != "small",
            f"A {self.noun} cannot be called {name!r}. Use letters, digits and underscores.",
        )
        if name in self._yielding:
            self.built_in = tuple(other for other in self.built_in if other != name)
        require(name not in self.built_in, f"jaxdiff has its own {self.noun} {name}. Rename yours.")
        self[name] = entry

    def import_built_in(self, package: str) -> None:
        """Imports every module of `package`, so that a new file there needs no other change."""
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
            importlib.import_module(f"{package}.{module.name}")
        self.built_in = tuple(self)

    def saved(self, name: str) -> T:
        """The entry that a workdir or an export names. Opening one never runs code from it."""
        require(
            name in self,
            f"The {self.noun} {name!r} is not registered. Import the file that registers it "
            "first; on the command line, name that file with --config=FILE.py.",
        )
        return self[name]
