"""Line plots as inline SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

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
    doubling: bool = False,
    size: tuple[float, float] = (4.6, 2.9),
) -> str:
    """`doubling` puts x on a logarithmic scale, with a tick at each value."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(size)
        figure.subplots_adjust(left=0.13, right=0.97, bottom=0.16, top=0.9)
        axes = figure.subplots()
        lines = []
        for points in series.values():
            lines += axes.plot(
                [p.x for p in points],
                [p.y for p in points],
                marker="o" if len(points) < 30 else "",
                ms=3,
            )
            for point in points:
                if point.interval:
                    axes.vlines(
                        point.x,
                        point.interval[0],
                        point.interval[1],
                        color=lines[-1].get_color(),
                        alpha=0.5,
                    )
        if doubling:
            ticks = sorted({point.x for points in series.values() for point in points})
            axes.set_xscale("log")
            axes.set_xticks(ticks, map(str, ticks))
            axes.xaxis.set_minor_locator(NullLocator())
        axes.set(title=title, xlabel=x_name)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(lines, list(series), frameon=False)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    svg = text.getvalue()
    return svg[svg.index("<svg") :]
