"""Runs a job: the teacher phase if there is one, then the student phase, then the export."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from errno import EDQUOT, ENOSPC
from functools import partial

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError, Stopped, about

from ..checkpoint.export import export_run
from ..checkpoint.store import Checkpoint
from ..config.recipe import Recipe
from ..engine.backends import check_backends
from ..engine.spec import dtype_of
from ..launch.doctor import NodeError, check_compiler
from ..launch.local import LocalRanks
from ..launch.stopping import StopRequest
from ..launch.watchdog import Watchdog
from ..launch.world import RankInfo, join
from ..monitoring.progress import in_bytes, say
from ..monitoring.provenance import provenance
from ..parallel.mesh import on_rank_zero
from ..runs.directory import RunDirectory
from ..runs.events import attempt, attempts, blame, is_live, record_end, this_node
from ..runs.history import drop_steps_after
from ..training.callbacks import CheckpointCallback, ConsoleCallback, MetricsCallback, SpeedCallback
from ..training.collapse import CollapseCallback
from ..training.loop import Callback, train
from ..training.run import Run
from ..training.trainer import Trainer
from .job import Job, Phase, check_before_data, plan_job
from .stored_states import with_stored_states

RANK_BYTES = 300 << 20  # the least that a process with torch takes


def train_job(
    recipe: Recipe, callbacks: Sequence[Callback], ranks: LocalRanks | RankInfo, began: float, only: Phase | None = None
) -> Job:
    """Do what is left, on local ranks or as one of a launcher's. `train.max_minutes` counts from `began`."""
    check_before_data(recipe)
    layout, hang_minutes = recipe.parallel, recipe.train.hang_minutes
    check_backends(recipe.speed, layout.device, dtype_of(recipe.train.precision))
    deadline = recipe.train.max_minutes and began + 60 * recipe.train.max_minutes
    with ExitStack() as held:
        if isinstance(ranks, LocalRanks):
            job = _claim_and_plan(recipe, callbacks, only, held)
            if not job.done:
                for run in filter(None, (job.teacher_phase, job.student)):
                    _check_memory(run)
                ranks.run(partial(run_phases, job, callbacks), layout.ranks, layout.device, hang_minutes, deadline)
        else:
            stop = StopRequest(deadline)
            with _failures_recorded(RunDirectory(recipe.run_dir), ranks.rank, early=True):
                device = join(ranks, layout.device, hang_minutes)
            job = on_rank_zero(partial(_claim_and_plan, recipe, callbacks, only, held), shared=InputError)
            _as_one_rank(job, callbacks, device, stop)
        if not only and (isinstance(ranks, LocalRanks) or ranks.rank == 0):
            export_run(job.student.directory)
            for callback in callbacks:
                callback.after_job(recipe)
    return job


def run_phases(job: Job, callbacks: Sequence[Callback], device: torch.device, stop: StopRequest) -> None:
    """Train what is left of a job. Every rank must call this."""
    with _failures_recorded(job.student.directory, dist.get_rank()):
        if device.type == "cuda" and (job.student.recipe.speed.compile or job.student.recipe.speed.losses != "torch"):
            with about(this_node()):
                check_compiler()
        _run_phases(job, callbacks, device, stop)


@contextmanager
def _failures_recorded(run: RunDirectory, rank: int, early: bool = False) -> Iterator[None]:
    """Record the first error with its host, before this rank's end makes the others fail too.

    An `early` one comes before the attempt's start is recorded.
    """
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        # The input would fail on any node. A broken connection is the doing of another rank, perhaps a killed one.
        is_input = isinstance(error, InputError) and not isinstance(error, NodeError)
        lacks_room = isinstance(error, torch.OutOfMemoryError) or getattr(error, "errno", 0) in (ENOSPC, EDQUOT)
        is_echo = isinstance(error, dist.DistError) or "gloo/transport" in str(error)
        if not (is_echo or (early and is_live(run))) and blame(run, "" if is_input or lacks_room else this_node()):
            where = f"rank {rank} on {this_node()} failed: {type(error).__name__}: {error}"
            record_end(run, error if is_input else RuntimeError(where), early=early)
            if not is_input and "SLURM_JOB_ID" in os.environ:
                print(f"The first error: {where.splitlines()[0]}", file=sys.stderr, flush=True)
        raise


