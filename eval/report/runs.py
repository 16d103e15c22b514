"""Reads what a report needs from runs' folders."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum
from megatron_ext.checkpoint.store import SCORE, Checkpoint, whole_checkpoints
from megatron_ext.config.merging import flatten
from megatron_ext.config.recipe import Recipe
from megatron_ext.jobs.sweep import EQUAL_FLOPS
from megatron_ext.jobs.teacher import teacher_path
from megatron_ext.objectives.base import TEACHER, Objective
from megatron_ext.objectives.chosen import declared_streams, given_streams
from megatron_ext.objectives.cost import count_flops
from megatron_ext.objectives.ntp import NextToken
from megatron_ext.objectives.registry import BUILT_IN
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.runs.history import read_history, step_tokens
from megatron_ext.runs.identity import FREE_KEYS
from megatron_ext.training.run import open_mixture
from megatron_ext.training.schedule import learning_rate

from ..scores import ANALYSIS, DECODING, PROBES, Analysis, Decoding, Score

Series = dict[int, float]  # by step
AHEAD = "ahead/"  # begins the keys of what `analyse` and `bench-decoding` found at the last step
SCHEDULE, VALIDATION = "learning rates", "validation rows"
LOSS = "val/loss/ntp"
PROBED = (2, 4, 8)
Result = TypeVar("Result", Score, Analysis, Decoding)


@dataclass(frozen=True)
class Record:
    """A record describes a run, or a model from elsewhere, which has only a name and scores."""

    name: str
    scores: list[Score]
    folder: Path | None = None
    seed: int = 0
    objectives: list[str] | None = None
    method: dict[str, Any] = field(default_factory=dict)  # the objectives' and the teacher's settings
    conditions: dict[str, Any] = field(default_factory=dict)  # all else that decides the result, but the seed
    metrics: dict[str, Series] = field(default_factory=dict)
    token_flops: float | None = None
    teacher_flops: float = 0  # spent before the first step
    analysis: Analysis | None = None
    decoding: Decoding | None = None
    cautions: list[str] = field(default_factory=list)
    hours: Series = field(default_factory=dict)  # of all its devices together, the teacher's training included

    @property
    def step(self) -> int:
        return max(self.metrics.get("tokens", [0]))

    @property
    def held_out(self) -> str:
        """Identify the validation rows. Losses on two sets of them cannot be compared."""
        return json.dumps([self.conditions.get("data"), self.conditions.get(VALIDATION)])


def find_records(paths: list[Path]) -> list[Record]:
    runs: dict[Path, None] = {}
    scores: list[Score] = []
    for path in paths:
        candidates = [path] if RunDirectory(path).exists else sorted(path.glob("*"))
        found = [each for each in candidates if RunDirectory(each).exists]
        files = [] if found else sorted(path.glob(f"*/*/{SCORE}"), key=lambda file: file.stat().st_mtime)
        if not (found or files or (path / DECODING).exists()):
            raise InputError(f"{path} is no run, study or folder of evaluations")
        runs |= dict.fromkeys(run.resolve() for run in found)
        scores += map(Score.read, files)
    unique = len({run.name for run in runs}) == len(runs)
    records = [_read_run(run, run.name if unique else str(run)) for run in runs]
    known, others = {score.weights for record in records for score in record.scores}, defaultdict(list)
    for score in scores:
        if score.weights not in known:
            others[score.model, score.weights].append(score)
    return records + [Record(name, its_scores) for (name, _), its_scores in others.items()]


def find_decodings(paths: list[Path], records: list[Record]) -> list[Decoding]:
    elsewhere = [Decoding.read(path / DECODING) for path in paths if (path / DECODING).exists()]
    return [*elsewhere, *(record.decoding for record in records if record.decoding)]


def _read_run(folder: Path, name: str) -> Record:
    run = RunDirectory(folder)
    checkpoints = {each.record.step: each for each in whole_checkpoints(run)}  # first: a live run adds to both
    recipe, metrics, cautions = run.recipe(), _read_metrics(run.metrics), []
    files = sorted(run.scores.glob(f"*/*/{SCORE}"), key=lambda file: file.stat().st_mtime)
    scores = _still_valid(map(Score.read, files), checkpoints)
    analyses = _still_valid(map(Analysis.read, run.scores.glob(ANALYSIS)), checkpoints)
    decodings = _still_valid(map(Decoding.read, run.scores.glob(DECODING)), checkpoints)
    analysis, decoding = next(iter(analyses), None), next(iter(decodings), None)
    settings = flatten(recipe.model_dump(mode="json", exclude=FREE_KEYS | {"seed": True, "branch_from": True}))
    method = {key: settings.pop(key) for key in list(settings) if key.startswith(("objectives.", "teacher."))}
    last = checkpoints[max(checkpoints)] if checkpoints else None
    data = last.record.run.experiment["data.path"] if last else recipe.data.path or list(recipe.data.mixture)
    steps = max(metrics.get("tokens", [0]))
    if last and steps < last.record.step:
        cautions.append(f"{name}'s metrics end before step {last.record.step:,}, so its last figures are left out.")
        metrics = {key: series for key, series in metrics.items() if not key.startswith(("val/", "task/"))}
    conditions = settings | {"data": data, "steps": steps, VALIDATION: _validation_rows(recipe, metrics)}
    if last:
        method |= {key: value for key, value in last.record.run.experiment.items() if key.startswith("plugins.")}
        conditions[SCHEDULE] = _schedule(recipe, metrics.get("lr", {}), last.record.run.last_step)
        conditions["branched at"] = last.record.run.parent and last.record.run.parent[0]
        conditions["earlier data"] = [(each.last_step, each.tokens) for each in last.record.run.lineage.stretches]

    token_flops, teacher_flops, hours = None, 0.0, {}
    if last and metrics.get("tokens"):
        teacher = _teacher_of(recipe, run, last)
        if teacher is not None or not last.record.run.teacher:
            token_flops, teacher_flops = _flops(recipe, last, teacher, metrics)
            token_flops = last.record.run.token_flops or token_flops
            hours = _hours_with_teacher(recipe, metrics, teacher)
        if teacher is not None:
            if teacher.record.step < last.record.run.last_step and not recipe.teacher.has_own_length:
                cautions.append(f"{name}'s teacher had only {teacher.record.step:,} steps, fewer than a plain run's.")
            config = teacher.record.run.model
            method |= {"teacher.dim": config.dim, "teacher.layers": config.layers, "teacher.steps": teacher.record.step}
    objectives = sorted(recipe.added_objectives)
    method |= {EQUAL_FLOPS: True} if EQUAL_FLOPS in (recipe.wandb.name or "").split("-") else {}  # a study names it so
    metrics |= {AHEAD + key: {steps: value} for key, value in _looking_ahead(analysis, decoding, steps).items()}
    about = recipe.seed, objectives, method, conditions
    return Record(
        name, scores, folder, *about, metrics, token_flops, teacher_flops, analysis, decoding, cautions, hours
    )


def _validation_rows(recipe: Recipe, metrics: dict[str, Series]) -> int:
    """Return the last validation's rows, and drop the losses from before `validation.rows` changed to that."""
    rows = Counter[int]()
    for key, series in metrics.items():
        rows.update(series if key.endswith("/val_rows") else {})
    if not rows:  # as before 0.4
        with suppress(InputError):
            return sum(len(source.val) for source in open_mixture(recipe.data, recipe.validation.rows).sources)
        return recipe.validation.rows
    last = rows[max(rows)]
    for key in [key for key in metrics if key.startswith("val/")]:
        metrics[key] = {step: value for step, value in metrics[key].items() if rows.get(step, last) == last}
    return last


