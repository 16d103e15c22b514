"""Writes a change of a run's length into its recipe, so that a fresh run of that recipe has the same weights."""

from dataclasses import replace

from data_pipeline.errors import InputError

from ..checkpoint.store import Checkpoint
from ..config.recipe import Recipe
from ..monitoring.progress import warn
from ..training.run import Run
from ..training.schedule import learning_rate, length_at
from .teacher import needs_teacher


def with_earlier_lengths(run: Run, resumed: Checkpoint | None) -> Run:
    """Return the run with `train.earlier_lengths` set, if it has had learning rates that its recipe does not give."""
    given = run.recipe.train.earlier_lengths
    covered = given[-1][0] if given else 0
    if covered > run.last_step:
        raise InputError(f"train.earlier_lengths: they go past the last step, {run.last_step:,}; set it to []")
    if resumed is None:
        return run
    before, step = resumed.record.run, resumed.record.step
    if (before.earlier_lengths, before.last_step) == (given, run.last_step):
        return run
    had = [pair for pair in before.earlier_lengths if pair[0] < step]
    if (latest := length_at(step, before.earlier_lengths, before.last_step)) != run.last_step:
        had.append((step, latest))
    for each in range(before.parent[0] + 1 if before.parent else 1, step + 1):
        if run.learning_rate(each) != learning_rate(run.recipe.optimizer, each, length_at(each, had, run.last_step)):
            if each <= covered:
                raise InputError(
                    f"train.earlier_lengths: {run.directory.path} had another learning rate at step {each:,}; "
                    "set it to [], or use a new run_dir"
                )
            return replace(run, recipe=run.recipe.changed(train={"earlier_lengths": had}))
    return run


def with_teachers_lengths(student: Run, teacher: Run, planned: int) -> Run:
    """Set `teacher.earlier_lengths`, unless the teacher has the `planned` steps of one schedule."""
    earlier, last = teacher.recipe.train.earlier_lengths, teacher.last_step
    if not earlier and last == planned:
        return student
    ending = [] if earlier and earlier[-1][0] == last else [(last, last)]
    return replace(student, recipe=student.recipe.changed(teacher={"earlier_lengths": [*earlier, *ending]}))


def warn_of_earlier_lengths(recipe: Recipe) -> None:
    if earlier := recipe.train.earlier_lengths:
        step, length = earlier[-1]
        warn(
            f"up to step {step:,}, this run has the learning rates of one of {length:,} steps, so a report "
            f"keeps it apart from a plain one; its recipe.yaml has train.earlier_lengths={list(map(list, earlier))}"
        )
    if (earlier := recipe.teacher.earlier_lengths) and needs_teacher(recipe):
        warn(
            f"this run's teacher keeps an earlier schedule, and ends at step {earlier[-1][0]:,}; its recipe.yaml has "
            f"teacher.earlier_lengths={list(map(list, earlier))}"
        )
