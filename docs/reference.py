"""Writes python.md from the docstrings and the samplers: python docs/reference.py"""

import dataclasses
import inspect
from pathlib import Path

import jaxdiff
from jaxdiff import samplers
from jaxdiff.research import TokenChoice

PAGE = Path(__file__).with_name("python.md")
OPENING = """\
<!-- Made by docs/reference.py: edit that, or the docstrings. -->
# Python

This is the reference. [The tutorial](tutorial.md#all-in-python) shows these calls in use.
"""
SAMPLERS = """\
## Sampler objects

`jaxdiff.samplers` has frozen dataclasses to pass as `sampler=`, as in `Confidence(steps=4)`.
An object runs with the defaults below, and not with the model's settings. All take
{shared}.
[configuration.md](configuration.md#sample) explains the options.

| Class | Further options |
|---|---|
{rows}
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


def listed(options):
    return ", ".join(f"`{key}={value!r}`" for key, value in options.items())


def sampler_table():
    """Each built-in sampler's options, less those that it has from `TokenChoice` unchanged."""
    shared = dataclasses.asdict(TokenChoice())
    rows = []
    for name in samplers.__all__:
        options = getattr(samplers, name).defaults().items()
        own = {key: x for key, x in options if (key, x) not in shared.items()}
        rows.append(f"| `{name}` | {listed(own)} |")
    return SAMPLERS.format(shared=listed(shared), rows="\n".join(rows))


def page():
    """The text of python.md."""
    public = {f"jaxdiff.{name}": getattr(jaxdiff, name) for name in ("fit", "load", "Model")}
    public |= {
        f"model.{name}": method
        for name, method in vars(jaxdiff.Model).items()
        if inspect.isfunction(method) and not name.startswith("_")
    }
    public["jaxdiff.Result"] = jaxdiff.Result
    entries = [entry(name, thing) for name, thing in public.items()]
    return "\n".join([OPENING, "## Functions\n", *entries, sampler_table()])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
