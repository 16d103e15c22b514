"""Runs `foresight plan`."""

from argparse import Namespace
from pathlib import Path

from tabulate import tabulate

from data_pipeline.errors import InputError

from ..config.layout import PipelineLayout
from ..config.loading import load_tree
from ..config.recipe import Recipe
from ..jobs.recipes import load_base
from ..jobs.study import load_study
from ..monitoring.progress import in_bytes
from ..planning.estimate import Estimate, Estimator
from ..planning.hardware import Hardware, load_hardware
from ..planning.job_spec import JobSpec
from ..planning.layouts import LAYOUT_KEYS, ranked_layouts
from .estimating import describe_basis, describe_layout, job_for, print_step_time


def plan(arguments: Namespace) -> None:
    if (arguments.mfu or 0) > 100:
        raise InputError("--mfu is a percentage, so 100 at most")
    hardware = load_hardware(arguments.gpu).with_memory(arguments.gpu_gb)
    estimator = Estimator(hardware := hardware.scaled_to(arguments.tflops or hardware.peak_tflops))
    job = job_for(load_base(arguments.recipe, arguments.overrides), arguments, estimator)
    print(describe_basis(hardware, job.recipe), end="\n\n")
    if "sweep" in load_tree(arguments.recipe, arguments.overrides):
        hours = _print_study(job, arguments, estimator)
    else:
        hours = 0
        for title, phase in job.phases().items():
            print(f"{title}\n")
            hours += (spent := _gpu_hours(estimator(phase), hardware, arguments.mfu))
            _print_sizes(phase, spent)
            _print_ranks(estimator(phase), hardware)
    gpus = job.recipe.parallel.ranks
    at_mfu = f" at {arguments.mfu}% of {hardware.peak_tflops:g} TFLOP/s" if arguments.mfu else ""
    print(f"In all: {hours:,.0f} GPU-hours{at_mfu}, or {hours / gpus / 24:,.1f} days on {gpus} GPUs\n")
    if arguments.layouts > 0:
        _print_layouts(job, gpus, estimator, arguments.layouts)


def _gpu_hours(estimate: Estimate, hardware: Hardware, mfu_percent: int | None) -> float:
    if mfu_percent is None:
        return estimate.gpu_hours
    flops = estimate.job.cost.total * (estimate.job.tokens or 0)
    return flops / (hardware.peak_tflops * 1e10 * mfu_percent) / 3600


def _print_study(base: JobSpec, arguments: Namespace, estimator: Estimator) -> float:
    """Print a line for each run and each shared teacher, and return their total GPU-hours."""
    study = load_study(arguments.recipe, arguments.overrides, lambda each: job_for(each, arguments, estimator).recipe)
    rows, total = [], 0.0
    for recipe, teacher in study.runs:
        job = JobSpec.of(recipe, teacher, base.model.vocab_size, base.seq_len, base.dataset_rows)
        estimate = estimator(job)
        total += (hours := _gpu_hours(estimate, estimator.hardware, arguments.mfu))
        name, speed = Path(recipe.run_dir).relative_to(study.base.run_dir), estimate.tokens_per_second_per_gpu
        cost = f"{hours:,.2f}" if job.steps is not None else "unknown until the data is made"
        rows.append((name, describe_layout(recipe), _verdict(estimate, estimator.hardware), f"{speed:,.0f}", cost))
    print(tabulate(rows, ["run", "layout", "memory", "tokens/s/GPU", "GPU-hours"], disable_numparse=True), end="\n\n")
    return total


