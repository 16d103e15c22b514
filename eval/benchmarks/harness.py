"""Runs one benchmark through lm-evaluation-harness, and keeps the harness's own result files."""

import math
from pathlib import Path
from typing import Any

import lm_eval.evaluator
import numpy as np
from lm_eval.loggers import EvaluationTracker
from lm_eval.loggers.utils import get_commit_from_path
from lm_eval.tasks import TaskManager

from data_pipeline.errors import InputError
from megatron_ext.config.recipe import Evaluation

from ..scores import Items, Score
from .tasks import Benchmark

HEADLINES = ("acc_norm", "acc", "exact_match", "word_perplexity")  # the first that a task has


def run_harness(lm: Any, model: str, benchmark: Benchmark, settings: Evaluation, folder: Path) -> Score:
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
    tracker.save_results_aggregated(results, samples)
    for task, its_samples in samples.items():
        tracker.save_results_samples(task, its_samples)
    return benchmark.score(metrics=metrics, headline=headline, items=items)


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
