"""Draws the report's charts of testbeds and analyses."""

from collections import defaultdict
from functools import partial

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from megatron_ext.runs.directory import RunDirectory

from ..scores import ANALYSIS, STREET_MAP, Analysis, StreetMap
from .charts import by_tokens, lines_of
from .drawing import Chart, Curve, Line, line_chart, picture
from .groups import Group
from .runs import Record

# Each entry is a chart's title, its axis labels, and the families of `task/FAMILY/NUMBER` metrics that it shows.
FAMILIES = [
    ("Accuracy by position", "place in the path", "share right", ["position"]),
    ("Accuracy by length", "length", "share right all the way", ["transformer", "rnn"]),
    ("Which equation fails first", "equation", "share of problems", ["first_fault"]),
]


def testbeds(groups: list[Group]) -> list[Chart]:
    def by_number(record: Record, family: str) -> Curve:
        prefix = f"task/{family}/"
        latest = {key: series[max(series)] for key, series in record.metrics.items() if key.startswith(prefix)}
        return {int(key.removeprefix(prefix)): value for key, value in latest.items()}

    charts = []
    keys = {key for group in groups for key in group.first.metrics if key.startswith("task/") and key.count("/") == 1}
    for key in sorted(keys - {"task/steps_to_converge"}):
        charts += line_chart(key, "tokens", "share", lines_of(groups, partial(by_tokens, key=key)))
    for title, xlabel, ylabel, families in FAMILIES:
        lines = [
            Line(f"{line.label}, {family}" if len(families) > 1 else line.label, line.number, line.seeds, style)
            for style, family in enumerate(families)
            for line in lines_of(groups, partial(by_number, family=family))
        ]
        charts += line_chart(title, xlabel, ylabel, lines)
    for group in groups:
        if group.first.folder and (file := RunDirectory(group.first.folder).scores / STREET_MAP).exists():
            charts.append(_street_map(f"The map that {group.first.name} rides on", StreetMap.read(file)))
    return charts


def analyses(groups: list[Group]) -> list[Chart]:
    seeds: dict[tuple[str, str, str], dict[tuple[int, int, str], list[Curve]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        for record in group.records:
            if record.folder and (file := RunDirectory(record.folder).scores / ANALYSIS).exists():
                analysis = Analysis.read(file)
                label = group.label + (f", at step {analysis.step:,}" if analysis.step != record.step else "")
                for plot in analysis.plots:
                    for style, (name, curve) in enumerate(plot.curves.items()):
                        key = number, style, f"{label}: {name}" if name else label
                        seeds[plot.title, plot.across, plot.up][key].append({float(x): y for x, y in curve.items()})
    charts = []
    for titles, curves in seeds.items():
        lines = [Line(label, number, each, style) for (number, style, label), each in curves.items()]
        charts += line_chart(*titles, lines)
    return charts


def _street_map(title: str, streets: StreetMap) -> Chart:
    axes = Figure((5.6, 5.6), layout="constrained").subplots()
    kinds = (
        ("not ridden", streets.unused, "#cccccc"),
        ("ridden", streets.used, "#222222"),
        ("impossible", streets.impossible, "#e00000"),
    )
    width = 1.6 if len(streets.used) + len(streets.unused) < 2000 else 0.5
    for label, segments, colour in kinds:
        lines = [(each[:2], each[2:]) for each in segments]
        axes.add_collection(LineCollection(lines, colors=colour, linewidths=width, label=f"{label} ({len(lines):,})"))
    axes.set(aspect="equal", xlabel="blocks east", ylabel="blocks north")
    axes.autoscale_view()
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return picture(title, axes)