def _print_sizes(job: JobSpec, hours: float) -> None:
    cost, counts, train = job.cost, job.parameters, job.recipe.train
    heads = f", and {counts['objectives']:,} in the objectives" if counts["objectives"] else ""
    teacher = f", of which {cost.teacher_layers * cost.teacher_layer:.3g} the teacher's" if cost.teacher_layers else ""
    length = f"{job.steps:,} steps, {job.tokens:,} tokens" if job.steps is not None else None
    rows = {
        "parameters": f"{counts['backbone']:,} in the backbone{heads}",
        "a step": f"{train.global_batch:,} rows of {job.seq_len:,} tokens, from {job.model.vocab_size:,}",
        "length": length or "unknown until the data is made, so its time is left out",
        "FLOPs a token": f"{cost.total:.4g}{teacher}",
        "GPU-hours": f"{hours:,.1f}",
        "a checkpoint": f"{in_bytes(job.checkpoint_bytes)}; up to {job.checkpoints_kept} at a time",
    }
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True), end="\n\n")


def _print_ranks(estimate: Estimate, hardware: Hardware) -> None:
    job, layout = estimate.job, estimate.job.recipe.parallel
    split = job.cost.split(layout.pipeline, layout.split)
    loads, rows = job.cost.by_rank(split, layout.pipeline), []
    for number, rank in enumerate(estimate.ranks):
        stages = PipelineLayout(number, layout.pp, layout.pipeline.v_shaped).ours
        held = [_spans([each[stage] for stage in stages]) for each in (split.student, split.teacher)]
        sizes = map(in_bytes, [*vars(rank).values(), rank.total])
        rows.append([number, *held, f"{loads[number] / sum(loads):.0%}", *sizes])
    headings = ["pp rank", "layers", "teacher's", "work", *vars(estimate.ranks[0]), "memory"]
    print(tabulate(rows, headings, disable_numparse=True), end="\n\n")
    print_step_time(estimate.seconds)
    speed = f"{estimate.tokens_per_second_per_gpu:,.0f} tokens a second for each GPU"
    print(f"\n{describe_layout(job.recipe)}: {_verdict(estimate, hardware)}, and makes {speed}.\n")


def _print_layouts(job: JobSpec, gpus: int, estimator: Estimator, most: int) -> None:
    fits, memory = ranked_layouts(job, gpus, estimator, LAYOUT_KEYS), estimator.hardware.memory_gb
    if not fits:
        print(f"No layout fits {gpus} GPUs of {memory:g} GB; try more --gpus, or a smaller train.micro_batch.")
        return
    print(f"The fastest layouts that fit {gpus} GPUs of {memory:g} GB:\n")
    rows = []
    for fit in fits[:most]:
        traffic = sum(time for part, time in fit.seconds.items() if part.endswith("traffic"))
        shares = [f"{time / fit.step_seconds:.0%}" for time in (traffic, fit.seconds["bubble"])]
        speed = f"{fit.tokens_per_second_per_gpu:,.0f}"
        rows.append((_overrides(fit.job.recipe, job.recipe), in_bytes(fit.peak_bytes), speed, *shares))
    print(tabulate(rows, ["keys", "memory", "tokens/s/GPU", "traffic", "bubble"], disable_numparse=True))


def _verdict(estimate: Estimate, hardware: Hardware) -> str:
    fits = "fits" if estimate.peak_bytes <= hardware.usable_bytes else "does NOT fit"
    return f"{in_bytes(estimate.peak_bytes)} {fits} {hardware.memory_gb:g} GB"


def _spans(ranges: list[range]) -> str:
    return ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges if each) or "-"


def _overrides(recipe: Recipe, given: Recipe) -> str:
    """Return the overrides that turn `given` into `recipe`."""
    layout = recipe.parallel
    keys = [f"parallel.{key}={getattr(layout, key)}" for key in ("dp", "tp", "pp", "zero")]
    keys += [f"parallel.sequence={str(layout.sequence).lower()}"] * (layout.tp > 1)
    keys += [f"parallel.schedule={layout.schedule}"] * (layout.pipeline.v_shaped or given.parallel.pipeline.v_shaped)
    keys += ["parallel.split=null"] * (given.parallel.split is not None)
    keys += [f"train.micro_batch={recipe.train.micro_batch}"] * (recipe.train.micro_batch != given.train.micro_batch)
    return " ".join([*keys, f"speed.recompute={recipe.speed.recompute}"])
