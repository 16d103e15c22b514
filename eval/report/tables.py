"""Builds the report's tables, with means over seeds and paired bootstrap intervals."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

import numpy as np
from scipy import stats

from ..scores import Decoding, Items, Score
from .groups import Group, baseline_of, differing, validation_sets
from .runs import AHEAD, LOSS, SCHEDULE, Record

INCIDENTAL = (
    "harness",
    "backend",
    "precision",
    "server",
)  # they move a score by rounding, and make no column of their own
BEST = "best validation loss"
RESAMPLES = 2000
BATCH_SIZE = 100  # resamples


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
    """Return the key of the score's column. Two scores are comparable if their keys are equal."""
    return json.dumps([score.task, score.fingerprint, {k: v for k, v in score.settings.items() if k not in INCIDENTAL}])


def latest_scores(record: Record) -> dict[str, Score]:
    last = max((score.step or 0 for score in record.scores), default=0)
    return {column_of(score): score for score in record.scores if (score.step or 0) == last}


def column_titles(groups: list[Group]) -> dict[str, str]:
    records = [record for group in groups for record in group.records]
    scores = {column: score for record in records for column, score in latest_scores(record).items()}
    titles = {}
    for column, score in sorted(scores.items()):
        variants = [each for each in scores.values() if (each.task, each.headline) == (score.task, score.headline)]
        keys = {*differing([each.settings for each in variants]), "temperature", "limit"} - set(INCIDENTAL)
        details = [f"{key} {score.settings[key]}" for key in sorted(keys) if score.settings.get(key) is not None]
        details += [f"version {score.fingerprint[:4]}"] * (len({each.fingerprint for each in variants}) > 1)
        titles[column] = ", ".join([f"{score.task} {score.headline}", *details])
    return titles


def _mean_cell(values: list[float], of: int) -> Cell:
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
    finals += sorted(key for key in keys if key.startswith(AHEAD))
    on_validation, sets = (LOSS, BEST, f"{AHEAD}probe"), validation_sets(groups)
    columns = [(key, each) for key in finals for each in (sets if key.startswith(on_validation) else [""])]
    rows: list[list[Cell]] = []
    differences: list[list[Cell]] = []
    for group in groups:
        count = len(group.records)
        cells = [_mean_cell(_finals(group, *column), count) for column in columns]
        cells += [_mean_cell(_values(_scores(group, column)), count) for column in titles]
        rows.append([group.label, Figure(count, str(count)), *cells])
        if baseline := baseline_of(group, groups):
            cells = [_final_gap(group, baseline, *column) for column in columns]
            cells += [_difference(_scores(group, column), _scores(baseline, column)) for column in titles]
            differences.append([group.label, *cells])
    names = {key: "validation loss" if key == LOSS else key.removeprefix(AHEAD) for key in finals}
    header = [*(names[key] + sets.get(held_out, "") for key, held_out in columns), *titles.values()]
    note = "Mean and standard error over seeds. Validation loss is that of the next token, in nats."
    method = (
        "For benchmarks, a 95% paired bootstrap interval over documents and seeds, marked as noise if it holds 0. "
        "With a single seed it leaves out how much runs vary. Elsewhere, the standard error over seeds, and a t-test."
    )
    absolute = Table("Results", note, ["objective", "seeds", *header], rows)
    relative = Table("Difference from NTP", method, ["objective", *header], differences)
    return [table for table in (absolute, relative) if table.rows]


