"""Runs `foresight rehearse`."""

import json
from argparse import Namespace
from collections import Counter
from typing import Any

from tabulate import tabulate

from ..jobs.recipes import load_recipe
from ..monitoring.progress import in_bytes
from ..planning.estimate import Estimator
from ..planning.hardware import load_hardware, wire_bytes
from ..planning.rehearsal import Rehearsal
from ..planning.timeline import group_name
from .estimating import describe_basis, describe_layout, job_for, print_step_time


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