def _run_phases(job: Job, callbacks: Sequence[Callback], device: torch.device, stop: StopRequest) -> None:
    student, teacher = job.student, job.teacher
    if job.teacher_phase is not None:
        teacher = _run_phase(job.teacher_phase, student.directory, "teacher", callbacks, device, stop, teacher=None)
        if job.only == "teacher":
            return
        on_rank_zero(lambda: export_run(student.directory.teacher))
    elif teacher is not None:
        on_rank_zero(lambda: say(f"teacher: already trained, in {teacher.folder}"))
    if teacher is not None and student.recipe.teacher.states == "stored":
        student = with_stored_states(student, teacher, device, stop)
    _run_phase(student, student.directory, "student" if teacher else "train", callbacks, device, stop, teacher)


def _run_phase(
    run: Run,
    home: RunDirectory,
    label: str,
    extra: Sequence[Callback],
    device: torch.device,
    stop: StopRequest,
    teacher: Checkpoint | None,
) -> Checkpoint:
    """Train to the last step from wherever the run stands, and return that step's checkpoint. Events go to `home`."""
    recipe, directory = run.recipe, run.directory
    stop.obey(device)
    resume = on_rank_zero(lambda: Checkpoint.latest(directory.path) if directory.checkpoint_folders() else None)
    step = resume.record.step if resume else 0
    with ExitStack() as held:
        own = (
            []
            if dist.get_rank()
            else [ConsoleCallback(run, label, step), MetricsCallback(run, step), CollapseCallback(recipe, home)]
        )
        callbacks = [held.enter_context(closing(callback)) for callback in (SpeedCallback(), *extra, *own, stop)]
        callbacks.append(held.enter_context(Watchdog(recipe.train.hang_minutes, dist.get_rank(), home)))
        callbacks.append(CheckpointCallback(run))
        train(trainer := Trainer(run, device, teacher, resume), callbacks)
    if trainer.step < run.last_step:
        raise Stopped(f"Stopped on {trainer.stop_reason}, with step {trainer.step:,} of {run.last_step:,} saved")
    del trainer  # so that the next phase, or the evaluation, has the device's memory
    if recipe.speed.compile:
        torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    return on_rank_zero(lambda: Checkpoint.latest(directory.path))


def _check_memory(run: Run) -> None:
    """Refuse a job on this machine's CPU whose processes and weights alone would end in the kernel's killing it."""
    layout, model = run.recipe.parallel, run.model
    parameters = model.layers * model.layer_products + model.vocab_size * model.dim
    least = layout.ranks * RANK_BYTES + parameters * (2 if run.recipe.model.frozen else 12)
    if layout.device == "cpu" and least > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InputError(
            f"model: {parameters:,} parameters on {layout.ranks:,} ranks need over {in_bytes(least)}, and this machine "
            f"has {in_bytes(memory)}; use a smaller model or layout, or GPUs"
        )


def _claim_and_plan(recipe: Recipe, callbacks: Sequence[Callback], only: Phase | None, held: ExitStack) -> Job:
    directory = RunDirectory(recipe.run_dir)
    held.enter_context(directory.claim())
    directory.stopped_mark.unlink(missing_ok=True)
    for callback in [] if only else callbacks:  # a submission has made its checks already
        callback.before_job(recipe)
    job = plan_job(recipe)
    if job.done:  # no rank will write it, and its evaluation may have changed
        directory.write_recipe(job.student.recipe)
        drop_steps_after(directory.metrics, job.student.last_step)
    job = replace(job, only=only, done=job.teacher_phase is None if only == "teacher" else job.done)
    planned = [start.get("last_step") for start, *_ in attempts(directory)[-1:]]
    if not job.done or planned not in ([], [job.student.last_step]):  # `status` takes the length from here
        last_steps = {
            "last_step": job.student.last_step,
            "teacher_steps": job.teacher_phase and job.teacher_phase.last_step,
        }
        held.enter_context(attempt(directory, **last_steps, **provenance(job.student.mixture)))
    return job


def _as_one_rank(job: Job, callbacks: Sequence[Callback], device: torch.device, stop: StopRequest) -> None:
    try:
        if not job.done:
            run_phases(job, callbacks, device, stop)
    except Stopped:
        on_rank_zero(job.student.directory.stopped_mark.touch)
        if dist.get_rank():
            sys.exit(0)  # only rank 0 reports the stop
        raise
    dist.destroy_process_group()
