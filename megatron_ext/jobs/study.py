"""Expands a recipe with a `sweep` section into its runs and the teachers that they share."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum

from ..checkpoint.export import lacks_export
from ..checkpoint.store import newest_whole, waiting
from ..config.merging import ALTERNATIVES, merge, without_earlier_lengths
from ..config.recipe import LENGTHS, Recipe
from ..monitoring.progress import say
from ..runs.directory import RunDirectory
from ..runs.identity import FREE_KEYS
from ..runs.migrations import is_from_0_3, without_earlier_behaviour
from ..training.run import Run
from .datasets import Pending, data_sizes, pending_data, with_data_path
from .equal_flops import steps_at_equal_flops
from .job import check_before_data, plan_job
from .recipes import from_tree, load_tree
from .sweep import EQUAL_FLOPS, points_of
from .teacher import needs_teacher, teacher_recipe


@dataclass(frozen=True)
class Study:
    base: Recipe  # its run_dir is the study's, and holds any data that it prepares
    runs: list[tuple[Recipe, Recipe | None]]  # each with its teacher, which comes earlier in the list
    fixed_teachers: frozenset[str]  # the folders of those that a longer study does not lengthen

    def pending_data(self) -> list[Pending]:
        return pending_data(self.base)

    def is_finished(self, recipe: Recipe) -> bool:
        folder = RunDirectory(recipe.run_dir)
        if (checkpoint := newest_whole(folder, contents=False)[0]) is None or not checkpoint.finished:
            return False
        if recipe.run_dir in self.fixed_teachers:
            if not pending_data(recipe):
                Run.plan(with_data_path(recipe)).check_resumes(checkpoint)
            return True
        wrapped_up = (recipe.data.reverse or not lacks_export(checkpoint)) and not waiting(folder, recipe.evaluation)
        return wrapped_up and not pending_data(recipe) and plan_job(recipe, claimed=False).done  # which would pack it


def load_study(name: str, overrides: Sequence[str], fit: Callable[[Recipe], Recipe]) -> Study:
    """Load a study and expand its sweep. `fit` chooses each recipe's parallel layout."""
    tree = load_tree(name, overrides)
    if "sweep" not in tree:
        example = "`sweep: {seeds: [0, 1]}`"
        raise InputError(f"sweep: {name} has none; add one, such as {example}, or use `foresight train`")
    sweep = tree.pop("sweep")
    base = fit(from_tree(tree))
    path = with_data_path(base).data.path
    runs: dict[str, tuple[Recipe, Recipe | None]] = {}
    begun = {_arm(file.parent.name): RunDirectory(file.parent) for file in Path(base.run_dir).glob("*/checkpoints")}
    old = next((run for run in begun.values() if run.exists and is_from_0_3(run.stored_keys())), None)
    for label, changes in points_of(sweep, base).items():
        tracking = {"group": base.wandb.group or Path(base.run_dir).name, "name": label}
        try:
            point = merge(merge(tree, {"run_dir": f"{base.run_dir}/{label}", "wandb": tracking}), changes)
            if shortened := point.pop(EQUAL_FLOPS, False):
                point = without_earlier_lengths(point)
            recipe = fit(
                from_tree(point, begun.get(_arm(label), old))
            )  # first: only this recipe knows the data's sizes
            own_data = changes.get("data", {}).keys() & set(ALTERNATIVES["data"])
            if shortened:
                steps = steps_at_equal_flops(recipe, *data_sizes(recipe if own_data else base)[:2])
                recipe = recipe.changed(train=dict.fromkeys(LENGTHS) | {"steps": steps})
            if path is not None and not own_data:
                recipe = recipe.changed(data={"path": path, "prepare": None, "testbed": None})
            check_before_data(recipe)
        except InputError as error:
            raise InputError(f"{error} (in the study's run {label})") from None
        teacher = _shared_teacher(recipe, base) if needs_teacher(recipe) and not recipe.teacher.path else None
        if teacher is not None:
            teacher = runs.setdefault(teacher.run_dir, (teacher, None))[0]
            recipe = recipe.model_copy(update={"teacher": recipe.teacher.model_copy(update={"path": teacher.run_dir})})
        runs[recipe.run_dir] = recipe, teacher
    return Study(base, list(runs.values()), frozenset(teacher.run_dir for _, teacher in runs.values() if teacher))


def _arm(label: str) -> str:
    """Return a run's name without its seed and its budget of tokens."""
    return re.sub(r"((^|-)unique(\d+|-all))?((^|-)seed\d+)?$", "", label)


def _shared_teacher(student: Recipe, base: Recipe) -> Recipe:
    """Return the teacher, named by a hash of all that decides its weights, less a length taken from the student."""
    teacher = teacher_recipe(student)
    decisive = teacher.model_dump(mode="json", exclude=FREE_KEYS, exclude_defaults=True)
    decisive = without_earlier_behaviour(decisive, teacher.model_dump(mode="json"))
    own_length = [student.teacher.train.get(key) for key in LENGTHS]
    if any(getattr(student.train, key) != getattr(base.train, key) for key in LENGTHS):
        own_length = [getattr(teacher.train, key) for key in LENGTHS]
    sources = teacher.data.model_dump(mode="json", include={"path", "mixture"})
    own_data = sources != with_data_path(base).data.model_dump(mode="json", include={"path", "mixture"})
    name = checksum(json.dumps([decisive, own_length, own_data and sources], sort_keys=True).encode())[:10]
    wandb = teacher.wandb.model_copy(update={"name": f"teacher-{name}"})
    return teacher.model_copy(update={"run_dir": f"{base.run_dir}/teachers/{name}", "wandb": wandb})


def train_study(runs: list[tuple[Recipe, Recipe | None]], train: Callable[[Recipe], object]) -> list[str]:
    """Train each run in turn, and return the folders of those that failed."""
    failed: list[str] = []
    for number, (recipe, teacher) in enumerate(runs, 1):
        say(f"\nRun {number} of {len(runs)}: {recipe.run_dir}")
        try:
            if teacher and teacher.run_dir in failed:
                raise InputError("its teacher failed")
            train(recipe)
        except InputError as error:  # one diverged run should not stop the others
            print(f"error: {error}", file=sys.stderr)
            failed.append(recipe.run_dir)
    return failed
