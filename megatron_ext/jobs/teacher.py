"""Finds a student's teacher, and checks that it fits."""

from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import TOKENIZER_FILES

from ..checkpoint.export import tokenizer_of
from ..checkpoint.store import Checkpoint
from ..config.checks import check_tensor_split
from ..config.model import TransformerConfig
from ..config.recipe import Recipe
from ..config.teacher import derive_teacher
from ..objectives.chosen import reads_teacher
from ..objectives.registry import chosen_objectives
from ..runs.directory import RECORD, RunDirectory
from ..training.run import Run


def needs_teacher(recipe: Recipe) -> bool:
    return reads_teacher(chosen_objectives(recipe.objectives, recipe.plugins))


def teacher_recipe(student: Recipe) -> Recipe:
    return derive_teacher(student, RunDirectory(student.run_dir).teacher.path)


def teacher_path(recipe: Recipe) -> Path | None:
    """Return the teacher's path, or None if the run trains its own. A branch uses its parent's, if any."""
    if recipe.teacher.path or not recipe.branch_from:
        return Path(recipe.teacher.path) if recipe.teacher.path else None
    parent = RunDirectory.containing(Path(recipe.branch_from))
    if RunDirectory(recipe.run_dir).teacher.exists:
        return None
    return (teacher_path(parent.recipe()) if parent.exists else None) or (
        parent.teacher.path if parent.teacher.exists else None
    )


def trained_teacher(path: Path, pinned: str | None, key: str) -> Checkpoint:
    named = (path / RECORD).exists()
    folders = [path] if named else RunDirectory(path).checkpoint_folders()
    if pinned:
        for folder in reversed(folders):
            if (checkpoint := Checkpoint.open(folder)).id == pinned:
                return checkpoint
        raise InputError(f"{key}: {path} does not hold the teacher that this run began with; point teacher.path at it")
    if not folders:
        hint = "name a run trained with data.reverse=true, such as RUN/teacher"
        raise InputError(f"{key}: {path} has no checkpoint; {hint}")
    checkpoint = Checkpoint.open(folders[-1])
    if not (checkpoint.finished or named):
        raise InputError(f"{key}: {path} has not finished training; wait, or name one of its checkpoints")
    return checkpoint


def check_trained_teacher(teacher: Checkpoint, student: Run) -> None:
    about, where = teacher.record.run, student.recipe.teacher.path or teacher.folder
    if not about.reverse:
        hint = "name a reverse model, such as RUN/teacher or a run with data.reverse=true"
        raise InputError(f"teacher.path: {where} was trained left to right; {hint}")
    ours = student.tokenizer
    has_files = TOKENIZER_FILES[0] in teacher.record.files or teacher.run.tokenizer.exists()
    if about.tokenizer != ours.vocabulary_hash or (has_files and tokenizer_of(teacher).fingerprint != ours.fingerprint):
        hint = "name one that shares the student's"
        raise InputError(f"teacher.path: {where} was trained with another tokenizer; {hint}")
    check_teacher_fits(about.model, student.recipe)


def check_teacher_fits(shape: TransformerConfig, student: Recipe) -> None:
    check_tensor_split(shape, student.parallel.tp, "teacher.model")
    if (student.teacher.layer or 0) > shape.layers:
        raise InputError(f"teacher.layer: the teacher has {shape.layers} layers; use 1 to {shape.layers}")
