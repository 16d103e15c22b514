"""What `foresight plan` and `foresight rehearse` share: the job on the GPUs that were asked for."""

from argparse import Namespace
from typing import Any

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


def layout_of(recipe: Recipe) -> dict[str, Any]:
    keys = recipe.parallel.model_dump(include={"dp", "tp", "pp", "zero", "schedule", "sequence"})
    return keys | {"micro_batch": recipe.train.micro_batch, "recompute": recipe.speed.recompute}


def describe_layout(recipe: Recipe) -> str:
    layout = recipe.parallel
    extras = [f"ZeRO-{layout.zero}", *["DualPipeV"] * layout.pipeline.v_shaped, f"recompute {recipe.speed.recompute}"]
    return f"dp {layout.replicas} x tp {layout.tp} x pp {layout.pp}, {', '.join(extras)}"


def describe_basis(hardware: Hardware, recipe: Recipe) -> str:
    kernel = hardware.attention_kernel(recipe.speed.attention)
    return (
        f"Every time and memory figure is an estimate, from the {hardware.name} table. Attention is priced as "
        f"FlashAttention {kernel[-1]}" + "; without it, set speed.attention=varlen" * (kernel != "flash2") + "."
    )


def seconds_rows(seconds: dict[str, float]) -> list[tuple[str, str, str]]:
    step = sum(seconds.values())
    parts = [(part.replace("_", " "), time) for part, time in seconds.items() if time > 0]
    return [(part, f"{time:.4f}", f"{time / step:.1%}") for part, time in [*parts, ("the step", step)]]
