"""Writes a change of a run's length into its recipe, so that the recipe alone always gives the run's weights."""

from dataclasses import replace

from data_pipeline.errors import InputError

from ..checkpoint.store import Checkpoint
from ..config.merging import merge
from ..training.run import Run
from ..training.schedule import learning_rate, length_at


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
    """Return the student with the lengths that its own teacher has had. `planned` is what its recipe asks for."""
    keys: dict[str, object] = {"steps": teacher.last_step} if teacher.last_step != planned else {}
    if earlier := teacher.recipe.train.earlier_lengths:
        keys["earlier_lengths"] = [list(pair) for pair in earlier]
    train = merge({"train": student.recipe.teacher.train}, {"train": keys})["train"]
    return replace(student, recipe=student.recipe.changed(teacher={"train": train}))
