"""The two stages of a job, and the training loop that both share. Every rank runs this."""

import gc
from contextlib import ExitStack, closing

import torch
import torch.distributed as dist

from data_pipeline.errors import Stopped

from ..checkpoint.export import export_run
from ..checkpoint.store import Checkpoint, checkpoint_folders
from ..parallel.mesh import Mesh, on_rank_zero
from .gauges import Gauges
from .job import Job
from .journal import Journal
from .progress import say
from .run import Run
from .stopping import StopRequest
from .stored_states import with_stored_states
from .trainer import Trainer
from .watchdog import Watchdog


def run_job(job: Job, device: torch.device, stop: StopRequest) -> None:
    student, teacher = job.student, job.teacher
    if job.stage_one is not None:
        teacher = train(job.stage_one, "teacher", device, stop)
        if job.only == "teacher":
            return
        on_rank_zero(lambda: export_run(student.folder / "teacher"))
        gc.collect()  # the engine is in cycles, which would keep stage 1 in the device's memory
    elif teacher is not None:
        on_rank_zero(lambda: say(f"teacher: already trained, in {teacher.folder}"))
    if teacher is not None and student.recipe.teacher.states == "stored":
        student = with_stored_states(student, teacher, device, stop)
    train(student, "student" if teacher else "train", device, stop, teacher)


def train(
    run: Run, label: str, device: torch.device, stop: StopRequest, teacher: Checkpoint | None = None
) -> Checkpoint:
    """Train to the last step from wherever the run stands, and return that step's checkpoint."""
    recipe, layout = run.recipe, run.recipe.parallel

    def due(step: int, every: int) -> bool:
        return step == run.last_step or (every > 0 and step % every == 0)

    stop.obey(device)
    resume = on_rank_zero(lambda: Checkpoint.latest(run.folder) if checkpoint_folders(run.folder) else None)
    step, stopping = resume.record.step if resume else 0, ""
    with ExitStack() as held:
        journal = held.enter_context(closing(Journal(run, label, step))) if dist.get_rank() == 0 else None
        watchdog = held.enter_context(Watchdog(60 * recipe.train.hang_minutes, dist.get_rank()))
        mesh = Mesh.create(layout.replicas, layout.pp, layout.tp, device, layout.route.folded)
        trainer = Trainer(run, mesh, teacher, resume)
        gauges = Gauges(trainer.speed, mesh, run.step_tokens, trainer.spec.cost.total, run.folder)
        if journal:
            journal.begin(trainer.speed, trainer.stage.split)
        trainer.compile_validation()
        while step < run.last_step and not stopping:
            watchdog.reset()
            step += 1
            with gauges.timing(step):
                metrics = trainer.step(step)
            metrics |= gauges.figures()
            if validating := due(step, recipe.validation.every):
                watchdog.reset()
                metrics |= trainer.validate(step)
            if journal:
                journal.record(step, metrics, with_usage=validating)
            trainer.skipping.check()
            if (stopping := stop.agreed(device, margin=gauges.seconds)) or due(step, recipe.checkpoint.every):
                if journal:
                    journal.sync()
                trainer.save(step)
        if not run.last_step:
            trainer.save(0)
        watchdog.reset()
        trainer.close()
    if step < run.last_step:
        raise Stopped(f"Stopped on {stopping}, with step {step:,} of {run.last_step:,} saved")
    return on_rank_zero(lambda: Checkpoint.latest(run.folder))
