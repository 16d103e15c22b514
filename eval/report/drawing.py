"""Draws lines as an SVG chart, in which each group keeps its colour."""

import base64
import io
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

COLOURS = ("#444444", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294")
DASHES = ("-", "--", ":", "-.")
POINTS = 200
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "",
}

Curve = dict[float, float]


@dataclass(frozen=True)
class Line:
    label: str
    number: int  # chooses the colour
    seeds: Sequence[Curve]
    style: int = 0  # chooses the dashes, among a group's lines


@dataclass(frozen=True)
class Chart:
    title: str
    source: str  # a data: URL, so that nothing in it can reach the page


def line_chart(title: str, xlabel: str, ylabel: str, lines: Sequence[Line], late: bool = False) -> list[Chart]:
    """Return one chart, or none if there is nothing to draw. `late` lets the start of a loss curve run off it."""
    if not (lines := [line for line in lines if any(line.seeds)]):
        return []
    labels = [textwrap.fill(line.label, 64) for line in lines]
    legend_height = sum(0.21 + 0.16 * label.count("\n") for label in labels)
    with matplotlib.rc_context(STYLE):
        axes = Figure((5.6, 3.4 + legend_height), layout="constrained").subplots()
        handles, y_ranges, x_max = [], [], 0.0
        for line in lines:
            x, y = _downsample([seed for seed in line.seeds if seed])
            colour = COLOURS[line.number % len(COLOURS)]
            dashes = DASHES[(line.style + line.number // len(COLOURS)) % len(DASHES)]
            handles += axes.plot(x, y.mean(0), dashes, color=colour, lw=1.4, marker="o" if len(x) <= 25 else "", ms=3.5)
            axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, lw=0)
            y_ranges.append((y.min(), y[:, len(x) // 20 :].max()))
            x_max = max(x_max, *x)
        low, high = min(low for low, _ in y_ranges), max(high for _, high in y_ranges)
        if late and high > low:
            axes.set_ylim(low - 0.05 * (high - low), high + 0.1 * (high - low))
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=x_max >= 2))
        if x_max >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.figure.legend(handles, labels, loc="outside lower center", frameon=False)
        return [picture(title, axes)]


def picture(title: str, axes: Axes) -> Chart:
    out, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(out, format="svg", metadata={"Date": None})
    return Chart(title, f"data:image/svg+xml;base64,{base64.b64encode(out.getvalue()).decode()}")


def _downsample(seeds: Sequence[Curve]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return x [points] and y [seeds, points] at the first seed's points, averaged in bins if those are many."""
    x = np.array(sorted(seeds[0]), dtype=float)
    y = np.stack([np.interp(x, sorted(seed), [seed[each] for each in sorted(seed)]) for seed in seeds])
    bins = np.array_split(np.arange(len(x)), min(len(x), POINTS))
    return np.array([x[each].mean() for each in bins]), np.stack([y[:, each].mean(1) for each in bins], axis=1)
