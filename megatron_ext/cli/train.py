"""Runs `foresight train`, `submit` and `study`: a recipe or a study, on this machine or through Slurm."""

import os
import shlex
import sys
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.processes import die_with
from megatron_ext.eval.benchmarks.callback import EvaluationCallback
from megatron_ext.eval.testbeds.metrics import TestbedCallback
from megatron_ext.slurm.site import load_site
from megatron_ext.slurm.submit import submit_recipe, submit_study

from ..config.recipe import LENGTHS, not_a_llama
from ..jobs.job import Job
from ..jobs.phases import train_job
from ..jobs.recipes import load_recipe
from ..jobs.study import load_study, train_study
from ..jobs.teacher import needs_teacher
from ..launch.local import LocalRanks
from ..launch.world import given_rank
from ..monitoring.progress import say, warn
from ..objectives.chosen import predictor_of
from ..objectives.registry import chosen_objectives
from ..planning.estimate import Estimator
from ..planning.hardware import local_hardware
from ..planning.layouts import fit_to_this_machine
from ..runs.directory import RunDirectory
from ..training.loop import Callback


def train(arguments: Namespace) -> None:
    began = time.time()
    if place := given_rank(os.environ):
        die_with(os.getppid())
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if any(override.startswith("teacher.") for override in arguments.overrides) and not needs_teacher(recipe):
        warn("no objective reads a teacher, so the teacher's keys have no effect")
    recipe = fit_to_this_machine(recipe, place)
    with closing(LocalRanks()) as ranks:
        job = train_job(recipe, callbacks(arguments.evaluate_with), place or ranks, began, arguments.only)
    if not arguments.only and (place is None or place.rank == 0):
        _say_what_next(job, arguments)


def study(arguments: Namespace) -> None:
    if arguments.site or arguments.nodes:
        raise InputError("--site and --nodes go with --submit")
    began, estimator = time.time(), Estimator(local_hardware())
    loaded = load_study(arguments.recipe, arguments.overrides, lambda each: fit_to_this_machine(each, None, estimator))
    data = loaded.pending_data()
    missing = [(recipe, teacher) for recipe, teacher in loaded.runs if not loaded.is_finished(recipe)]
    say(f"{len(loaded.runs) - len(missing)} of the study's {len(loaded.runs)} runs are finished, teachers included")
    if arguments.dry_run:
        say("\n".join(f"to do: {recipe.run_dir}" for recipe, _ in missing) or "Nothing is missing.")
        return
    RunDirectory(loaded.base.run_dir).write_members(recipe.run_dir for recipe, _ in loaded.runs)
    for dataset in data:
        dataset.make()
    with closing(LocalRanks()) as ranks:
        failed = train_study(missing, lambda recipe: train_job(recipe, callbacks(), ranks, began))
    if failed:
        raise InputError(f"{len(failed)} of the study's runs failed: {', '.join(failed)}")
    report = shlex.join(["foresight", "report", loaded.base.run_dir, "--out", f"{loaded.base.run_dir}/report.html"])
    say(f"\nThe study is finished. To compare its runs:\n  {report}")


def callbacks(evaluation_script: Path | None = None) -> list[Callback]:
    """Return the evaluation callbacks, which the jobs package cannot import because they are in a higher layer."""
    return [TestbedCallback(), EvaluationCallback(evaluation_script)]


def _say_what_next(job: Job, arguments: Namespace) -> None:
    run, files = job.student, job.student.directory
    folder = files.path.relative_to(Path.cwd()) if files.path.is_relative_to(Path.cwd()) else files.path
    program = Path(sys.executable).with_name("foresight")
    program = program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else Path("foresight")
    kept = [each for each in arguments.overrides if not each.startswith(tuple(f"train.{key}" for key in LENGTHS))]
    longer = [str(program), "train", arguments.recipe, *kept, f"train.steps={2 * run.last_step or 100}"]
    places = {
        files.export: "the model: AutoModelForCausalLM and AutoTokenizer load this folder",
        files.metrics: "every step's losses",
        files.checkpoints: "what a longer run resumes from",
        files.scores: "its scores",
        files.teacher.path: "the reverse model, a run of its own",
    }
    say(f"\n{'Already finished' if job.done else 'Finished'} at step {run.last_step:,}. In {folder}:")
    for path, meaning in places.items():
        if path.exists():
            say(f"  {path.name:14} {meaning}")
    if reason := not_a_llama(run.recipe.objectives, run.recipe.model.frozen):
        say(f"It has no export: {reason}.")
    verb, use = "sample from", ["generate", folder, "--prompt", "def ", "--max-new-tokens", 50, "--temperature", 0.8]
    decodes = not reason or predictor_of(chosen_objectives(run.recipe.objectives, run.recipe.plugins))
    if run.recipe.data.testbed or not decodes:  # a testbed's tokens are not text
        verb, use = "analyse", ["analyse", folder]
    say(f"Next, train for longer, {verb} it, draw its curves, or look at what it read:\n  {shlex.join(longer)}")
    for words in (use, ["report", folder, "--out", folder / "report.html"], ["data", "show", folder, "--step", 1]):
        say(f"  {shlex.join(map(str, [program, *words]))}")


def submit(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    recipe = site.fit(load_recipe(arguments.recipe, arguments.overrides), arguments.nodes)
    submit_recipe(site, recipe, arguments.dry_run)


def submit_a_study(arguments: Namespace) -> None:
    site = load_site(arguments.site)
    study = load_study(arguments.recipe, arguments.overrides, lambda recipe: site.fit(recipe, arguments.nodes))
    submit_study(site, study, arguments.dry_run)
