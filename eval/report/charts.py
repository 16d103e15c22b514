"""Draws the report's curves."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

from ..scores import Decoding
from .drawing import Chart, Curve, Line, line_chart
from .groups import Group
from .runs import Record
from .tables import column_of, column_titles, latest_scores


def lines_of(groups: list[Group], curve: Callable[[Record], Curve]) -> list[Line]:
    return [Line(group.label, number, list(map(curve, group.records))) for number, group in enumerate(groups)]


def by_tokens(record: Record, key: str) -> Curve:
    return {record.metrics["tokens"][step]: value for step, value in record.metrics.get(key, {}).items()}


def losses(groups: list[Group]) -> list[Chart]:
    def by_flops(record: Record, key: str) -> Curve:
        curve = by_tokens(record, key) if record.token_flops else {}
        return {record.teacher_flops + tokens * (record.token_flops or 0): value for tokens, value in curve.items()}

    def by_epochs(record: Record, key: str) -> Curve:
        sources = [series for name, series in record.metrics.items() if name.endswith("/epochs")]
        curve = {fmean(each[step] for each in sources): value for step, value in record.metrics.get(key, {}).items()}
        return curve if record.conditions.get("data.unique_tokens") or max(curve, default=0) > 1.5 else {}

    charts = []
    for title, key in (("Training loss", "loss/ntp"), ("Validation loss", "val/loss/ntp")):
        axes = {"tokens": by_tokens, "FLOPs, with the teacher's": by_flops}
        if "val" in key:
            axes["epochs"] = by_epochs
        for xlabel, curve in axes.items():
            lines, unit = lines_of(groups, partial(curve, key=key)), xlabel.split(",")[0]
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
