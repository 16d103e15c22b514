"""`foresight train`."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError
from data_pipeline.processes import die_with

from ..checkpoint.export import export_run
from ..config.loading import load_recipe
from ..config.recipe import Recipe
from ..parallel.mesh import on_rank_zero
from ..training.job import Job, check_before_data, claim, plan_job
from ..training.launch import launch
from ..training.progress import say
from ..training.world import Place, fit_to_world, given_place, join


def train(arguments: Namespace) -> None:
    if place := given_place(os.environ):
        die_with(os.getppid())
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    recipe = fit_to_world(recipe, place.size if place else None, torch.cuda.device_count())
    check_before_data(recipe)
    with ExitStack() as held:
        if place is not None:
            job = _train_as_one_rank(recipe, place, held)
        elif not (job := _plan(recipe, held)).done:
            launch(job)
        if place is None or place.rank == 0:
            export_run(job.student.folder)
            _say_what_next(job, arguments)


def _plan(recipe: Recipe, held: ExitStack) -> Job:
    held.enter_context(claim(Path(recipe.run_dir)))
    return plan_job(recipe)


def _train_as_one_rank(recipe: Recipe, place: Place, held: ExitStack) -> Job:
    def plan_or_refuse() -> Job | InputError:
        try:
            return _plan(recipe, held)
        except InputError as error:
            return error

    device = join(place, recipe.parallel.device)
    if isinstance(job := on_rank_zero(plan_or_refuse), InputError):
        raise job
    if not job.done:
        from ..training.loop import run_job  # imports DeepSpeed

        run_job(job, device)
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
