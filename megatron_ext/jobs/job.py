"""Works out what is left to do for a recipe. All of this runs, and may raise, before any rank trains."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import GENERATION_CONFIG

from ..checkpoint.export import tokenizer_files
from ..checkpoint.store import Checkpoint, newest_whole, recover
from ..config.merging import LENGTHS
from ..config.recipe import Recipe
from ..config.teacher import about_teacher
from ..monitoring.progress import warn
from ..runs.directory import RunDirectory
from ..training.run import Run
from ..training.trainer import learning_rate
from .branch import branch_of, start_branch
from .datasets import with_prepared_data
from .stored_states import plan_states
from .teacher import (
    check_teacher_fits,
    check_trained_teacher,
    needs_teacher,
    teacher_path,
    teacher_recipe,
    trained_teacher,
)

Phase = Literal["teacher", "student"]
SUBSET_KEYS = ("data.path", "data.unique_tokens", "data.subset_seed")


@dataclass(frozen=True)
class Job:
    student: Run
    done: bool = False  # nothing is left to train
    teacher: Checkpoint | None = None  # if it is trained already
    teacher_phase: Run | None = None  # if it is not
    only: Phase | None = None  # where to end; then nothing is exported


def check_before_data(recipe: Recipe) -> None:
    """Run the checks that need no files but the recipe's, so that they fail early."""
    RunDirectory(recipe.run_dir).check_usable()
    if needs_teacher(recipe):
        if recipe.data.reverse:
            raise InputError("data.reverse: a reverse model cannot learn from a reverse teacher; turn one off")
        if not teacher_path(recipe):
            RunDirectory(recipe.run_dir).teacher.check_usable()
            check_teacher_fits(teacher_recipe(recipe).model, recipe)


def plan_job(recipe: Recipe, claimed: bool = True) -> Job:
    """Plan what is left. If `claimed` (the run's lock is held), also verify checkpoints, fall back, and branch."""
    student = Run.plan(recipe := with_prepared_data(recipe))
    resumed, parent = _resumed(student, claimed), None
    if resumed:
        student = replace(student, lineage=resumed.record.run.lineage)
    elif recipe.branch_from:
        student, parent = branch_of(student)
    if recipe.branch_from and (origin := resumed or parent) and GENERATION_CONFIG in origin.record.files:
        student = replace(student, inherited=tokenizer_files(origin))
    source = student.imported and student.imported.source.checkpoint
    if source and source.record.run.reverse != recipe.data.reverse:
        raise InputError(
            f"model.init_from: {source.folder} reads in the other direction; name its export if you mean that"
        )
    if resumed and resumed.record.step > student.last_step:
        raise InputError(
            f"train.steps: {student.directory.path} is at step {resumed.record.step}, past {student.last_step}; "
            "raise it, or use a new run_dir"
        )
    if resumed and claimed and (step := _first_step_off_schedule(student, resumed)):
        warn(
            f"from step {step:,}, this run has had other learning rates than a fresh one of {student.last_step:,} "
            "steps would, and a report will not compare the two; the wsd schedule can be lengthened before its decay"
        )
    job = Job(student, done=resumed is not None and resumed.record.step == student.last_step)
    if needs_teacher(recipe):
        job = _with_teacher(job, start.record.run.teacher if (start := resumed or parent) else None, claimed)
    lengthened = resumed and claimed and resumed.record.run.last_step < student.last_step
    if lengthened and job.teacher and not recipe.teacher.train.keys() & set(LENGTHS):
        warn(f"the teacher stays at step {job.teacher.record.step:,}; a fresh run of this length may have a longer one")
    if parent and claimed:
        start_branch(student, parent, job.teacher)
    return job


def _first_step_off_schedule(run: Run, resumed: Checkpoint) -> int | None:
    before, optimizer = resumed.record.run.last_step, run.recipe.optimizer
    steps = range((resumed.record.run.parent or [0])[0] + 1, resumed.record.step + 1) if before != run.last_step else ()
    differs = (
        learning_rate(optimizer, step, before) != learning_rate(optimizer, step, run.last_step) for step in steps
    )
    return next(compress(steps, differs), None)


def _resumed(run: Run, claimed: bool) -> Checkpoint | None:
    checkpoint = recover(run.directory) if claimed else newest_whole(run.directory, contents=False)[0]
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
        check_trained_teacher(job.teacher, job.student)
        if not (job.teacher.record.updates or pinned):
            raise InputError(f"teacher.path: {job.teacher.folder} has never been updated; name a trained one")
        if claimed and not job.done:
            job.teacher.verify()
    taught = job.teacher.record.run.experiment if job.teacher else job.teacher_phase.experiment()  # type: ignore[union-attr]
    ours = job.student.experiment()
    if recipe.data.unique_tokens and any(taught[key] != ours[key] for key in SUBSET_KEYS):
        warn("the teacher has other data than the student's subset, so data.unique_tokens does not cap what is learnt")
    if recipe.teacher.states == "stored" and not job.done:
        width = job.teacher.record.run.model.dim if job.teacher else job.teacher_phase.model.dim  # type: ignore[union-attr]
        plan_states(job.student, job.teacher, width)
    return job


def _with_own_teacher(student: Run, done: bool, pinned: str | None, claimed: bool) -> Job:
    recipe = teacher_recipe(student.recipe)
    with about_teacher():
        teacher_phase = Run.plan(with_prepared_data(recipe))
        if teacher_phase.tokenizer.fingerprint != student.tokenizer.fingerprint:
            raise InputError("data.path: it was made with another tokenizer than the student's data; use the same")
        if not (teacher_phase.last_step or pinned):
            raise InputError("train.steps: an untrained teacher would be pinned for good; give it at least one")
        # A teacher that a student has begun with cannot fall back.
        latest = _resumed(teacher_phase, claimed and not pinned)
    own_length = any(student.recipe.teacher.train.get(key) is not None for key in LENGTHS)
    step, last_step = latest.record.step if latest else 0, teacher_phase.last_step
    if latest and own_length and step != last_step and (pinned or step > last_step):
        raise InputError(f"teacher.train.steps: the teacher is pinned at step {step}; undo this, or use a new run_dir")
    if pinned:
        return Job(student, done, trained_teacher(teacher_phase.directory.path, pinned, "teacher"))
    # A length taken over from the student does not move a teacher that has finished, or that is past it.
    if latest and (step >= last_step or (latest.finished and not own_length)):
        return Job(student, teacher=latest)
    return Job(student, teacher_phase=teacher_phase)
