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

from data_pipeline.errors import InputError, Stopped
from data_pipeline.processes import die_with

from ..checkpoint.export import export_run
from ..config.loading import load_recipe, needs_teacher
from ..config.recipe import Recipe
from ..parallel.mesh import on_rank_zero
from ..training.backends import check_backends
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
    job = train_recipe(recipe, began, place, arguments.only)
    if not arguments.only and (place is None or place.rank == 0):
        _say_what_next(job, arguments)


def train_recipe(recipe: Recipe, began: float, place: Place | None = None, only: Any = None) -> Job:
    """`place` is this process's, if it is one rank of a launcher's. `train.max_minutes` counts from `began`."""
    recipe = fit_to_world(recipe, place.size if place else None, torch.cuda.device_count())
    check_before_data(recipe)
    check_backends(recipe.speed, recipe.parallel.device, recipe.train.dtype)
    deadline = recipe.train.max_minutes and began + 60 * recipe.train.max_minutes
    with ExitStack() as held:
        if place is not None:
            job = _train_as_one_rank(recipe, only, place, held, StopRequest(deadline))
        elif not (job := _plan(recipe, only, held)).done:
            launch(job, deadline)
        if not only and (place is None or place.rank == 0):
            export_run(job.student.folder)
    return job


def _plan(recipe: Recipe, only: Any, held: ExitStack) -> Job:
    held.enter_context(claim(Path(recipe.run_dir)))
    (Path(recipe.run_dir) / STOPPED).unlink(missing_ok=True)
    job = plan_job(recipe)
    return replace(job, only=only, done=job.stage_one is None if only == "teacher" else job.done)


def _train_as_one_rank(recipe: Recipe, only: Any, place: Place, held: ExitStack, stop: StopRequest) -> Job:
    def plan_or_refuse() -> Job | InputError:
        try:
            return _plan(recipe, only, held)
        except InputError as error:
            return error

    device = join(place, recipe.parallel.device)
    if isinstance(job := on_rank_zero(plan_or_refuse), InputError):
        raise job
    if not job.done:
        from ..training.loop import run_job  # imports DeepSpeed

        try:
            run_job(job, device, stop)
        except Stopped:
            on_rank_zero((job.student.folder / STOPPED).touch)
            if place.rank:
                sys.exit(0)  # rank 0 speaks for all
            raise
    dist.destroy_process_group()
    return job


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
        "teacher": "the reverse model, a run of its own",
    }
    say(f"\n{'Already finished' if job.done else 'Finished'} at step {run.last_step:,}. In {folder}:")
    for name, meaning in places.items():
        if (run.folder / name).exists():
            say(f"  {name:14} {meaning}")
    say(f"Next, train for longer, or look at what the model read:\n  {shlex.join(longer)}")
    say(f"  {shlex.join([str(program), 'data', 'show', str(folder), '--step', '1'])}")
