"""Config files: the shipped presets, and users' own."""

import importlib
import runpy
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxdiff.errors import require


def load_file(argument: str) -> tuple[ConfigDict, str]:
    """Returns the config for `FILE[:WORDS]`, and a name for its run."""
    path, words = _locate(argument)
    namespace = run_file(argument)
    require("get_config" in namespace, f"{path} must define get_config(words).")
    name = "-".join([path.stem, *sorted(words.replace(",", " ").split())])
    return namespace["get_config"](words), name


def run_file(argument: str) -> dict[str, Any]:
    """Runs the file, which may register methods, networks and samplers, and returns its names."""
    path, _ = _locate(argument)
    require(
        path.suffix == ".py",
        f"{path} is not a Python file. --config takes one that defines get_config(words).",
    )
    return runpy.run_path(str(path))


def _locate(argument: str) -> tuple[Path, str]:
    name, colon, words = argument.partition(".py:")
    path = Path(name + ".py" if colon else name)
    if path.is_file():
        return path, words
    shipped = _shipped_files()
    require(
        path.as_posix() in shipped,
        f"{path} does not exist. The shipped configs are: {', '.join(shipped)}.",
    )
    return shipped[path.as_posix()], words


def _shipped_files() -> dict[str, Path]:
    package = importlib.import_module("jaxdiff.configs")
    return {f"configs/{name}.py": Path(package.__path__[0], f"{name}.py") for name in package.NAMES}
