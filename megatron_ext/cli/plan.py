"""Runs `foresight plan` and `foresight rehearse`, which lay a job out on the requested GPUs and describe it."""

import json
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from tabulate import tabulate

from data_pipeline.errors import InputError

from ..config.layout import PipelineLayout
from ..config.recipe import Recipe
from ..jobs.job import check_before_data
from ..jobs.recipes import load_base, load_recipe, load_tree
from ..jobs.study import load_study
from ..monitoring.progress import in_bytes
from ..planning.estimate import Estimate, Estimator
from ..planning.hardware import Hardware, load_hardware, wire_bytes
from ..planning.job_spec import JobSpec
from ..planning.layouts import LAYOUT_KEYS, best_layout, ranked_layouts
from ..planning.rehearsal import Rehearsal
from ..planning.timeline import group_name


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
    beside = "".join(f", of which {cost.of_encoder(name):.3g} the {name}'s" for name in cost.encoders)
    length = f"{job.steps:,} steps, {job.tokens:,} tokens" if job.steps is not None else None
    if length and job.recipe.branch_from:
        length += (
            f" after step {job.first_step:,}" if job.first_step else "; with its parent's, which is not trained yet"
        )
    rows = {
        "parameters": f"{counts['backbone']:,} in the backbone{heads}",
        "a step": f"{train.global_batch:,} rows of {job.seq_len:,} tokens, from {job.model.vocab_size:,}",
        "length": length or "unknown until the data is made, so its time is left out",
        "FLOPs a token": f"{cost.total:.4g}{beside}",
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
        held = [_spans([each[stage] for stage in stages]) for each in (split.student, *split.encoders.values())]
        sizes = map(in_bytes, [*vars(rank).values(), rank.total])
        rows.append([number, *held, f"{loads[number] / sum(loads):.0%}", *sizes])
    headings = [
        "pp rank",
        "layers",
        *(f"{name}'s" for name in split.encoders),
        "work",
        *vars(estimate.ranks[0]),
        "memory",
    ]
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


def rehearse(arguments: Namespace) -> None:
    estimator = Estimator(load_hardware(arguments.gpu).with_memory(arguments.gpu_gb))
    job = job_for(load_recipe(arguments.recipe, arguments.overrides), arguments, estimator)
    estimator(job)  # refuses an objective that cannot be traced
    if arguments.json:
        print(json.dumps(_figures(Rehearsal.of(job, estimator.hardware), estimator), indent=2))
        return
    print(describe_basis(estimator.hardware, job.recipe))
    for title, phase in job.phases().items():
        print(f"\n{title}: {describe_layout(phase.recipe)}, {phase.micro_batches} micro-batches\n", flush=True)
        _print_figures(_figures(Rehearsal.of(phase, estimator.hardware), estimator), estimator)


def _figures(rehearsal: Rehearsal, estimator: Estimator) -> dict[str, Any]:
    job, seconds = rehearsal.job, rehearsal.seconds()
    ranks = []
    for trace in rehearsal.ranks:
        collectives = [
            {
                "kind": each.kind,
                "group": group_name(each.ranks, job.recipe.parallel),
                "group_size": len(each.ranks),
                "dtype": each.dtype,
                "bytes": each.bytes,
                "bytes_sent": round(wire_bytes(each.kind, each.bytes, len(each.ranks))) * (each.kind != "recv"),
                "overlapped": each.compute_beside > 0,
            }
            for each in trace.collectives
        ]
        ranks.append({"rank": trace.rank, "peak_memory_gb": trace.peak_bytes / 1e9, "collectives": collectives})
    layout = job.recipe.parallel.model_dump(include={"dp", "tp", "pp", "zero", "schedule", "sequence"})
    whole_rows = sum(rehearsal.seconds(whole_rows=True).values())
    return {
        "estimate": True,
        "gpu": estimator.hardware.name,
        "attention": estimator.hardware.attention_kernel(job.recipe.speed.attention),
        "layout": layout | {"micro_batch": job.recipe.train.micro_batch, "recompute": job.recipe.speed.recompute},
        "tokens_per_second_per_gpu": job.tokens_per_second_per_gpu(sum(seconds.values())),
        "at_one_document_a_row": job.tokens_per_second_per_gpu(whole_rows),
        "peak_memory_gb": max(trace.peak_bytes for trace in rehearsal.ranks) / 1e9,
        "planned_memory_gb": estimator(job).peak_bytes / 1e9,
        "step_seconds": sum(seconds.values()),
        "seconds": seconds,
        "ranks": ranks,
    }


def _print_figures(figures: dict[str, Any], estimator: Estimator) -> None:
    for rank in figures["ranks"]:
        calls = Counter(tuple(each.values()) for each in rank["collectives"])
        rows = [
            (count, kind, f"{group}, of {size}", dtype, in_bytes(whole), "yes" if overlapped else "no")
            for (kind, group, size, dtype, whole, _, overlapped), count in calls.items()
        ]
        sent = in_bytes(sum(each["bytes_sent"] for each in rank["collectives"]))
        print(f"Rank {rank['rank']} sends {sent} in a step, and peaks at {rank['peak_memory_gb']:.1f} GB.\n")
        if rows:
            print(tabulate(rows, ["calls", "collective", "group", "type", "size", "compute beside it"]), end="\n\n")
    print_step_time(figures["seconds"])
    verdict = "fits" if 1e9 * figures["peak_memory_gb"] <= estimator.hardware.usable_bytes else "does NOT fit"
    print(
        f"\nEstimated: {figures['tokens_per_second_per_gpu']:,.0f} tokens a second for each GPU on web text, and "
        f"{figures['at_one_document_a_row']:,.0f} at one document a row.\n"
        f"Estimated peak: {figures['peak_memory_gb']:.1f} GB, which {verdict} {estimator.hardware.memory_gb:g} GB. "
        f"The planner has {figures['planned_memory_gb']:.1f} GB."
    )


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
