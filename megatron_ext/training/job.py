"""A recipe -> what is left to do for it. All of this happens, and may refuse, before any rank trains."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError
from data_pipeline.formats import ReadOptions
from data_pipeline.manifest import MANIFEST
from data_pipeline.prepare import Preparation
from data_pipeline.sentencepiece_model import train_tokenizer
from data_pipeline.sources import find_units

from ..checkpoint.store import RECORD, Checkpoint, checkpoint_folders
from ..config.checks import check_tensor_split
from ..config.layers import LENGTHS
from ..config.loading import about_teacher, needs_teacher, teacher_recipe
from ..config.recipe import Recipe
from ..model.config import Shape
from .progress import say
from .run import Run
from .stored_states import plan_states


@dataclass(frozen=True)
class Job:
    student: Run
    done: bool = False  # nothing is left to train
    teacher: Checkpoint | None = None  # if it is trained already
    stage_one: Run | None = None  # if it is not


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
        if not recipe.teacher.path:
            _check_teacher_fits(teacher_recipe(recipe).model, recipe)


def plan_job(recipe: Recipe) -> Job:
    recipe = _with_prepared_data(recipe)
    student = Run.plan(recipe)
    resumed = _resumed(student)
    if resumed and resumed.record.step > student.last_step:
        raise InputError(
            f"train.steps: {student.folder} is at step {resumed.record.step}, past {student.last_step}; "
            "raise it, or use a new run_dir"
        )
    done = resumed is not None and resumed.record.step == student.last_step
    if not needs_teacher(recipe):
        return Job(student, done)

    pinned = resumed.record.run.teacher if resumed else None
    if recipe.teacher.path:
        job = Job(student, done, _trained_teacher(Path(recipe.teacher.path), pinned, "teacher.path"))
    else:
        job = _with_own_teacher(student, done, pinned)
    if job.teacher is not None:
        _check_trained_teacher(job.teacher, student)
    if recipe.teacher.states == "stored" and not done:
        width = job.teacher.record.run.model.dim if job.teacher else job.stage_one.model.dim  # type: ignore[union-attr]
        plan_states(student, job.teacher, width)
    return job


def _resumed(run: Run) -> Checkpoint | None:
    if not checkpoint_folders(run.folder):
        return None
    checkpoint = Checkpoint.latest(run.folder)
    run.check_resumes(checkpoint)
    return checkpoint


def _with_own_teacher(student: Run, done: bool, pinned: str | None) -> Job:
    recipe = teacher_recipe(student.recipe)
    with about_teacher():
        stage_one = Run.plan(recipe)
        if stage_one.tokenizer != student.tokenizer:
            raise InputError("data.path: it was made with another tokenizer than the student's data; use the same")
        latest = _resumed(stage_one)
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
        return Job(student, done, _trained_teacher(stage_one.folder, pinned, "teacher"))
    # A length taken over from the student does not move a teacher that has finished, or that is past it.
    if latest and (latest.record.step >= stage_one.last_step or (latest.finished and not own_length)):
        return Job(student, teacher=latest)
    return Job(student, stage_one=stage_one)


def _trained_teacher(path: Path, pinned: str | None, key: str) -> Checkpoint:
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


def _with_prepared_data(recipe: Recipe) -> Recipe:
    """A recipe with `data.prepare` and no dataset makes its own, inside the run directory."""
    prepare = recipe.data.prepare
    if recipe.data.path or recipe.data.mixture or prepare is None:
        return recipe
    folder = Path(recipe.run_dir) / "data"
    dataset, record = folder / "rows", folder / "prepare.json"
    tokenizer = prepare.tokenizer or recipe.model.init_from
    settings = prepare.model_dump() | {"tokenizer": tokenizer}
    if not (dataset / MANIFEST).exists():
        if record.exists():
            if json.loads(record.read_bytes()) != settings:
                shutil.rmtree(folder)
        elif folder.exists() and any(folder.iterdir()):
            raise InputError(f"data.prepare: {folder} is in its way; set data.path, or choose another run_dir")
        folder.mkdir(exist_ok=True)
        write_file(record, json.dumps(settings).encode())
        if tokenizer is None and not (folder / "tokenizer").exists():
            say(f"Training a tokenizer of {prepare.vocab_size:,} tokens on {', '.join(prepare.sources)}")
            train_tokenizer(find_units(prepare.sources, ReadOptions()), prepare.vocab_size, folder / "tokenizer")
        say(f"Packing rows of {prepare.seq_len:,} tokens")
        Preparation(
            prepare.sources, tokenizer or str(folder / "tokenizer"), prepare.seq_len, dataset, prepare.val_fraction
        ).run()
    elif json.loads(record.read_bytes()) != settings:
        raise InputError(f"data.prepare: {folder} was made with other settings; undo the change, or use a new run_dir")
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"path": str(dataset)})})
