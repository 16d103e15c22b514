"""Scores a model on benchmarks, and keeps each score so that it is computed once."""

import json
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import lm_eval.evaluator
import numpy as np
from lm_eval.loggers import EvaluationTracker
from lm_eval.loggers.utils import get_commit_from_path
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from data_pipeline.errors import InputError
from data_pipeline.locks import locked
from data_pipeline.manifest import checksum
from megatron_ext.checkpoint.store import SCORE, mark_evaluated, waiting
from megatron_ext.config.recipe import Evaluation, Recipe
from megatron_ext.config.section import parse_section
from megatron_ext.monitoring.wandb import catch_up
from megatron_ext.runs.directory import RunDirectory

from ..models import Model
from ..scores import Items, Score
from .backends import devices_for, language_model, precision_on
from .problems import PROBLEM_SETS
from .sampling import GENERATIONS, judge, sample
from .sandbox import Sandbox
from .tasks import Benchmark, load_benchmarks, sampled_names

VLLM_CHUNK_SIZE = 1024  # samples; vLLM, or a server, batches them itself
AUTO_CHUNK_SIZE = 64
HARNESS_NEW_TOKENS = 256
# Part of a score's settings, and raised when a release mends what could move a result, so that none is reused.
REVISION = 2
HEADLINES = ("acc_norm", "acc", "exact_match", "word_perplexity")  # the first that a task has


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
        stack.enter_context(locked(home / ".lock"))

        @cache
        def lm() -> Any:
            return stack.enter_context(language_model(stack.enter_context(model.exported(home)), settings))

        for benchmark in benchmarks:
            for temperature in (settings.temperatures or [0.8]) if benchmark.problems else [0.0]:
                # More problems or more samples extend the saved samples.
                shared, whole = _choices(benchmark, settings, temperature, precision_on(devices))
                folder = home / _name(benchmark, model, whole := whole | {"revision": REVISION})
                if (folder / SCORE).exists():
                    print(f"{benchmark.name} is already done for {model.name}, in {folder}", flush=True)
                    score = Score.read(folder / SCORE)
                else:
                    if benchmark.problems:
                        sound = model.checkpoint and not settings.max_new_tokens  # then earlier samples still hold
                        revision = {} if sound else {"revision": REVISION}
                        file = home / _name(benchmark, model, shared | revision) / GENERATIONS
                        batch = settings.batch_size if isinstance(settings.batch_size, int) else AUTO_CHUNK_SIZE
                        chunk_size = (
                            VLLM_CHUNK_SIZE
                            if settings.backend == "vllm" or settings.served_by
                            else batch * len(devices)
                        )
                        cut = sample(lm(), benchmark, settings, temperature, file, chunk_size)
                        score = judge(benchmark, settings, temperature, file).model_copy(update={"cut": cut})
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
    if settings.served_by:  # by its hash, since a URL or a command may hold a secret
        shared |= {"backend": "server", "precision": "the server's", "server": checksum(settings.served_by.encode())}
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


def run_harness(lm: Any, model: str, benchmark: Benchmark, settings: Evaluation, folder: Path) -> Score:
    """Run one benchmark through lm-evaluation-harness, and keep the harness's own result files."""
    # The harness's version calls git, which complains outside a repository.
    lm_eval.evaluator.get_git_commit_hash = lambda: get_commit_from_path(Path.cwd())
    tracker = EvaluationTracker(output_path=str(folder / "results.json"))
    try:
        results = lm_eval.evaluator.simple_evaluate(
            lm,
            {"pretrained": model},
            [benchmark.task],
            limit=settings.limit,
            batch_size=settings.batch_size,
            gen_kwargs={"max_gen_toks": settings.max_new_tokens} if settings.max_new_tokens else None,
            bootstrap_iters=1000,
            task_manager=TaskManager(include_defaults=False),
            evaluation_tracker=tracker,
        )
    except AssertionError as error:
        if "max tokens to generate" not in str(error):
            raise
        raise InputError(f"--max-new-tokens: {error} Set it lower.") from None
    samples, metrics = results.pop("samples"), {}
    for key, value in results["results"][benchmark.name].items():
        if "," in key and "_stderr" not in key and isinstance(value, int | float):
            metrics[key.removesuffix(",none")] = value if math.isfinite(value) else None
    if not metrics:  # a group that aggregates nothing
        metrics = {
            f"{task}/{key.removesuffix(',none')}": value
            for task, figures in results["results"].items()
            for key, value in figures.items()
            if "," in key and "_stderr" not in key and isinstance(value, float)
        }
    headline = next((key for name in HEADLINES for key in metrics if key.split(",")[0] == name), next(iter(metrics)))
    items = _items([each for task in sorted(samples) for each in samples[task]], headline, metrics[headline])
    requests = {(task, each["doc_id"]): each["arguments"] for task in samples for each in samples[task]}
    cut = sum(any(_is_cut(lm, request) for request in each) for each in requests.values())
    tracker.save_results_aggregated(results, samples)
    for task, its_samples in samples.items():
        tracker.save_results_samples(task, its_samples)
    return benchmark.score(metrics=metrics, headline=headline, items=items, cut=cut)


def _is_cut(lm: Any, request: tuple[Any, ...]) -> bool:
    """Say whether a request loses its start. It is a context, and a continuation or the options for making one."""
    if len(request) < 2:  # a whole text, which is scored in windows
        return False
    if isinstance(request[1], str):
        return len(lm.tok_encode(request[0] + request[1])) > lm.max_length + 1
    new_tokens = normalize_gen_kwargs(request[1], HARNESS_NEW_TOKENS)["max_gen_toks"]
    return bool(len(lm.tok_encode(request[0])) > lm.max_length - new_tokens)


def _items(samples: list[dict[str, Any]], headline: str, value: float | None) -> Items | None:
    """Return the per-document values, or None for a metric, such as BLEU, that they do not add up to."""
    metric, _, chosen_filter = headline.partition(",")
    values = [each.get(metric) for each in samples if each["filter"] == (chosen_filter or "none")]
    try:
        if metric.endswith("perplexity") and isinstance(values[0], tuple):
            sums, weights = zip(*values, strict=True)
            items = Items(kind="perplexity", values=list(sums), weights=list(weights))
        else:
            items = Items(kind="perplexity" if metric == "perplexity" else "mean", values=list(map(float, values)))  # type: ignore[arg-type]
    except (TypeError, ValueError, IndexError):
        return None
    return items if value is not None and math.isclose(items.over(np.ones(len(values))), value, rel_tol=1e-6) else None
