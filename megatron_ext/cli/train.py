"""`foresight train`."""

import os
import shlex
import sys
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from data_pipeline.atomic import write_file
from data_pipeline.errors import InputError, Stopped
from data_pipeline.processes import die_with

from ..checkpoint.export import export_run
from ..config.loading import load_recipe, needs_teacher, to_yaml
from ..config.recipe import Recipe
from ..engine.backends import check_backends
from ..parallel.mesh import on_rank_zero
from ..planning.estimate import Estimator
from ..planning.hardware import local_hardware
from ..planning.layouts import on_gpus
from ..training.evaluating import Evaluator, check_evaluation
from ..training.job import Job, check_before_data, claim, plan_job
from ..training.launch import launch
from ..training.progress import say, warn
from ..training.stopping import StopRequest
from ..training.world import Place, fit_to_world, given_place, join

STOPPED = ".stopped"  # tells a batch script what srun's status cannot: that the ranks saved and stopped


def train(arguments: Namespace) -> None:
    began = time.time()
    if place := given_place(os.environ):
        die_with(os.getppid())
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if any(override.startswith("teacher.") for override in arguments.overrides) and not needs_teacher(recipe):
        warn("no objective reads a teacher, so the teacher's keys have no effect")
    job = train_recipe(recipe, began, place, arguments.only, arguments.evaluate_with)
    if not arguments.only and (place is None or place.rank == 0):
        _say_what_next(job, arguments)


def train_recipe(
    recipe: Recipe, began: float, place: Place | None = None, only: Any = None, script: Path | None = None
) -> Job:
    """`place` is this process's, if it is one rank of a launcher's. `train.max_minutes` counts from `began`."""
    recipe = fit_to_this_machine(recipe, place.size if place else None)
    check_before_data(recipe)
    check_backends(recipe.speed, recipe.parallel.device, recipe.train.dtype)
    deadline = recipe.train.max_minutes and began + 60 * recipe.train.max_minutes
    with ExitStack() as held:
        if place is None:
            job = _plan(recipe, only, held)
        else:
            stop, device = StopRequest(deadline), join(place, recipe.parallel.device, recipe.train.hang_minutes)
            if isinstance(planned := on_rank_zero(lambda: _plan_or_refuse(recipe, only, held)), InputError):
                raise planned
            job = planned
        evaluator = Evaluator(recipe, script) if only != "teacher" and (place is None or place.rank == 0) else None
        if evaluator:
            held.callback(evaluator.stop)
        if place is not None:
            _train_as_one_rank(job, device, stop)
        elif not job.done:
            launch(job, deadline)
        if evaluator and not only:
            export_run(job.student.folder)
            evaluator.finish()
    return job


def fit_to_this_machine(recipe: Recipe, given_ranks: int | None, estimator: Estimator | None = None) -> Recipe:
    """Settle the layout. On GPUs, a recipe that does not set `parallel.dp` gets the best one that its keys allow."""
    gpus = torch.cuda.device_count()
    if gpus and recipe.parallel.device != "cpu" and recipe.parallel.dp is None:
        recipe = on_gpus(recipe, given_ranks or gpus, estimator or Estimator(local_hardware()), not given_ranks)
    return fit_to_world(recipe, given_ranks, gpus)


def _plan(recipe: Recipe, only: Any, held: ExitStack) -> Job:
    held.enter_context(claim(Path(recipe.run_dir)))
    (Path(recipe.run_dir) / STOPPED).unlink(missing_ok=True)
    if not only:  # a submission has done it already
        check_evaluation(recipe)
    job = plan_job(recipe)
    if job.done:  # no rank will write it, and its evaluation may have changed
        write_file(job.student.folder / "recipe.yaml", to_yaml(job.student.recipe).encode())
    return replace(job, only=only, done=job.stage_one is None if only == "teacher" else job.done)


def _plan_or_refuse(recipe: Recipe, only: Any, held: ExitStack) -> Job | InputError:
    try:
        return _plan(recipe, only, held)
    except InputError as error:
        return error


def _train_as_one_rank(job: Job, device: torch.device, stop: StopRequest) -> None:
    if not job.done:
        from ..training.loop import run_job  # imports DeepSpeed

        try:
            run_job(job, device, stop)
        except Stopped:
            on_rank_zero((job.student.folder / STOPPED).touch)
            if dist.get_rank():
                sys.exit(0)  # rank 0 speaks for all
            raise
    dist.destroy_process_group()


def _say_what_next(job: Job, arguments: Namespace) -> None:
    run = job.student
    folder = run.folder.relative_to(Path.cwd()) if run.folder.is_relative_to(Path.cwd()) else run.folder
    program = Path(sys.executable).with_name("foresight")
    program = program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else Path("foresight")
    kept = [
        override
        for override in arguments.overrides
        if not override.startswith(("train.steps", "train.epochs", "train.tokens"))
    ]
    longer = [str(program), "train", arguments.recipe, *kept, f"train.steps={2 * run.last_step or 100}"]
    places = {
        "hf": "the model: AutoModelForCausalLM and AutoTokenizer load this folder",
        "metrics.jsonl": "every step's losses",
        "checkpoints": "what a longer run resumes from",
        "eval": "its scores",
        "teacher": "the reverse model, a run of its own",
    }
    say(f"\n{'Already finished' if job.done else 'Finished'} at step {run.last_step:,}. In {folder}:")
    for name, meaning in places.items():
        if (run.folder / name).exists():
            say(f"  {name:14} {meaning}")
    verb, use = "sample from", ["generate", folder, "--prompt", "def ", "--max-new-tokens", 50, "--temperature", 0.8]
    if run.recipe.data.testbed:  # its words are no text
        verb, use = "analyse", ["analyse", folder]
    say(f"Next, train for longer, {verb} it, draw its curves, or look at what it read:\n  {shlex.join(longer)}")
    for words in (use, ["report", folder, "--out", folder / "report.html"], ["data", "show", folder, "--step", 1]):
        say(f"  {shlex.join(map(str, [program, *words]))}")
