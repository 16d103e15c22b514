"""Scores a model on benchmarks, and keeps each score so that it is computed once."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock

from data_pipeline.errors import InputError
from data_pipeline.manifest import checksum
from megatron_ext.checkpoint.waiting import SCORE, mark_evaluated, waiting
from megatron_ext.config.recipe import Evaluation, Recipe
from megatron_ext.config.section import parse_section
from megatron_ext.monitoring.wandb import catch_up
from megatron_ext.runs.directory import RunDirectory

from ..models import Model
from ..scores import Score
from .backends import devices_for, language_model, precision_on
from .harness import run_harness
from .problems import PROBLEM_SETS
from .sampling import GENERATIONS, judge, sample
from .sandbox import Sandbox
from .tasks import Benchmark, load_benchmarks, sampled_names

VLLM_CHUNK_SIZE = 1024  # samples; vLLM batches them itself
AUTO_CHUNK_SIZE = 64


def prepare(settings: Evaluation) -> list[Benchmark]:
    """Load the benchmarks. Bad settings are all refused here, before any model is loaded."""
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
    name = model.checkpoint.run.checkpoint(step or 0).name if model.checkpoint else ""
    in_run = model.run.scores / name if model.run else None
    label = f"{model.run.path.name}-{name}" if model.run else Path(model.name).resolve().name
    home = out / _safe_name(label) if out else in_run
    assert home is not None
    devices = devices_for(settings)
    home.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(filelock.FileLock(home / ".lock"))

        @cache
        def lm() -> Any:
            return stack.enter_context(language_model(stack.enter_context(model.exported(home)), settings))

        for benchmark in benchmarks:
            for temperature in (settings.temperatures or [0.8]) if benchmark.problems else [0.0]:
                # More problems or more samples extend the saved samples.
                shared, whole = _choices(benchmark, settings, temperature, precision_on(devices))
                folder = home / _name(benchmark, model, whole)
                if (folder / SCORE).exists():
                    print(f"{benchmark.name} is already done for {model.name}, in {folder}", flush=True)
                    score = Score.read(folder / SCORE)
                else:
                    if benchmark.problems:
                        file = home / _name(benchmark, model, shared) / GENERATIONS
                        batch = settings.batch_size if isinstance(settings.batch_size, int) else AUTO_CHUNK_SIZE
                        chunk_size = VLLM_CHUNK_SIZE if settings.backend == "vllm" else batch * len(devices)
                        sample(lm(), benchmark, settings, temperature, file, chunk_size)
                        score = judge(benchmark, settings, temperature, file)
                    else:
                        score = run_harness(lm(), model.name, benchmark, settings, folder)
                    about = {"model": model.name, "weights": model.weights, "step": step, "settings": whole}
                    (score := score.model_copy(update=about)).write(folder)
                if out and in_run and model.run and os.access(model.run.path, os.W_OK):
                    score.write(in_run / folder.name)  # where a report looks for it
                yield score


def _choices(
    benchmark: Benchmark, settings: Evaluation, temperature: float, precision: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that determine a sample, and those that determine the score."""
    shared = {"harness": version("lm_eval"), "backend": settings.backend, "precision": precision}
    choices: dict[str, Any] = {"num_fewshot": settings.num_fewshot, **shared}
    if not benchmark.problems:
        return choices, choices | {"limit": settings.limit, "max_new_tokens": settings.max_new_tokens}
    choices |= {"temperature": temperature, "max_new_tokens": settings.max_new_tokens, "seed": settings.seed}
    seconds = {"code_seconds": settings.code_seconds} if benchmark.problems.program else {}
    return choices, choices | {"limit": settings.limit, "samples": settings.samples_at(temperature), **seconds}


def _name(benchmark: Benchmark, model: Model, choices: dict[str, Any]) -> str:
    key = checksum(json.dumps([model.weights, benchmark.fingerprint, choices]).encode())
    return f"{_safe_name(benchmark.name)}-{key[:12]}"


def _safe_name(name: str) -> str:
    return re.sub(r"[^\w.+-]|^\.", "_", name)


def evaluate_waiting(recipe: Recipe, changes: dict[str, Any]) -> Iterator[list[Score]]:
    """Evaluate each checkpoint that the recipe chose, and yield its scores."""
    run, settings = RunDirectory(recipe.run_dir), parse_section(Evaluation, recipe.evaluation.model_dump() | changes)
    benchmarks = prepare(settings) if waiting(run, recipe.evaluation) else []
    while benchmarks and (checkpoints := waiting(run, recipe.evaluation)):
        yield list(evaluate_model(Model.named(str(checkpoints[0].folder)), benchmarks, settings, None))
        mark_evaluated(checkpoints[0], recipe.evaluation)
    if recipe.wandb.project:
        with suppress(InputError), run.claim():  # while the run trains, it sends the scores itself
            catch_up(recipe)