def best_settings(groups: list[Group]) -> list[Table]:
    """Compare each arm at the setting with its lowest validation loss, among runs on the same data and tokens."""
    arms: dict[str, dict[str, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in (group for group in groups if len(_finals(group, LOSS)) == len(group.records)):
        record, tokens = group.first, group.first.metrics.get("tokens", {}).get(group.first.step)
        budget = [record.held_out, tokens, *map(record.conditions.get, ("data.unique_tokens", SCHEDULE))]
        arms[json.dumps(budget)][" + ".join(record.objectives or ["ntp"])].append(group)
    rows: list[list[Cell]] = []
    for alike in (alike for alike in arms.values() if any(len(each) > 1 for each in alike.values())):
        best = {name: min(each, key=lambda group: fmean(_finals(group, LOSS))) for name, each in alike.items()}
        for name, group in best.items():
            gap = _final_gap(group, best["ntp"], LOSS, "") if "ntp" in best and name != "ntp" else ""
            tried = Figure(len(alike[name]), str(len(alike[name])))
            rows.append([group.label, tried, _mean_cell(_finals(group, LOSS), len(group.records)), gap])
    note = "The best is chosen on these same validation rows, which flatters an arm that had more settings."
    header = ["objective", "settings tried", "validation loss", "difference from NTP's best"]
    return [Table("Each objective at its best setting", note, header, rows)] * bool(rows)


def by_source(groups: list[Group]) -> list[Table]:
    found = (re.fullmatch("val/source/(.*)/loss/ntp", key) for group in groups for key in group.first.metrics)
    names, sets = {match[0]: match[1] for match in found if match}, validation_sets(groups)
    columns = [(key, held_out) for key in sorted(names) for held_out in sets]
    rows: list[list[Cell]] = [
        [group.label, *(_mean_cell(_finals(group, *column), len(group.records)) for column in columns)]
        for group in groups
    ]
    header = ["objective", *(names[key] + sets[held_out] for key, held_out in columns)]
    return [Table("Validation loss by source", "That of the next token, in nats.", header, rows)] * bool(names)


def speed(groups: list[Group]) -> list[Table]:
    rows: list[list[Cell]] = []
    for group in groups:
        rows += [[record.name, group.label, *_speed_cells(record)] for record in group.records if record.step]
    header = ["run", "objective", "seed", "tokens", "FLOPs", "GPU-hours", "tokens a second", "MFU"]
    note = (
        "FLOPs and GPU-hours include training the teacher and running it. The hours count training steps alone, and on "
        "a CPU each rank counts as a GPU. Speed is the median over steps, on each run's own hardware."
    )
    return [Table("Runs and speed", note, header, rows)] * bool(rows)


def _speed_cells(record: Record) -> list[Cell]:
    metrics, tokens = record.metrics, record.metrics["tokens"][record.step]
    flops = record.token_flops * tokens + record.teacher_flops if record.token_flops else None
    tps, mfu = (median(metrics[key].values()) if key in metrics else None for key in ("tokens_per_second", "speed/mfu"))
    figures = [
        (record.seed, "d"),
        (tokens, ",.0f"),
        (flops, ".3g"),
        (record.hours.get(record.step), ",.3g"),
        (tps, ",.0f"),
        (mfu, ".1%"),
    ]
    return ["" if value is None else Figure(value, format(value, spec)) for value, spec in figures]


def _finals(group: Group, key: str, held_out: str = "") -> list[float]:
    if held_out not in ("", group.first.held_out):
        return []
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


def _final_gap(group: Group, baseline: Group, key: str, held_out: str) -> Cell:
    """Leave the cell empty if a run lacks the metric (it never converged, say): the rest would flatter its group."""
    sides = [_finals(each, key, held_out) for each in (group, baseline)]
    if list(map(len, sides)) != [len(group.records), len(baseline.records)]:
        return ""
    if isinstance(gap := _gap(*sides), str) or gap.error is None:
        return gap
    margin = float(stats.t.ppf(0.975, min(map(len, sides)) - 1)) * gap.error
    noise = " noise" * (abs(gap.value) <= margin)
    return replace(gap, text=gap.text + noise, interval=(gap.value - margin, gap.value + margin))


def _difference(ours: list[Score], theirs: list[Score]) -> Cell:
    gap = _gap(_values(ours), _values(theirs))
    if isinstance(gap, str) or not all(score.items for score in (*ours, *theirs)):
        return gap
    low, high = paired_interval(*([score.items for score in side if score.items] for side in (ours, theirs)))
    noise = " noise" if low <= 0 <= high else ""
    return Figure(gap.value, f"{gap.value:+.3f} [{low:+.3f}, {high:+.3f}]{noise}", interval=(low, high))


def diversity(groups: list[Group]) -> list[Table]:
    titles = {column: title for column, title in column_titles(groups).items() if "pass@" in title}
    rows: list[list[Cell]] = []
    for group in groups:
        columns = [[score.metrics.get("diversity") or 0 for score in _scores(group, column)] for column in titles]
        rows.append([group.label, *(_mean_cell(values, len(group.records)) for values in columns)])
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
            tps = Figure(row.tokens_per_second, f"{row.tokens_per_second:,.1f}")
            rows.append([row.decoder, f"{row.temperature:g}", tps, *(Figure(each, f"{each:.2f}") for each in figures)])
        note = f"One prompt at a time, on {result.hardware}. Speed-up is over our own cached decoder."
        title = f"Decoding: {result.model}" + (f", at step {result.step:,}" if result.step else "")
        tables.append(Table(title, note, [*header, *(f"speed-up, {kind}" for kind in kinds)], rows))
    return tables


def mean_and_error(values: Sequence[float]) -> tuple[float, float | None]:
    return fmean(values), stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_interval(ours: Sequence[Items], theirs: Sequence[Items]) -> tuple[float, float]:
    """Return a 95% interval of our mean minus theirs. A resample draws shared documents, and each side's seeds."""
    generator, size, differences = np.random.default_rng(0), len(ours[0].values), []
    for _ in range(RESAMPLES // BATCH_SIZE):
        counts = generator.multinomial(size, np.full(size, 1 / size), BATCH_SIZE).astype(float)
        means = []
        for seeds in (ours, theirs):
            drawn = generator.multinomial(len(seeds), np.full(len(seeds), 1 / len(seeds)), BATCH_SIZE)
            means.append((np.stack([items.over(counts) for items in seeds], axis=1) * drawn).mean(1))
        differences.append(means[0] - means[1])
    low, high = np.quantile(np.concatenate(differences), [0.025, 0.975])
    return float(low), float(high)
