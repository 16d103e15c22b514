"""A recipe -> what is left to do for it. All of this happens, and may refuse, before any rank trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import filelock

from data_pipeline.errors import InputError

from ..checkpoint.recovery import newest_whole, recover
from ..checkpoint.store import RECORD, Checkpoint, checkpoint_folders
from ..config.checks import check_tensor_split
from ..config.layers import LENGTHS
from ..config.loading import about_teacher, needs_teacher, read_resolved, teacher_recipe
from ..config.recipe import Recipe
from ..model.config import Shape
from .branch import parent_of, start_branch
from .preparing import with_prepared_data
from .progress import warn
from .run import Run
from .stored_states import plan_states

SUBSET_KEYS = ("data.path", "data.unique_tokens", "data.subset_seed")


@dataclass(frozen=True)
class Job:
    student: Run
    done: bool = False  # nothing is left to train
    teacher: Checkpoint | None = None  # if it is trained already
    stage_one: Run | None = None  # if it is not
    only: Literal["teacher", "student"] | None = None  # where to end; then nothing is exported


@contextmanager
def claim(run_dir: Path) -> Iterator[None]:
    """The kernel drops this lock when its holder dies, so a killed job does not block the next."""
    run_dir.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(run_dir / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"run_dir: another job is writing {run_dir}; wait for it, or choose another") from None
    try:
        yield
    finally:
        lock.release()


def check_before_data(recipe: Recipe) -> None:
    """The refusals that need no files but the recipe's, so that they come at once."""
    run_dir = Path(recipe.run_dir)
    if run_dir.exists() and not (run_dir / "recipe.yaml").exists():
        taken = [
            name for name in ("hf", "metrics.jsonl", "tokenizer") if not run_dir.is_dir() or (run_dir / name).exists()
        ]
        if taken:
            raise InputError(f"run_dir: {run_dir} is no run, but has files that one would overwrite; choose another")
    if needs_teacher(recipe):
        if recipe.data.reverse:
            raise InputError("data.reverse: a reverse model cannot learn from a reverse teacher; turn one off")
        if not teacher_path(recipe):
            _check_teacher_fits(teacher_recipe(recipe).model, recipe)


def plan_job(recipe: Recipe, claimed: bool = True) -> Job:
    """For the holder of the run's lock, this also reads checkpoints in full, falls back, and starts a branch."""
    student = Run.plan(recipe := with_prepared_data(recipe))
    resumed = _resumed(student, claimed)
    if resumed and resumed.record.step > student.last_step:
        raise InputError(
            f"train.steps: {student.folder} is at step {resumed.record.step}, past {student.last_step}; "
            "raise it, or use a new run_dir"
        )
    parent = parent_of(student) if recipe.branch_from and not resumed else None
    job = Job(student, done=resumed is not None and resumed.record.step == student.last_step)
    if needs_teacher(recipe):
        job = _with_teacher(job, start.record.run.teacher if (start := resumed or parent) else None, claimed)
    if parent and claimed:
        start_branch(student, parent, job.teacher)
    return job


def _resumed(run: Run, claimed: bool) -> Checkpoint | None:
    checkpoint = recover(run.folder) if claimed else newest_whole(run.folder, contents=False)[0]
    if checkpoint is not None:
        run.check_resumes(checkpoint)
    return checkpoint


def _with_teacher(job: Job, pinned: str | None, claimed: bool) -> Job:
    recipe = job.student.recipe
    if path := teacher_path(recipe):
        job = replace(job, teacher=trained_teacher(path, pinned, "teacher.path"))
    else:
        job = _with_own_teacher(job.student, job.done, pinned, claimed)
    if job.teacher is not None:
        _check_trained_teacher(job.teacher, job.student)
        if not (job.teacher.record.updates or pinned):
            raise InputError(f"teacher.path: {job.teacher.folder} has never been updated; name a trained one")
        if claimed and not job.done:
            job.teacher.verify()
    taught = job.teacher.record.run.experiment if job.teacher else job.stage_one.experiment()  # type: ignore[union-attr]
    ours = job.student.experiment()
    if recipe.data.unique_tokens and any(taught[key] != ours[key] for key in SUBSET_KEYS):
        warn("the teacher has other data than the student's subset, so data.unique_tokens does not cap what is learnt")
    if recipe.teacher.states == "stored" and not job.done:
        width = job.teacher.record.run.model.dim if job.teacher else job.stage_one.model.dim  # type: ignore[union-attr]
        plan_states(job.student, job.teacher, width)
    return job


