"""report.html: one file that needs nothing else."""

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxdiff.report.diffs import diff_pieces
from jaxdiff.report.plots import Point, line_plot
from jaxdiff.utils.files import write_text

Lines = Sequence[Mapping[str, Any]]
_MOST_ROWS = 200
_MOST_POINTS = 1000


def render(path: Path, template: str, **values: Any) -> None:
    """Writes one of this package's templates to `path`, with the values escaped for HTML."""
    write_text(path, _filled(template, **values))


def embedded_replay(frames: Sequence[Any]) -> str:
    """Returns a replay for a notebook, in a frame that leaves the notebook's styles alone."""
    page = html.escape(_filled("replay.html", title="Replay", replays=[frames]))
    style = "width: 100%; height: 11rem; border: 0; background: white"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def write_report(
    path: Path,
    name: str,
    results: Mapping[str, Any],
    rows: Lines,
    replays: Sequence[Sequence[Any]],
    logs: tuple[Lines, Lines],
    settings: Mapping[str, Any],
    cuts: Mapping[str, Sequence[str]],
) -> None:
    """Writes the page. `replays` are of the first rows, and `logs` of training and validation.

    `cuts` has the remarks on lengths, by the rows that they are of.
    """
    training, validation = logs
    plots = {
        "Loss": {"training": _curve(training, "loss"), "validation": _curve(validation, "loss")},
        "Validation loss, by what the network reads": {
            "its own drafts": _curve(validation, "own_path_loss"),
            "the gold text": _curve(validation, "gold_path_loss"),
        },
        "Gradient norm": {"training": _curve(training, "gradient_norm")},
    }
    drawn = [
        line_plot(title, "step", {label: points for label, points in series.items() if points})
        for title, series in plots.items()
        if any(series.values())
    ]
    values = {
        "results": results,
        "rows": rows[:_MOST_ROWS],
        "predictions": len(rows),
        "replays": replays,
        "settings": settings,
        "cuts": cuts,
    }
    render(path, "report.html", title=name, plots=drawn, **values)


def _filled(template: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("jaxdiff.report")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals["diff_pieces"] = diff_pieces
    return environment.get_template(template).render(**values)


def _curve(lines: Lines, name: str) -> list[Point]:
    points = [Point(line["step"], line[name]) for line in lines if name in line]
    return points[:: len(points) // _MOST_POINTS + 1]
