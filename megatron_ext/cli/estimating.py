"""Lays a job out on the requested GPUs and describes it, for `foresight plan` and `foresight rehearse`."""

from argparse import Namespace

from tabulate import tabulate

from ..config.recipe import Recipe
from ..jobs.job import check_before_data
from ..planning.estimate import Estimator
from ..planning.hardware import Hardware
from ..planning.job_spec import JobSpec
from ..planning.layouts import best_layout


def job_for(recipe: Recipe, arguments: Namespace, estimator: Estimator) -> JobSpec:
    """Lay the job out as `submit --nodes` would for `--gpus`, and otherwise as the recipe says."""
    job = JobSpec.of(recipe, None, arguments.vocab_size, arguments.seq_len)
    if arguments.gpus or recipe.parallel.dp is None:
        job = best_layout(job, arguments.gpus or recipe.parallel.ranks, estimator)
    check_before_data(job.recipe)
    return job


def describe_layout(recipe: Recipe) -> str:
    layout = recipe.parallel
    extras = [f"ZeRO-{layout.zero}", *["DualPipeV"] * layout.pipeline.v_shaped, f"recompute {recipe.speed.recompute}"]
    return f"dp {layout.replicas} x tp {layout.tp} x pp {layout.pp}, {', '.join(extras)}"


def describe_basis(hardware: Hardware, recipe: Recipe) -> str:
    kernel = hardware.attention_kernel(recipe.speed.attention)
    hint = "" if kernel == "flash2" else "; without it, set speed.attention=varlen"
    basis = f"Every time and memory figure is an estimate, from the {hardware.name} table."
    return f"{basis} Attention is priced as FlashAttention {kernel[-1]}{hint}."


def print_step_time(seconds: dict[str, float]) -> None:
    step = sum(seconds.values())
    parts = [(part.replace("_", " "), time) for part, time in seconds.items() if time > 0]
    rows = [(part, f"{time:.4f}", f"{time / step:.1%}") for part, time in [*parts, ("the step", step)]]
    print(tabulate(rows, ["part", "seconds", "share"], disable_numparse=True))
