"""Rejects a mistyped key, a missing run or missing data before any heavy library is imported."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from data_pipeline.errors import InputError, about
from data_pipeline.hugging_face import ModelFolder
from data_pipeline.processes import die_with
from megatron_ext.eval.benchmarks.availability import SUITES, check_data_is_there

from ..config.recipe import Evaluation
from ..config.section import parse_section
from ..jobs.recipes import check_keys, load_tree
from ..runs.directory import RECORD, RunDirectory


def check_arguments(arguments: Namespace) -> None:
    if getattr(arguments, "recipe", None):
        recipe = check_keys(load_tree(arguments.recipe, arguments.overrides))
        if arguments.run == "train:train" and recipe.branch_from and not RunDirectory(recipe.run_dir).exists:
            with about("branch_from"):
                _check_run(Path(recipe.branch_from))
    if "source" in arguments:
        _check_run(arguments.source)
    for path in getattr(arguments, "runs", ()):
        if not path.is_dir():
            raise InputError(f"{path} is no run, study or folder of evaluations")
    for name in [] if getattr(arguments, "waiting", False) else getattr(arguments, "models", ()):
        _check_model(name)
    if "model" in arguments:
        _check_model(arguments.model)
    if "tasks" in arguments:
        _check_evaluation(arguments)


def evaluation_keys(arguments: Namespace) -> dict[str, Any]:
    given = {key: value for key in Evaluation.model_fields if (value := getattr(arguments, key, None)) is not None}
    if any("=" not in each for each in given.get("data", ())):
        raise InputError("--data looks like arc_easy=FILE, or gsm8k:train=FILE")
    return given | ({"data": dict(each.split("=", 1) for each in given["data"])} if "data" in given else {})


def _check_evaluation(arguments: Namespace) -> None:
    if arguments.parent:
        die_with(arguments.parent)
    given = evaluation_keys(arguments)
    if not (arguments.models or arguments.fetch):
        raise InputError("name a MODEL: a run, a checkpoint, a Hugging Face folder or a hub name")
    if arguments.waiting and (others := set(given) - set(Evaluation.MEANS)):
        raise InputError(f"--waiting takes the run's own settings; leave out --{min(others).replace('_', '-')}")
    if not (arguments.waiting or given.get("tasks")):
        raise InputError(f"--tasks is missing; name the harness's tasks, or the suite {' or '.join(SUITES)}")
    check_data_is_there(parse_section(Evaluation, given))


def _check_run(path: Path) -> None:
    if not ((path / RECORD).exists() or RunDirectory(path).checkpoint_folders()):
        raise InputError(f"{path} is neither a checkpoint nor a run that has one")


def _check_model(name: str) -> None:
    path = Path(name).expanduser()
    if RunDirectory(path).exists or (not path.exists() and path.parent.name and path.parent.is_dir()):
        _check_run(path)
    elif not path.exists():
        ModelFolder.locate(name)
