"""Works out what is left to do for a recipe. All of this runs, and may raise, before any rank trains."""

from dataclasses import dataclass, replace
from typing import Literal

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import GENERATION_CONFIG

from ..checkpoint.export import tokenizer_files
from ..checkpoint.store import Checkpoint, newest_whole, recover
from ..config.recipe import LENGTHS, Recipe
from ..config.teacher import about_teacher
from ..monitoring.progress import warn
from ..runs.directory import RunDirectory
from ..training.run import Run
from .branch import branch_of, start_branch
from .datasets import with_prepared_data
from .lengths import warn_of_earlier_lengths, with_earlier_lengths, with_teachers_lengths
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
        if resumed.record.run.parent:
            student = student.branched_at(resumed.record.run.parent[0])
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
    student = with_earlier_lengths(student, resumed)
    job = Job(student, done=resumed is not None and resumed.record.step == student.last_step)
    if needs_teacher(recipe):
        job = _with_teacher(job, start.record.run.teacher if (start := resumed or parent) else None, claimed)
    if claimed:
        warn_of_earlier_lengths(job.student.recipe)
    if parent and claimed:
        start_branch(job.student, parent, job.teacher)
    if resumed and claimed and job.done and not resumed.finished:  # it has been shortened to where it stands
        resumed.mark_finished(student.recipe.train.earlier_lengths)
    return job


def _resumed(run: Run, claimed: bool) -> Checkpoint | None:
    checkpoint = recover(run.directory) if claimed else newest_whole(run.directory, contents=False)[0]
    if checkpoint is not None:
        run.check_resumes(checkpoint)
    return checkpoint


def _with_teacher(job: Job, pinned: str | None, claimed: bool) -> Job:
    recipe = job.student.recipe
    if path := teacher_path(recipe):
        job = replace(job, teacher=(teacher := trained_teacher(path, pinned, "teacher.path")))
        if recipe.teacher.path:  # name the checkpoint, since its run may go on
            named = recipe.changed(teacher={"path": str(teacher.folder)})
            job = replace(job, student=replace(job.student, recipe=named))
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
    teacher = trained_teacher(teacher_phase.directory.path, pinned, "teacher") if pinned else None
    own_length, planned = student.recipe.teacher.has_own_length, teacher_phase.last_step
    step = found.record.step if (found := teacher or latest) else 0
    if found and own_length and step != planned and (pinned or step > planned):
        raise InputError(f"teacher.train.steps: the teacher is pinned at step {step}; undo this, or use a new run_dir")
    # A length taken over from the student does not move a teacher that has finished, or that is past it.
    if not pinned and latest and (step >= planned or (latest.finished and not own_length)):
        teacher = latest
    if teacher:
        recipe = teacher_phase.recipe.changed(train=dict.fromkeys(LENGTHS) | {"steps": teacher.record.step})
        teacher_phase = replace(teacher_phase, recipe=recipe)
    with about_teacher():
        teacher_phase = with_earlier_lengths(teacher_phase, teacher or latest)
    student = with_teachers_lengths(student, teacher_phase, planned)
    return Job(student, done, teacher, None if teacher else teacher_phase)
