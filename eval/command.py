"""`foresight eval`."""

import json
import logging
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock
from tabulate import tabulate

from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum
from megatron_ext.checkpoint.store import folder_name
from megatron_ext.checkpoint.waiting import EVAL, SCORE, mark_evaluated, waiting
from megatron_ext.config.loading import parse_section, read_resolved
from megatron_ext.config.recipe import Evaluation
from megatron_ext.training.job import claim
from megatron_ext.training.tracking import catch_up

from .backends import devices_for, language_model, precision_on
from .harness import run_harness
from .models import Model
from .problems import PROBLEM_SETS
from .sampling import GENERATIONS, judge, sample
from .sandbox import Sandbox
from .scores import Score
from .tasks import Benchmark, load_benchmarks, sampled_names

VLLM_TURN = 1024  # samples; it batches them itself
AUTO_TURN = 64


def evaluate(arguments: Namespace) -> None:
    given = {key: value for key in Evaluation.model_fields if (value := getattr(arguments, key, None)) is not None}
    if any("=" not in each for each in given.get("data", ())):
        raise InputError("--data looks like arc_easy=FILE, or gsm8k:train=FILE")
    given |= {"data": dict(each.split("=", 1) for each in given["data"])} if "data" in given else {}
    if not (arguments.models or arguments.fetch):
        raise InputError("name a MODEL: a run, a checkpoint, a Hugging Face folder or a hub name")
    if arguments.waiting:
        for run in arguments.models:
            _evaluate_waiting(Path(run), given)
        return
    if not given.get("tasks"):
        raise InputError("--tasks is missing; name the harness's tasks, or the suite fsp or nextlat")
    settings, models = parse_section(Evaluation, given), [Model.named(name) for name in arguments.models]
    if arguments.fetch:
        print(f"The data of {', '.join(each.name for each in load_benchmarks(settings))} is at hand.")
        return
    if arguments.out is None and (homeless := [model.name for model in models if model.run is None]):
        raise InputError(f"--out is missing, and {homeless[0]} has no run to keep its results in")
    benchmarks = prepare(settings)
    _show([score for model in models for score in evaluate_model(model, benchmarks, settings, arguments.out)])


def prepare(settings: Evaluation) -> list[Benchmark]:
    """Every refusal comes here, before any model is loaded."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    if code := [name for name in sampled_names(settings) if name in PROBLEM_SETS and PROBLEM_SETS[name].program]:
        if not settings.allow_code:
            raise InputError(
                f"{code[0]} runs code that the model writes, in a sandbox; to allow that, add --allow-code "
                "(in a recipe, evaluation.allow_code)"
            )
        Sandbox(settings.code_seconds).check()
    return load_benchmarks(settings)


def evaluate_model(
    model: Model, benchmarks: list[Benchmark], settings: Evaluation, out: Path | None
) -> Iterator[Score]:
    step = model.checkpoint.record.step if model.checkpoint else None
    at_home = model.run / EVAL / folder_name(step or 0) if model.run else None
    label = f"{model.run.name}-{folder_name(step or 0)}" if model.run else Path(model.name).resolve().name
    home = out / _plain(label) if out else at_home
    assert home is not None
    devices = devices_for(settings)
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        held.enter_context(filelock.FileLock(home / ".lock"))

        @cache
        def lm() -> Any:
            return held.enter_context(language_model(held.enter_context(model.exported(home)), settings))

        for benchmark in benchmarks:
            for temperature in (settings.temperatures or [0.8]) if benchmark.problems else [0.0]:
                # More problems or more samples add to the samples that there are.
                shared, whole = _choices(benchmark, settings, temperature, precision_on(devices))
                folder = home / _name(benchmark, model, whole)
                if (folder / SCORE).exists():
                    print(f"{benchmark.name} is already done for {model.name}, in {folder}", flush=True)
                    score = Score.read(folder / SCORE)
                else:
                    if benchmark.problems:
                        file = home / _name(benchmark, model, shared) / GENERATIONS
                        batch = settings.batch_size if isinstance(settings.batch_size, int) else AUTO_TURN
                        turn = VLLM_TURN if settings.backend == "vllm" else batch * len(devices)
                        sample(lm(), benchmark, settings, temperature, file, turn)
                        score = judge(benchmark, settings, temperature, file)
                    else:
                        score = run_harness(lm(), model.name, benchmark, settings, folder)
                    about = {"model": model.name, "weights": model.weights, "step": step, "settings": whole}
                    (score := score.model_copy(update=about)).write(folder)
                if out and at_home and os.access(model.run or "", os.W_OK):
                    score.write(at_home / folder.name)  # where a report looks for it
                yield score


def _choices(
    benchmark: Benchmark, settings: Evaluation, temperature: float, precision: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that decide a sample, and those that decide the score."""
    shared = {"harness": version("lm_eval"), "backend": settings.backend, "precision": precision}
    choices: dict[str, Any] = {"num_fewshot": settings.num_fewshot, **shared}
    if not benchmark.problems:
        return choices, choices | {"limit": settings.limit, "max_new_tokens": settings.max_new_tokens}
    choices |= {"temperature": temperature, "max_new_tokens": settings.max_new_tokens, "seed": settings.seed}
    seconds = {"code_seconds": settings.code_seconds} if benchmark.problems.program else {}
    return choices, choices | {"limit": settings.limit, "samples": settings.samples_at(temperature), **seconds}


def _name(benchmark: Benchmark, model: Model, choices: dict[str, Any]) -> str:
    key = checksum(json.dumps([model.weights, benchmark.fingerprint, choices]).encode())
    return f"{_plain(benchmark.name)}-{key[:12]}"


def _plain(name: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", name)


def _evaluate_waiting(run: Path, given: dict[str, Any]) -> None:
    if others := set(given) - {"device", "batch_size"}:
        raise InputError(
            f"--waiting takes its settings from the run's recipe; leave out --{min(others).replace('_', '-')}"
        )
    if run.is_file():  # the recipe that a submission pinned
        run = Path((recipe := read_resolved(run)).run_dir)
    elif (run / "recipe.yaml").exists():
        recipe = read_resolved(run / "recipe.yaml").model_copy(update={"run_dir": str(run.resolve())})
    else:
        raise InputError(f"--waiting: {run} is no run")
    if not recipe.evaluation.tasks:
        raise InputError(f"--waiting: the recipe of {run} has no evaluation.tasks; evaluate it with --tasks instead")
    settings = parse_section(Evaluation, recipe.evaluation.model_dump() | given)
    benchmarks = prepare(settings) if waiting(run, recipe.evaluation) else []
    while benchmarks and (checkpoints := waiting(run, recipe.evaluation)):
        _show(list(evaluate_model(Model.named(str(checkpoints[0].folder)), benchmarks, settings, None)))
        mark_evaluated(checkpoints[0], recipe.evaluation)
    print(f"No checkpoint of {run} waits any more.")
    if recipe.wandb.project:
        with suppress(InputError), claim(run):  # while the run trains, it sends the scores itself
            catch_up(recipe)


def _show(scores: list[Score]) -> None:
    rows = []
    for score in scores:
        task = score.task + (f", T = {score.settings['temperature']:g}" if "temperature" in score.settings else "")
        shown = [key for key in score.metrics if not key.startswith("pass@") or key in ("pass@1", score.headline)]
        rows += [(score.model, task, key, score.metrics[key]) for key in shown]
    print(tabulate(rows, ["model", "task", "metric", "value"], floatfmt=".4f", disable_numparse=[0, 1, 2]), flush=True)
