"""The report's tables."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from scipy import stats

from ..scores import Decoding, Score
from .groups import Group, baseline_of, differing
from .runs import Record
from .statistics import mean_and_error, paired_interval

INCIDENTAL = ("harness", "backend", "precision")  # they move a score by rounding, and make no column of their own
LOSS, BEST = "val/loss/ntp", "best validation loss"


@dataclass(frozen=True)
class Figure:
    value: float
    text: str
    error: float | None = None
    interval: tuple[float, float] | None = None

    @property
    def noise(self) -> bool:
        return self.interval is not None and self.interval[0] <= 0 <= self.interval[1]

    def __str__(self) -> str:
        return self.text


Cell = Figure | str


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]


def column_of(score: Score) -> str:
    """Scores can be compared if they have the same."""
    return json.dumps([score.task, score.fingerprint, {k: v for k, v in score.settings.items() if k not in INCIDENTAL}])


def latest_scores(record: Record) -> dict[str, Score]:
    last = max((score.step or 0 for score in record.scores), default=0)
    return {column_of(score): score for score in record.scores if (score.step or 0) == last}


def column_titles(groups: list[Group]) -> dict[str, str]:
    scores = {
        column: score for group in groups for record in group.records for column, score in latest_scores(record).items()
    }
    titles = {}
    for column, score in sorted(scores.items()):
        rivals = [each for each in scores.values() if (each.task, each.headline) == (score.task, score.headline)]
        keys = {*differing([each.settings for each in rivals]), "temperature", "limit"} - set(INCIDENTAL)
        details = [f"{key} {score.settings[key]}" for key in sorted(keys) if score.settings.get(key) is not None]
        details += [f"version {score.fingerprint[:4]}"] * (len({each.fingerprint for each in rivals}) > 1)
        titles[column] = ", ".join([f"{score.task} {score.headline}", *details])
    return titles


def spread(values: list[float], of: int) -> Cell:
    if not values:
        return ""
    mean, error = mean_and_error(values)
    text = f"{mean:.3f}" + (f" ± {error:.3f}" if error is not None else "")
    return Figure(mean, text + (f" ({len(values)} of {of})" if len(values) < of else ""), error)


def results(groups: list[Group]) -> list[Table]:
    titles = column_titles(groups)
    keys = {key for group in groups for record in group.records for key in record.metrics}
    finals = [*{LOSS} & keys, *sorted(key for key in keys if key.startswith("task/") and key.count("/") == 1)]
    if any(_finals(group, BEST) != _finals(group, LOSS) for group in groups):
        finals.append(BEST)  # where runs overfit, the last loss alone favours the slowest learner
    rows: list[list[Cell]] = []
    differences: list[list[Cell]] = []
    for group in groups:
        count = len(group.records)
        cells = [spread(_finals(group, key), count) for key in finals]
        cells += [spread(_values(_scores(group, column)), count) for column in titles]
        rows.append([group.label, Figure(count, str(count)), *cells])
        if baseline := baseline_of(group, groups):
            cells = [_final_gap(group, baseline, key) for key in finals]
            differences.append(
                [group.label, *cells, *(_difference(_scores(group, each), _scores(baseline, each)) for each in titles)]
            )
    header = [*("validation loss" if key == LOSS else key for key in finals), *titles.values()]
    note = "Mean and standard error over seeds. Validation loss is that of the next token, in nats."
    method = (
        "For benchmarks, a 95% paired bootstrap interval over documents and seeds, marked as noise if it holds 0. "
        "With a single seed it leaves out how much runs vary. Elsewhere, the standard error over seeds, and a t-test."
    )
    tables = [Table("Results", note, ["objective", "seeds", *header], rows)]
    return tables * bool(rows) + [Table("Difference from NTP", method, ["objective", *header], differences)] * bool(
        differences
    )


def speed(groups: list[Group]) -> list[Table]:
    rows: list[list[Cell]] = []
    for group in groups:
        for record in group.records:
            if record.step:
                tokens = record.metrics["tokens"][record.step]
                flops = [record.token_flops * tokens + record.teacher_flops] if record.token_flops else []
                medians = {
                    key: [median(record.metrics[key].values())] if key in record.metrics else []
                    for key in ("tokens_per_second", "speed/mfu")
                }
                figures: list[tuple[list[float], str]] = [
                    ([record.seed], "d"),
                    ([tokens], ",.0f"),
                    (flops, ".3g"),
                    (medians["tokens_per_second"], ",.0f"),
                    (medians["speed/mfu"], ".1%"),
                ]
                rows.append(
                    [
                        record.name,
                        group.label,
                        *(Figure(each[0], f"{each[0]:{form}}") if each else "" for each, form in figures),
                    ]
                )
    header = ["run", "objective", "seed", "tokens", "FLOPs", "tokens a second", "utilisation"]
    note = (
        "FLOPs include training the teacher and running it. Speed is the median over steps, on each run's own hardware."
    )
    return [Table("Runs and speed", note, header, rows)] * bool(rows)


def _finals(group: Group, key: str) -> list[float]:
    if key == BEST:
        return [min(series.values()) for record in group.records if (series := record.metrics.get(LOSS))]
    return [series[max(series)] for record in group.records if (series := record.metrics.get(key))]


def _scores(group: Group, column: str) -> list[Score]:
    return [score for record in group.records if (score := latest_scores(record).get(column))]


def _values(scores: list[Score]) -> list[float]:
    return [value for score in scores if (value := score.metrics[score.headline]) is not None]


def _gap(ours: list[float], theirs: list[float]) -> Cell:
    if not (ours and theirs):
        return ""
    gap, errors = fmean(ours) - fmean(theirs), [mean_and_error(each)[1] for each in (ours, theirs)]
    error = None if None in errors else sum((each or 0) ** 2 for each in errors) ** 0.5
    return Figure(gap, f"{gap:+.3f}" + ("" if error is None else f" ± {error:.3f}"), error)


def _final_gap(group: Group, baseline: Group, key: str) -> Cell:
    """None if a run lacks the figure, as one that never converged does: the others would flatter its group."""
    sides = [_finals(each, key) for each in (group, baseline)]
    if list(map(len, sides)) != [len(group.records), len(baseline.records)]:
        return ""
    if isinstance(gap := _gap(*sides), str) or gap.error is None:
        return gap
    reach = float(stats.t.ppf(0.975, min(map(len, sides)) - 1)) * gap.error
    noise = " noise" * (abs(gap.value) <= reach)
    return replace(gap, text=gap.text + noise, interval=(gap.value - reach, gap.value + reach))


def _difference(ours: list[Score], theirs: list[Score]) -> Cell:
    gap = _gap(_values(ours), _values(theirs))
    if isinstance(gap, str) or not all(score.items for score in (*ours, *theirs)):
        return gap
    low, high = paired_interval(*([score.items for score in side if score.items] for side in (ours, theirs)))
    return Figure(
        gap.value, f"{gap.value:+.3f} [{low:+.3f}, {high:+.3f}]{' noise' * (low <= 0 <= high)}", None, (low, high)
    )


def diversity(groups: list[Group]) -> list[Table]:
    titles = {column: title for column, title in column_titles(groups).items() if "pass@" in title}
    rows: list[list[Cell]] = [[group.label] for group in groups]
    for group, row in zip(groups, rows, strict=True):
        for column in titles:
            row.append(
                spread([score.metrics.get("diversity") or 0 for score in _scores(group, column)], len(group.records))
            )
    note = "The share of a problem's samples that are distinct: by final answer in maths, and by syntax tree in code."
    return [Table("Answer diversity", note, ["objective", *titles.values()], rows)] * bool(titles)


def decoding(results: list[Decoding]) -> list[Table]:
    header = ["decoder", "temperature", "tokens a second", "speed-up", "accepted a step"]
    tables = []
    for result in results:
        kinds = sorted({row.prompts for row in result.rows} - {"all"})
        speed_ups = {(row.decoder, row.temperature, row.prompts): row.speed_up for row in result.rows}
        rows: list[list[Cell]] = []
        for row in (row for row in result.rows if row.prompts == "all"):
            figures = [row.speed_up, row.accepted, *(speed_ups[row.decoder, row.temperature, kind] for kind in kinds)]
            rate = Figure(row.tokens_per_second, f"{row.tokens_per_second:,.1f}")
            rows.append([row.decoder, f"{row.temperature:g}", rate, *(Figure(each, f"{each:.2f}") for each in figures)])
        note = f"One prompt at a time, on {result.hardware}. Speed-up is over our own cached decoder."
        tables.append(
            Table(
                f"Decoding: {result.model}" + (f", at step {result.step:,}" if result.step else ""),
                note,
                [*header, *(f"speed-up, {kind}" for kind in kinds)],
                rows,
            )
        )
    return tables
