"""Line plots as inline SVG."""

import io
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

# Labels are users' text, so a dollar sign is not mathematics. The salt makes the same data give
# the same file.
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxdiff",
    "font.size": 9,
}


class Point(NamedTuple):
    """`interval` is the low and the high end of an error bar on y."""

    x: float
    y: float
    interval: Sequence[float] | None = None


def line_plot(
    title: str,
    x_name: str,
    series: Mapping[str, Sequence[Point]],
    levels: Collection[str] = (),
    size: tuple[float, float] = (4.6, 2.9),
) -> str:
    """Returns an SVG. The series named in `levels` also get a dotted line at their best y."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(size)
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.9)
        axes = figure.subplots()
        lines = []
        for label, points in series.items():
            xs, ys = [point.x for point in points], [point.y for point in points]
            lines += axes.plot(xs, ys, marker="o" if len(points) < 30 else "", ms=3)
            color = lines[-1].get_color()
            for x, _, interval in points:
                if interval:
                    axes.vlines(x, interval[0], interval[1], color=color, alpha=0.5)
            if label in levels:
                axes.axhline(max(ys), color=color, linestyle=":", linewidth=1)
        axes.set(title=title, xlabel=x_name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(lines, list(series), frameon=False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
