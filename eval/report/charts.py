"""Draws the report's charts: curves, testbeds and analyses."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import fmean

from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from megatron_ext.runs.directory import RunDirectory

from ..scores import STREET_MAP, Decoding, StreetMap
from .drawing import Chart, Curve, Line, line_chart, picture
from .groups import Group, validation_sets
from .runs import LOSS, Record
from .tables import column_of, column_titles, latest_scores

# Each entry is a chart's title, its axis labels, and the families of `task/FAMILY/NUMBER` metrics that it shows.
FAMILIES = [
    ("Accuracy by position", "place in the path", "share right", ["position"]),
    ("Accuracy by length", "length", "share right all the way", ["transformer", "rnn"]),
    ("Which equation fails first", "equation", "share of problems", ["first_fault"]),
]


def lines_of(groups: list[Group], curve: Callable[[Record], Curve]) -> list[Line]:
    return [Line(group.label, number, list(map(curve, group.records))) for number, group in enumerate(groups)]


def by_tokens(record: Record, key: str) -> Curve:
    return {record.metrics["tokens"][step]: value for step, value in record.metrics.get(key, {}).items()}


def losses(groups: list[Group]) -> list[Chart]:
    def by_flops(record: Record, key: str) -> Curve:
        curve = by_tokens(record, key) if record.token_flops else {}
        return {record.teacher_flops + tokens * (record.token_flops or 0): value for tokens, value in curve.items()}

    def by_hours(record: Record, key: str) -> Curve:
        return {
            record.hours[step]: value for step, value in record.metrics.get(key, {}).items() if step in record.hours
        }

    def by_epochs(record: Record, key: str) -> Curve:
        sources = [series for name, series in record.metrics.items() if name.endswith("/epochs")]
        curve = {fmean(each[step] for each in sources): value for step, value in record.metrics.get(key, {}).items()}
        return curve if record.conditions.get("data.unique_tokens") or max(curve, default=0) > 1.5 else {}

    charts = []
    validated = [(f"Validation loss{name}", LOSS, rows) for rows, name in validation_sets(groups).items()]
    for title, key, rows in [("Training loss", "loss/ntp", ""), *validated]:
        axes = {"tokens": by_tokens, "FLOPs, with the teacher's": by_flops}
        if "val" in key:
            axes |= {"epochs": by_epochs, "GPU-hours, with the teacher's": by_hours}
        for xlabel, curve in axes.items():
            lines, unit = lines_of(groups, partial(curve, key=key)), xlabel.split(",")[0]
            lines = [line for line in lines if rows in ("", groups[line.number].first.held_out)]
            charts += line_chart(f"{title} by {unit}", xlabel, "next-token loss, nats", lines, late=True)
    return charts


def terms(groups: list[Group]) -> list[Chart]:
    keys = sorted({key for group in groups for key in group.first.metrics if key.startswith("loss/")} - {"loss/ntp"})
    titles = {key: (key.removeprefix("loss/"), "training loss, before its weight") for key in keys}
    titles["val/effective_rank"] = "Effective rank of the final states", "effective rank"
    charts = []
    for key, (title, ylabel) in titles.items():
        charts += line_chart(title, "tokens", ylabel, lines_of(groups, partial(by_tokens, key=key)), late=key in keys)
    return charts


def benchmarks(groups: list[Group]) -> list[Chart]:
    def by_k(record: Record, column: str) -> Curve:
        metrics = score.metrics if (score := latest_scores(record).get(column)) else {}
        return {int(key[5:]): value or 0 for key, value in metrics.items() if key.startswith("pass@")}

    def during(record: Record, column: str) -> Curve:
        tokens = record.metrics.get("tokens", {})
        scores = [each for each in record.scores if column_of(each) == column and each.step in tokens]
        curve = {tokens[each.step or 0]: value for each in scores if (value := each.metrics[each.headline]) is not None}
        return curve if len(curve) > 1 else {}

    charts = []
    for column, title in column_titles(groups).items():
        charts += line_chart(title, "k", "pass@k", lines_of(groups, partial(by_k, column=column)))
        lines = lines_of(groups, partial(during, column=column))
        charts += line_chart(f"{title}, during training", "tokens", "score", lines)
    return charts


def acceptance(results: list[Decoding]) -> list[Chart]:
    """Plot acceptance by depth for the longest fixed-length draft, which low confidence never cuts short."""
    charts = []
    for result in results:
        fixed = {(row.temperature, row.prompts): row for row in result.rows if row.decoder[-1].isdigit()}
        lines = [
            Line(f"{kind}, temperature {temperature:g}", number, [dict(enumerate(row.by_depth, 1))])
            for number, ((temperature, kind), row) in enumerate(fixed.items())
        ]
        charts += line_chart(f"Acceptance by depth: {result.model}", "depth in the draft", "share accepted", lines)
    return charts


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
            if analysis := record.analysis:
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
