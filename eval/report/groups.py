"""Groups the runs that differ only in their seed, and finds what each group can be compared with."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from megatron_ext.jobs.sweep import EQUAL_FLOPS

from .runs import LOSS, SCHEDULE, Record


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed are one group, and each group is compared with NTP's."""

    label: str
    records: list[Record]

    @property
    def first(self) -> Record:
        return self.records[0]


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _unlike(records: Sequence[Record]) -> list[str]:
    """Name the conditions in which runs differ, but should not."""
    steps = {record.conditions.get("steps") for record in records if EQUAL_FLOPS not in record.method}
    return [key for key in differing([each.conditions for each in records]) if key != "steps" or len(steps) > 1]


def group_records(records: list[Record]) -> list[Group]:
    alike = defaultdict(list)
    for number, record in enumerate(records):
        identity = [record.objectives, record.method, record.conditions] if record.folder else number
        alike[json.dumps(identity, sort_keys=True)].append(record)
    by_seed = attrgetter("seed")
    groups = [Group(_label(members[0], records), sorted(members, key=by_seed)) for members in alike.values()]
    return sorted(groups, key=lambda group: (group.first.objectives is None, bool(group.first.objectives)))


def baseline_of(group: Group, groups: list[Group]) -> Group | None:
    """Return the NTP group with the same conditions or, failing that, the only one whose schedule was the same."""
    schedule = group.first.conditions.get(SCHEDULE, "fresh")
    plain = [each for each in groups if each.first.objectives == []]
    plain = [each for each in plain if each.first.conditions.get(SCHEDULE, "fresh") == schedule]
    same = [each for each in plain if each.first.conditions == group.first.conditions] or plain
    return same[0] if group.first.objectives and len(same) == 1 else None


def cautions(groups: list[Group]) -> list[str]:
    runs, found = [group for group in groups if group.first.folder], []
    if keys := _unlike([group.first for group in runs]):
        found.append(f"These runs differ in more than the objective: {', '.join(keys)}.")
    if len(validation_sets(groups)) > 1:
        found.append("These runs were validated on different rows, so each set of rows has columns of its own.")
    for group in runs:
        if group.first.conditions.get(SCHEDULE, "fresh") != "fresh":
            found.append(
                f"{group.label} was lengthened or branched, and has not followed a fresh run's schedule; "
                "it is compared only with runs that followed the same."
            )
        seeds = [record.seed for record in group.records]
        if len(set(seeds)) < len(seeds):
            found.append(f"{group.label} has a seed twice, so its standard error is too small.")
        if baseline := baseline_of(group, groups):
            if keys := _unlike([group.first, baseline.first]):
                found.append(f"{group.label} is compared with an NTP run that differs in {', '.join(keys)}.")
            if seeds != [record.seed for record in baseline.records]:
                found.append(f"{group.label} has other seeds than NTP.")
        for record in group.records:
            found += record.cautions
            if record.scores and (scored := max(score.step or 0 for score in record.scores)) != record.step:
                found.append(f"{record.name} is at step {record.step:,}, but was last scored at step {scored:,}.")
            if record.token_flops is None:
                found.append(f"{record.name} has no curve against FLOPs: its checkpoint, or its teacher's, is missing.")
    return found + [score.caution for group in groups for each in group.records for score in each.scores if score.cut]


def _label(record: Record, records: list[Record]) -> str:
    if record.objectives is None:
        return record.name
    runs, shortened = [each for each in records if each.folder], EQUAL_FLOPS in record.method
    method_keys = differing(
        [
            each.method
            for each in runs
            if each.objectives == record.objectives and (EQUAL_FLOPS in each.method) == shortened
        ]
    )
    values = {key: record.method.get(key) for key in method_keys}
    values |= {key: record.conditions.get(key) for key in _unlike(runs)}
    if "data" in values:
        datasets = list(dict.fromkeys(str(each.conditions["data"]) for each in runs))
        values["data"] = datasets.index(str(values["data"])) + 1
    short_names = {key: key.rpartition(".")[2] if key.count(".") > 1 else key for key in values}
    details = ", ".join(f"{short_names[key]}={value}" for key, value in values.items())
    return (
        (" + ".join(record.objectives) or "ntp") + " at equal FLOPs" * shortened + (f" ({details})" if details else "")
    )


def validation_sets(groups: list[Group]) -> dict[str, str]:
    """Map each set of validation rows to what its columns and charts add to their titles."""
    sets = list(dict.fromkeys(group.first.held_out for group in groups if LOSS in group.first.metrics))
    return {each: f", set {number}" * (len(sets) > 1) for number, each in enumerate(sets, 1)}
