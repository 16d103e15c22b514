"""The two stages of a job, and the training loop that both share. Every rank runs this."""

import gc
import math
import time

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError

from ..checkpoint.export import export_run
from ..checkpoint.saving import remove_drafts
from ..checkpoint.store import Checkpoint, checkpoint_folders
from ..parallel.mesh import Mesh, on_rank_zero
from .job import Job
from .journal import Journal
from .progress import say
from .run import Run
from .stored_states import with_stored_states
from .trainer import Trainer


def run_job(job: Job, device: torch.device) -> None:
    student, teacher = job.student, job.teacher
    if job.stage_one is not None:
        teacher = train(job.stage_one, "teacher", device)
        gc.collect()  # DeepSpeed's hooks form cycles, which would keep stage 1 in the device's memory
    elif teacher is not None:
        on_rank_zero(lambda: say(f"teacher: already trained, in {teacher.folder}"))
    if teacher is not None:
        teacher.verify(dist.get_rank(), dist.get_world_size())
        if student.recipe.teacher.states == "stored":
            student = with_stored_states(student, teacher, device)
    train(student, "student" if teacher else "train", device, teacher)


def train(run: Run, label: str, device: torch.device, teacher: Checkpoint | None = None) -> Checkpoint:
    """Train to the last step from wherever the run stands, and return that step's checkpoint."""
    recipe, layout = run.recipe, run.recipe.parallel
    on_rank_zero(lambda: remove_drafts(run.folder))
    resume = on_rank_zero(lambda: Checkpoint.latest(run.folder) if checkpoint_folders(run.folder) else None)
    start = resume.record.step if resume else 0
    if resume:
        resume.verify(dist.get_rank(), dist.get_world_size())
    trainer = Trainer(run, Mesh.create(layout.replicas, layout.pp, layout.tp, device), teacher, resume)
    journal = Journal(run, label, start) if dist.get_rank() == 0 else None

    def due(step: int, every: int) -> bool:
        return step == run.last_step or (every > 0 and step % every == 0)

    skipped = 0
    for step in range(start + 1, run.last_step + 1):
        began = time.perf_counter()
        metrics = trainer.step(step)
        metrics["tokens_per_second"] = run.step_tokens / (time.perf_counter() - began)
        skipped = 0 if math.isfinite(metrics["grad_norm"]) else skipped + 1
        if skipped:
            metrics["skipped"] = True
        if validating := due(step, recipe.validation.every):
            metrics |= trainer.validate(step)
        if journal:
            journal.record(step, metrics, with_usage=validating)
        if skipped > recipe.train.max_skipped:
            raise InputError(
                f"{label}: the gradient was not finite for {skipped} steps in a row; try a lower optimizer.lr"
            )
        if due(step, recipe.checkpoint.every):
            if journal:
                journal.sync()
            trainer.save(step)
    if not run.last_step:
        trainer.save(0)
    trainer.close()
    if journal:
        journal.close(run.last_step)
    return on_rank_zero(lambda: export_run(run.folder))
