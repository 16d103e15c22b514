"""`foresight plan`."""

from argparse import Namespace

from tabulate import tabulate

from data_pipeline.errors import InputError

from ..config.checks import check_recipe
from ..config.loading import load_base
from ..config.recipe import Parallel, Recipe
from ..parallel.stages import Route
from ..planning.blueprint import Blueprint
from ..planning.layouts import busy_share, fitting_layouts
from ..planning.memory import MemoryModel, usable
from ..training.job import check_before_data, teacher_path
from ..training.progress import in_bytes


def plan(arguments: Namespace) -> None:
    if arguments.utilisation > 100:
        raise InputError("--utilisation is a percentage, so 100 at most")
    recipe = load_base(arguments.recipe, arguments.overrides)
    gpus = arguments.gpus or recipe.parallel.ranks
    check_before_data(recipe := _on_gpus(recipe, gpus))
    student = Blueprint.of(recipe, None, arguments.vocab_size, arguments.seq_len)
    stages = {"The model": student}
    if student.teacher and not teacher_path(recipe):
        stages = {"Stage 1, the reverse model": student.stage_one(), "Stage 2, the student": student}

    memories, hours = {title: MemoryModel(blueprint) for title, blueprint in stages.items()}, 0.0
    for title, blueprint in stages.items():
        print(f"{title}\n")
        hours += _say_sizes(blueprint, arguments.tflops * arguments.utilisation / 100)
        _say_ranks(memories[title], arguments.gpu_gb)
    rate = f"{arguments.utilisation}% of {arguments.tflops} TFLOP/s"
    print(f"In all: {hours:,.0f} GPU-hours at {rate}, or {hours / gpus / 24:,.1f} days on {gpus} GPUs\n")

    if arguments.layouts > 0:
        _say_layouts(list(memories.values())[-1], gpus, arguments)


def _say_layouts(memory: MemoryModel, gpus: int, arguments: Namespace) -> None:
    fits = fitting_layouts(memory, gpus, arguments.gpu_gb)
    if not fits:
        print(f"No layout fits {gpus} GPUs of {arguments.gpu_gb} GB; try more --gpus, or a smaller train.micro_batch.")
        return
    print(
        f"Layouts that fit {gpus} GPUs of {arguments.gpu_gb} GB. Useful time leaves out traffic, which grows with tp.\n"
    )
    rows = [
        (_keys(fit.layout, fit.recompute), in_bytes(fit.memory), f"{fit.busy:.0%}") for fit in fits[: arguments.layouts]
    ]
    print(tabulate(rows, ["keys", "memory", "useful time"]))


def _on_gpus(recipe: Recipe, gpus: int) -> Recipe:
    """The recipe's own layout, with as many replicas as fill the GPUs, if that works."""
    layout = recipe.parallel
    dp, rest = divmod(gpus, layout.tp * layout.pp)
    if rest or not dp:
        return recipe
    resized = recipe.model_copy(update={"parallel": layout.model_copy(update={"dp": dp})})
    try:
        check_recipe(resized)
    except InputError:
        return recipe
    return resized


def _say_sizes(blueprint: Blueprint, tflops: float) -> float:
    """Returns the GPU-hours."""
    cost, counts, train = blueprint.cost, blueprint.parameters, blueprint.recipe.train
    hours = cost.total * (blueprint.tokens or 0) / (tflops * 1e12) / 3600
    heads = f", and {counts['objectives']:,} in the objectives" if counts["objectives"] else ""
    teacher = f", of which {cost.teacher_layers * cost.teacher_layer:.3g} the teacher's" if cost.teacher_layers else ""
    length = f"{blueprint.steps:,} steps, {blueprint.tokens:,} tokens" if blueprint.steps is not None else None
    rows = {
        "parameters": f"{counts['backbone']:,} in the backbone{heads}",
        "a step": f"{train.global_batch:,} rows of {blueprint.seq_len:,} tokens, from {blueprint.model.vocab_size:,}",
        "length": length or "unknown until the data is made, so its time is left out",
        "FLOPs a token": f"{cost.total:.4g}{teacher}",
        "GPU-hours": f"{hours:,.1f}",
        "a checkpoint": f"{in_bytes(blueprint.checkpoint_bytes)}; up to {blueprint.checkpoints_kept} at a time",
    }
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True), end="\n\n")
    return hours


def _say_ranks(memory: MemoryModel, gpu_gb: float) -> None:
    blueprint, layout = memory.blueprint, memory.blueprint.recipe.parallel
    split = blueprint.cost.split(layout.route, layout.split)
    loads, ranks, rows = blueprint.cost.by_rank(split, layout.route), memory.by_rank(layout), []
    for number, rank in enumerate(ranks):
        stages = Route(number, layout.pp, layout.route.folded).ours
        held = [_spans([each[stage] for stage in stages]) for each in (split.student, split.teacher)]
        rows.append(
            [number, *held, f"{loads[number] / sum(loads):.0%}", *map(in_bytes, [*vars(rank).values(), rank.total])]
        )
    print(tabulate(rows, ["pp rank", "layers", "teacher's", "work", *vars(ranks[0]), "memory"], disable_numparse=True))
    imbalance, bubble = busy_share(blueprint, layout)
    verdict = "fits" if max(rank.total for rank in ranks) <= usable(gpu_gb) else "does NOT fit"
    print(
        f"\ndp {layout.replicas} x tp {layout.tp} x pp {layout.pp} {verdict} {gpu_gb:g} GB. The busiest rank has "
        f"{imbalance:.2f}x the mean work, and the pipeline's bubble is {bubble:.0%}.\n"
    )


def _spans(ranges: list[range]) -> str:
    return ", ".join(f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges if each) or "-"


def _keys(layout: Parallel, recompute: str) -> str:
    sizes = " ".join(f"parallel.{key}={getattr(layout, key)}" for key in ("dp", "tp", "pp"))
    return f"{sizes}{' parallel.sequence=true' * layout.sequence} speed.recompute={recompute}"