def _schedule(recipe: Recipe, rates: Series, last_step: int) -> str:
    """Describe how the learning rates depart from a fresh run's, as they do in one that was lengthened or branched."""
    steps = [step for step in rates if step <= last_step]
    off = [step for step in steps if not math.isclose(rates[step], learning_rate(recipe.optimizer, step, last_step))]
    if not off:
        return "fresh"
    return f"changed after step {max(off)} ({checksum(repr([f'{rates[step]:.6g}' for step in off]).encode())[:4]})"


def _still_valid(results: Iterable[Result], checkpoints: dict[int, Checkpoint]) -> list[Result]:
    """Leave out the results for weights that a rollback has undone."""
    latest = max(checkpoints, default=math.inf)
    kept = [each for each in results if (each.step or 0) <= latest]
    return [each for each in kept if each.step not in checkpoints or each.weights in ("", checkpoints[each.step].id)]


def _looking_ahead(analysis: Analysis | None, decoding: Decoding | None, step: int) -> dict[str, float]:
    """Return what an objective is meant to buy, by the titles of the report's columns."""
    figures: dict[str, float] = {}
    for row in decoding.rows if decoding and decoding.step == step else ():
        if decoding and row.prompts == "all" and row.decoder == ("draft auto" if decoding.drafter else "plain"):
            at = f"T = {row.temperature:g}"
            figures |= {f"drafts accepted, {at}": row.accepted, f"decoding speed-up, {at}": row.speed_up}
    for plot in analysis.plots if analysis and analysis.step == step else ():
        curve = plot.curves[""] if plot.title == PROBES else {}
        figures |= {f"probe loss, {distance} ahead": curve[distance] for distance in PROBED if distance in curve}
    return figures


