"""Starts the evaluation of a run's chosen checkpoints, beside its training. Its failure never stops training."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import TextIO

from data_pipeline.errors import InputError
from megatron_ext.checkpoint.saving import prune
from megatron_ext.checkpoint.store import waiting
from megatron_ext.config.recipe import Evaluation, Recipe
from megatron_ext.monitoring.progress import say, warn
from megatron_ext.monitoring.wandb import catch_up
from megatron_ext.runs.directory import RunDirectory
from megatron_ext.training.loop import Callback
from megatron_ext.training.trainer import Trainer

from .availability import check_data_is_there

POLL_SECONDS = 2
JOB_ENV_VARS = ("SLURM_", "SRUN_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def check_evaluation(settings: Evaluation) -> None:
    """Refuse now what would fail after training. This also fetches the tasks' data, which nodes may not be able to."""
    if settings.tasks:
        check_data_is_there(settings)
        from .scoring import prepare  # the harness takes seconds to load

        prepare(settings)


class EvaluationCallback(Callback):
    """This callback evaluates in a separate process on this machine or, given an sbatch script, as Slurm jobs."""

    def __init__(self, script: Path | None) -> None:
        self.script = script
        self._done: threading.Event | None = None

    def before_job(self, recipe: Recipe) -> None:
        check_evaluation(recipe.evaluation)

    def on_start(self, trainer: Trainer) -> None:
        settings = trainer.run.recipe.evaluation
        if settings.tasks and settings.every and trainer.mesh.world.rank == 0:
            self._done = threading.Event()
            args = trainer.run.directory, settings, self._done
            threading.Thread(target=self._watch, args=args, daemon=True).start()

    def close(self) -> None:
        if self._done:
            self._done.set()

    def after_job(self, recipe: Recipe) -> None:
        """Evaluate what is left, and clean up what only waited for that."""
        run = RunDirectory(recipe.run_dir)
        if waiting(run, recipe.evaluation):
            say("Evaluating the checkpoints that wait")
            if _call(_command(run)):
                raise InputError("training is finished, but its evaluation failed; the same command tries it again")
        if recipe.evaluation.tasks:
            prune(run, recipe.checkpoint, recipe.evaluation)
            catch_up(recipe)

    def _watch(self, run: RunDirectory, settings: Evaluation, done: threading.Event) -> None:
        # The GPUs are the training's, and an evaluation that ran out of memory there could take it along.
        local = [*_command(run), "--device", settings.device or "cpu"]
        # Jobs run one at a time, so that none waits for another's checkpoint while it holds GPUs.
        queued = ["sbatch", f"--job-name={run.path.name}-beside", "--dependency=singleton", str(self.script)]
        begun: set[str] = set()
        while not done.wait(POLL_SECONDS):
            # The last checkpoint is left to `after_job`, or to the last job of a chain.
            if new := {each.id for each in waiting(run, settings) if not each.finished} - begun:
                begun |= new
                run.scores.mkdir(exist_ok=True)
                with (run.scores / "log.txt").open("a") as log:
                    if _call(queued if self.script else local, log):
                        warn(f"evaluation failed, and its checkpoints stay; see {log.name}")


def _command(run: RunDirectory) -> list[str]:
    return [sys.executable, "-P", "-m", "megatron_ext", "eval", str(run.path), "--waiting", f"--parent={os.getpid()}"]


def _call(command: list[str], log: TextIO | None = None) -> int:
    env = {key: value for key, value in os.environ.items() if key == "SLURM_CONF" or not key.startswith(JOB_ENV_VARS)}
    return subprocess.call(command, stdout=log, stderr=log, env=env)