def teacher_path(recipe: Recipe) -> Path | None:
    """Where the teacher lies, unless the run trains its own. A branch has its parent's."""
    if recipe.teacher.path or not recipe.branch_from:
        return Path(recipe.teacher.path) if recipe.teacher.path else None
    parent = Path(recipe.branch_from)
    parent = parent.parent.parent if parent.parent.name == "checkpoints" else parent
    inherited = teacher_path(read_resolved(parent / "recipe.yaml")) if (parent / "recipe.yaml").exists() else None
    return inherited or parent / "teacher"


def _with_own_teacher(student: Run, done: bool, pinned: str | None, claimed: bool) -> Job:
    recipe = teacher_recipe(student.recipe)
    with about_teacher():
        stage_one = Run.plan(with_prepared_data(recipe))
        if stage_one.tokenizer != student.tokenizer:
            raise InputError("data.path: it was made with another tokenizer than the student's data; use the same")
        if not (stage_one.last_step or pinned):
            raise InputError("train.steps: an untrained teacher would be pinned for good; give it at least one")
        # A teacher that a student has begun with cannot fall back.
        latest = _resumed(stage_one, claimed and not pinned)
    own_length = any(student.recipe.teacher.train.get(key) is not None for key in LENGTHS)
    if (
        latest
        and own_length
        and latest.record.step != stage_one.last_step
        and (pinned or latest.record.step > stage_one.last_step)
    ):
        raise InputError(
            f"teacher.train.steps: the teacher is pinned at step {latest.record.step}; undo this, or use a new run_dir"
        )
    if pinned:
        return Job(student, done, trained_teacher(stage_one.folder, pinned, "teacher"))
    # A length taken over from the student does not move a teacher that has finished, or that is past it.
    if latest and (latest.record.step >= stage_one.last_step or (latest.finished and not own_length)):
        return Job(student, teacher=latest)
    return Job(student, stage_one=stage_one)


def trained_teacher(path: Path, pinned: str | None, key: str) -> Checkpoint:
    named = (path / RECORD).exists()
    folders = [path] if named else checkpoint_folders(path)
    if pinned:
        for folder in reversed(folders):
            if (checkpoint := Checkpoint.open(folder)).id == pinned:
                return checkpoint
        raise InputError(f"{key}: {path} does not hold the teacher that this run began with; point teacher.path at it")
    if not folders:
        raise InputError(
            f"{key}: {path} has no checkpoint; name a run trained with data.reverse=true, such as RUN/teacher"
        )
    checkpoint = Checkpoint.open(folders[-1])
    if not (checkpoint.finished or named):
        raise InputError(f"{key}: {path} has not finished training; wait, or name one of its checkpoints")
    return checkpoint


def _check_trained_teacher(teacher: Checkpoint, student: Run) -> None:
    about, where = teacher.record.run, student.recipe.teacher.path or teacher.folder
    if not about.reverse:
        raise InputError(
            f"teacher.path: {where} was trained left to right; name a reverse model, such as RUN/teacher "
            "or a run with data.reverse=true"
        )
    if about.tokenizer != student.tokenizer:
        raise InputError(
            f"teacher.path: {where} was trained with another tokenizer; name one that shares the student's"
        )
    _check_teacher_fits(about.model, student.recipe)


def _check_teacher_fits(shape: Shape, student: Recipe) -> None:
    check_tensor_split(shape, student.parallel.tp, "teacher.model")
    if (student.teacher.layer or 0) > shape.layers:
        raise InputError(f"teacher.layer: the teacher has {shape.layers} layers; use 1 to {shape.layers}")