def _read_metrics(file: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    for line in read_history(file):
        for key, value in line.items():
            if value is not None:
                metrics[key][line["step"]] = value
    return dict(metrics)


def _hours(recipe: Recipe, metrics: dict[str, Series]) -> Series:
    """Return the device-hours that training steps have taken, up to each step."""
    speeds, ranks = metrics.get("tokens_per_second", {}), metrics.get("speed/ranks", {})
    totals = metrics.get("tokens", {})
    tokens = dict(zip(totals, step_tokens([{"step": k, "tokens": v} for k, v in totals.items()]), strict=True))
    seconds = (tokens[step] / speed * ranks.get(step, recipe.parallel.ranks) for step, speed in speeds.items())
    return {step: total / 3600 for step, total in zip(speeds, accumulate(seconds), strict=True)}


def _hours_with_teacher(recipe: Recipe, metrics: dict[str, Series], teacher: Checkpoint | None) -> Series:
    before: float | None = 0
    if teacher is not None:
        theirs = _hours(teacher.run.recipe(), _read_metrics(teacher.run.metrics)) if teacher.run.exists else {}
        before = theirs.get(teacher.record.step)
    return {} if before is None else {step: before + each for step, each in _hours(recipe, metrics).items()}


def _teacher_of(recipe: Recipe, run: RunDirectory, student: Checkpoint) -> Checkpoint | None:
    for path in filter(None, (run.teacher.path, teacher_path(recipe))):
        for checkpoint in whole_checkpoints(RunDirectory.containing(path)):
            if checkpoint.id == student.record.run.teacher:
                return checkpoint
    return None


def _flops(
    recipe: Recipe, student: Checkpoint, teacher: Checkpoint | None, metrics: dict[str, Series]
) -> tuple[float, float]:
    """Return the FLOPs per token and before the first step. A plug-in counts as one layer: none is run."""
    step, total = max(metrics["tokens"].items())
    seq_len = student.record.run.row_length or round(total / step / recipe.train.global_batch)
    kinds: dict[str, type[Objective]] = {kind.name: kind for kind in (NextToken, *BUILT_IN)}
    chosen = {
        name: (kinds[name], kinds[name].Config(**given)) if name in kinds else (BUILT_IN[0], Objective.Config())
        for name, given in recipe.objectives.items()
    }
    config = teacher.record.run.model if teacher else None
    model = student.record.run.model
    streams = given_streams(config, recipe.teacher.layer) | declared_streams(chosen, model)
    cost = count_flops(model, chosen, seq_len, streams, recipe.model.frozen)
    if teacher is None or config is None:
        return cost.total, 0
    tokens = teacher.record.step * teacher.record.run.experiment["train.global_batch"] * seq_len
    before, forward = tokens * count_flops(config, {}, seq_len, {}).total, cost.of_encoder(TEACHER)
    if recipe.teacher.states == "online":
        return cost.total, before
    unique = sum(max(series.values()) for key, series in metrics.items() if key.endswith("/unique_tokens"))
    return cost.total - forward, before + forward * unique
