"""Writes python.md from the tutorial and the docstrings: python docs/reference.py"""

import inspect
from pathlib import Path

import jaxdiff

PAGE = Path(__file__).with_name("python.md")
TUTORIAL = Path(__file__).parents[1] / "examples/tutorial.py"
OPENING = """\
<!-- Made by docs/reference.py: edit that, the tutorial or the docstrings. -->
# Python

Titles for your own texts, from a table with the columns `text` and `title`.
This is `examples/tutorial.py`:

```python
{tutorial}```

[interface.md](interface.md#steering) says what each method can be asked for, and
[configuration.md](configuration.md#sample) lists the samplers' options.
"""


def entry(name, thing):
    """A heading with the signature, less its types, and the docstring."""
    if inspect.isclass(thing):
        return f"## `{name}`\n\n{inspect.getdoc(thing)}\n"
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(thing).parameters.values()
        if each.name != "self"
    ]
    return f"### `{name}{inspect.Signature(parameters)}`\n\n{inspect.getdoc(thing)}\n"


def page():
    """The text of python.md."""
    methods = {
        f"model.{name}": method
        for name, method in vars(jaxdiff.Model).items()
        if not name.startswith("_")
    }
    public = {f"jaxdiff.{name}": getattr(jaxdiff, name) for name in ("fit", "load", "Model")}
    entries = [entry(name, thing) for name, thing in (public | methods).items()]
    return "\n".join([OPENING.format(tutorial=TUTORIAL.read_text()), "## Functions\n", *entries])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
