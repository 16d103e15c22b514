"""Starts the evaluation of a run's chosen checkpoints, beside its training. Its failure never stops training."""

import os
import subprocess
import sys
import threading
from functools import partial
from importlib import import_module
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.processes import die_with

from ..checkpoint.saving import prune
from ..checkpoint.waiting import EVAL, waiting
from ..config.recipe import Recipe
from .progress import say, warn
from .tracking import catch_up

POLL_SECONDS = 2
OF_THIS_JOB = ("SLURM_", "SRUN_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def check_evaluation(recipe: Recipe) -> None:
    """Refuse now what would fail after training. This also fetches the tasks' data, which nodes may not be able to."""
    if recipe.evaluation.tasks:
        import_module("megatron_ext.eval.command").prepare(recipe.evaluation)


class Evaluator:
    """In a process of its own on this machine or, given an sbatch script, as Slurm jobs."""

    def __init__(self, recipe: Recipe, script: Path | None) -> None:
        self.recipe, self.script, self.folder = recipe, script, Path(recipe.run_dir)
        self.environment = {
            key: value for key, value in os.environ.items() if key == "SLURM_CONF" or not key.startswith(OF_THIS_JOB)
        }
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        if recipe.evaluation.tasks and recipe.evaluation.every:
            self._thread.start()

    def stop(self) -> None:
        self._done.set()

    def finish(self) -> None:
        """Once training has ended: evaluate what is left, and clean up what only waited for that."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join()
        if waiting(self.folder, self.recipe.evaluation):
            say("Evaluating the checkpoints that wait")
            if subprocess.run(
                self._command(), env=self.environment, preexec_fn=partial(die_with, os.getpid())
            ).returncode:
                raise InputError("training is finished, but its evaluation failed; the same command tries it again")
        if self.recipe.evaluation.tasks:
            prune(self.folder, self.recipe)
            catch_up(self.recipe)

    def _watch(self) -> None:
        begun: set[str] = set()
        while not self._done.wait(POLL_SECONDS):
            # The last checkpoint is left to `finish`, or to the last job of a chain.
            new = {each.id for each in waiting(self.folder, self.recipe.evaluation) if not each.finished} - begun
            if new:
                begun |= new
                self._start()

    def _start(self) -> None:
        # The GPUs are the training's, and an evaluation that ran out of memory there could take it along.
        local = [*self._command(), "--device", self.recipe.evaluation.device or "cpu"]
        (self.folder / EVAL).mkdir(exist_ok=True)
        with (self.folder / EVAL / "log.txt").open("a") as log:
            # One at a time, so that none waits for another's checkpoint while it holds GPUs.
            queued = ["sbatch", f"--job-name={self.folder.name}-beside", "--dependency=singleton", str(self.script)]
            command = queued if self.script else local
            done = subprocess.run(
                command, stdout=log, stderr=log, env=self.environment, preexec_fn=partial(die_with, os.getpid())
            )
        if done.returncode:
            warn(f"evaluation failed, and its checkpoints stay; see {log.name}")

    def _command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "megatron_ext", "eval", str(self.folder), "--waiting"]
