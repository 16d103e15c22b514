"""Works out what is left to do for a recipe, and catches what would otherwise fail hours after it was queued."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.load.dataset import Dataset
from data_pipeline.writing import token_dtype
from megatron_ext.checkpoint.export import lacks_export
from megatron_ext.checkpoint.store import Checkpoint, waiting
from megatron_ext.config.recipe import Recipe
from megatron_ext.engine.backends import check_backends
from megatron_ext.engine.spec import dtype_of
from megatron_ext.jobs.datasets import Pending, pending_data
from megatron_ext.jobs.job import check_before_data, plan_job
from megatron_ext.jobs.teacher import needs_teacher, teacher_path, trained_teacher
from megatron_ext.monitoring.progress import in_bytes
from megatron_ext.planning.job_spec import JobSpec
from megatron_ext.runs.directory import RunDirectory

from .site import Site

BYTES_PER_TOKEN = 3  # for text as it is stored; this underestimates the tokens in compressed files


@dataclass(frozen=True)
class Work:
    data: list[Pending]
    teacher: bool
    student: bool
    export: bool
    evaluation: bool = False


def work_left(recipe: Recipe, teacher_is_coming: bool = False) -> Work:
    """Return the work that remains. If the data exists, this makes every check that `foresight train` would."""
    check_before_data(recipe)
    data = pending_data(recipe)
    if data or teacher_is_coming:
        return Work(data, needs_teacher(recipe) and not teacher_path(recipe), True, True, bool(recipe.evaluation.tasks))
    job = plan_job(recipe, claimed=False)
    exported = job.done and not lacks_export(Checkpoint.latest(job.student.directory.path))
    evaluation = bool(waiting(job.student.directory, recipe.evaluation) if job.done else recipe.evaluation.tasks)
    return Work([], job.teacher_phase is not None, not job.done, not exported, evaluation)


def check_data(recipe: Recipe, work: Work, teacher_is_coming: bool = False) -> None:
    for dataset in work.data:
        dataset.check()
    for source in recipe.data.mixture.values():
        if work.data and Path(source.path) not in [dataset.out for dataset in work.data]:
            Dataset.open(source.path, recipe.data.cache).check()
    if work.data and needs_teacher(recipe) and not teacher_is_coming and (path := teacher_path(recipe)):
        trained_teacher(path, None, "teacher.path")


class ResourceCheck:
    """Adds up the space that several runs need on each disk, and checks that it is free."""

    def __init__(self, site: Site) -> None:
        self.site, self._bytes = site, Counter[int]()

    def add_data(self, recipe: Recipe, datasets: list[Pending]) -> None:
        """Reserve space for the datasets. Preparing one takes twice its final size."""
        for dataset in datasets:
            width = 2 if token_dtype(JobSpec.of(recipe).model.vocab_size) == "uint16" else 4
            self._reserve(dataset.out, 2 * width * dataset.source_bytes() // BYTES_PER_TOKEN, "the data")

    def add_run(self, recipe: Recipe, work: Work, teacher: Recipe | None = None) -> None:
        dtype = dtype_of(recipe.train.precision)
        check_backends(recipe.speed, recipe.parallel.device, dtype, installed=self.site.setup is None)
        for spec in self.add_space(recipe, work, teacher):
            each = spec.recipe
            if self.site.gpu_gb and each.parallel.device == "cuda":
                peak = self.site.estimator(spec).peak_bytes
                if peak > self.site.estimator.hardware.usable_bytes:
                    raise InputError(
                        f"parallel: a rank would hold {in_bytes(peak)}, too much for GPUs of {self.site.gpu_gb:g} GB; "
                        "`foresight plan` lists layouts that fit"
                    )

    def add_space(self, recipe: Recipe, work: Work, teacher: Recipe | None = None) -> list[JobSpec]:
        """Reserve space for the checkpoints and exports of the phases that are left, and return those."""
        student = JobSpec.of(recipe, teacher)
        phases = ([student.teacher_phase()] if work.teacher else []) + [student] * work.student
        for spec in phases:
            run = RunDirectory(spec.recipe.run_dir)
            copies = max(1, spec.checkpoints_kept - len(run.checkpoint_folders()))
            self._reserve(run.checkpoints, copies * spec.checkpoint_bytes, "checkpoints")
            self._reserve(run.path, 4 * spec.parameters["total"], "checkpoints and the export")
        return phases

    def _reserve(self, path: Path, size: int, what: str) -> None:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        if not os.access(existing, os.W_OK):
            raise InputError(f"{existing} cannot be written to, and {what} would go there; choose another folder")
        disk, free = existing.stat().st_dev, shutil.disk_usage(existing).free
        self._bytes[disk] += size
        if self._bytes[disk] > free:
            raise InputError(
                f"disk: with {what}, about {in_bytes(self._bytes[disk])} are needed and {existing} has "
                f"{in_bytes(free)} free; choose another folder, or keep fewer checkpoints"
            )
