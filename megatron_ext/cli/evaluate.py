"""Runs `foresight eval`."""

from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from data_pipeline.errors import InputError
from data_pipeline.hugging_face import CONFIG
from megatron_ext.eval.benchmarks.scoring import evaluate_model, evaluate_waiting, prepare
from megatron_ext.eval.benchmarks.tasks import load_benchmarks
from megatron_ext.eval.models import Model
from megatron_ext.eval.scores import Score

from ..checkpoint.store import Checkpoint
from ..config.recipe import Evaluation, Recipe
from ..config.section import parse_section
from ..monitoring.progress import warn
from ..runs.directory import RunDirectory
from .checks import evaluation_keys


def evaluate(arguments: Namespace) -> None:
    given, names = evaluation_keys(arguments), [each for name in arguments.models for each in _runs_of(name)]
    if arguments.waiting:
        for name in names:
            for scores in evaluate_waiting(_waiting_recipe(Path(name)), given):
                _show(scores)
            print(f"No checkpoint of {name} waits any more.")
        return
    settings, models = parse_section(Evaluation, given), [Model.named(name) for name in names]
    if arguments.fetch:
        print(f"The data of {', '.join(each.name for each in load_benchmarks(settings))} is at hand.")
        return
    if arguments.out is None and (without_run := [model.name for model in models if model.run is None]):
        raise InputError(f"--out is missing, and {without_run[0]} has no run to keep its results in")
    benchmarks = prepare(settings)
    _show([score for model in models for score in evaluate_model(model, benchmarks, settings, arguments.out)])


def _runs_of(name: str) -> list[str]:
    """Return the finished runs of a study, or any other model as it was named."""
    is_model = not Path(name).is_dir() or Path(name, CONFIG).exists()
    if is_model or not (members := RunDirectory(name).members()):
        return [name]
    finished = [run for run in members if run.checkpoint_folders() and Checkpoint.latest(run.path).finished]
    if not finished:
        raise InputError(f"no run of the study {name} has finished")
    if len(finished) < len(members):
        warn(f"{len(members) - len(finished)} of the {len(members)} runs of {name} have not finished, and are left out")
    return [str(run.path) for run in finished]


def _waiting_recipe(path: Path) -> Recipe:
    if path.is_file():  # the recipe that a submission pinned
        recipe = RunDirectory(path.parent).recipe()
    elif RunDirectory(path).exists:
        recipe = RunDirectory(path).recipe().model_copy(update={"run_dir": str(path.resolve())})
    else:
        raise InputError(f"--waiting: {path} is no run")
    if not recipe.evaluation.tasks:
        raise InputError(f"--waiting: the recipe of {path} has no evaluation.tasks; evaluate it with --tasks instead")
    return recipe


def _show(scores: list[Score]) -> None:
    rows = []
    for score in scores:
        task = score.task + (f", T = {score.settings['temperature']:g}" if "temperature" in score.settings else "")
        shown = [key for key in score.metrics if not key.startswith("pass@") or key in ("pass@1", score.headline)]
        rows += [(score.model, task, key, score.metrics[key]) for key in shown]
        if score.cut:
            warn(score.caution)
            rows.append((score.model, task, "prompts cut", score.cut))
    print(tabulate(rows, ["model", "task", "metric", "value"], floatfmt=".4f", disable_numparse=[0, 1, 2]), flush=True)
