"""The layouts in which a recipe fits a number of GPUs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from data_pipeline.errors import InputError

from ..config.checks import check_recipe, check_tensor_split
from ..config.recipe import Parallel
from .blueprint import Blueprint
from .memory import MemoryModel, usable

MAX_TP, MAX_PP = 8, 16
RECOMPUTE_COST = {"none": 1.0, "selective": 1.0, "layer": 4 / 3}  # in matrix products


@dataclass(frozen=True)
class Fit:
    layout: Parallel
    recompute: str
    memory: int
    busy: float


def busy_share(blueprint: Blueprint, layout: Parallel) -> tuple[float, float]:
    """The busiest rank's work over the mean, and the share of a step that the pipeline's bubble takes."""
    cost, train, route = blueprint.cost, blueprint.recipe.train, layout.route
    loads = cost.by_rank(cost.split(route, layout.split), route)
    idle = (layout.pp - 1) * layout.pp / route.stages
    return max(loads) * layout.pp / sum(loads), idle / (
        idle + train.global_batch / (layout.replicas * train.micro_batch)
    )


def fitting_layouts(memory: MemoryModel, gpus: int, gpu_gb: float) -> list[Fit]:
    """Each with the least recomputation that fits. Those that waste the least come first; traffic is not counted."""
    fits = []
    for layout in _possible(memory.blueprint, gpus):
        imbalance, bubble = busy_share(memory.blueprint, layout)
        for recompute, cost in RECOMPUTE_COST.items():
            if (peak := max(rank.total for rank in memory.by_rank(layout, recompute))) <= usable(gpu_gb):
                fits.append(Fit(layout, recompute, peak, (1 - bubble) / imbalance / cost))
                break
    return sorted(fits, key=lambda fit: (-round(fit.busy, 2), fit.layout.tp))


def _possible(blueprint: Blueprint, gpus: int) -> Iterator[Parallel]:
    recipe = blueprint.recipe
    for tp, pp in product(range(1, MAX_TP + 1), range(1, MAX_PP + 1)):
        if gpus % (tp * pp) == 0:
            sequence = tp > 1 and recipe.train.micro_batch * blueprint.seq_len % tp == 0
            changes = {"dp": gpus // (tp * pp), "tp": tp, "pp": pp, "sequence": sequence, "split": None}
            layout = recipe.parallel.model_copy(update=changes)
            try:
                check_recipe(recipe.model_copy(update={"parallel": layout}))
                check_tensor_split(blueprint.teacher or blueprint.model, tp)
            except InputError:
                continue
            yield layout
