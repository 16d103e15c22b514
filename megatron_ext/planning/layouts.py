"""The layouts in which a job can use a number of GPUs, and the choice among them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import product
from operator import attrgetter
from typing import Any

from data_pipeline.errors import InputError

from ..config.checks import check_recipe, check_row_length, check_tensor_split
from ..config.recipe import Recipe
from .blueprint import Blueprint
from .estimate import Estimate, Estimator

MAX_PP = 16
RECOMPUTE = ("none", "selective", "layer")
LAYOUT_KEYS = ("tp", "pp", "zero", "sequence", "schedule", "split", "recompute")
CLOSE = 0.01  # estimates within this share of the fastest count as equal, and the simplest of those is taken


def open_keys(blueprint: Blueprint) -> list[str]:
    """List the layout's keys that the recipe does not set."""
    recipe = blueprint.recipe
    return [key for key in LAYOUT_KEYS if key not in recipe.parallel.model_fields_set | recipe.speed.model_fields_set]


def ranked_layouts(blueprint: Blueprint, gpus: int, estimator: Estimator, vary: Collection[str]) -> list[Estimate]:
    """List the layouts over the keys `vary`, fastest first, each with the least recomputation that fits."""
    fits = []
    for candidate in _possible(blueprint, gpus, estimator.hardware.gpus_per_node, vary):
        for recompute in RECOMPUTE if "recompute" in vary else [blueprint.recipe.speed.recompute]:
            estimate = estimator(candidate.changed(speed={"recompute": recompute}))
            if estimate.peak_bytes <= estimator.hardware.usable_bytes:
                fits.append(estimate)
                break
    return sorted(fits, key=lambda fit: fit.step_seconds)


def best_layout(blueprint: Blueprint, gpus: int, estimator: Estimator) -> Blueprint:
    """Keep what the recipe sets, and choose the rest. If nothing fits the memory, take what needs the least."""
    vary = open_keys(blueprint)
    candidates = list(_possible(blueprint, gpus, estimator.hardware.gpus_per_node, vary))
    if not candidates:
        layout, rows = blueprint.recipe.parallel, blueprint.recipe.train.global_batch
        given = [f"parallel.{key}={getattr(layout, key)}" for key in ("tp", "pp", "zero") if key not in vary]
        raise InputError(
            f"parallel: no layout{' with ' * bool(given)}{', '.join(given)} divides {gpus} GPUs, the model and "
            f"train.global_batch ({rows}); change one of those"
        )
    if fits := ranked_layouts(blueprint, gpus, estimator, vary):
        close = [fit.blueprint for fit in fits if fit.step_seconds <= (1 + CLOSE) * fits[0].step_seconds]
        return min(close, key=lambda each: attrgetter("pp", "tp", "zero")(each.recipe.parallel))
    least = {"recompute": "layer"} if "recompute" in vary else {}
    return min((each.changed(speed=least) for each in candidates), key=lambda each: estimator(each).peak_bytes)


def on_gpus(recipe: Recipe, gpus: int, estimator: Estimator, may_leave_some: bool = False) -> Recipe:
    """Give a recipe its best layout for `gpus` or, where none divides them and that is allowed, for a few less."""
    blueprint = Blueprint.of(recipe)
    for count in range(gpus, 1, -1) if may_leave_some else ():
        with suppress(InputError):
            return best_layout(blueprint, count, estimator).recipe
    return best_layout(blueprint, 1 if may_leave_some else gpus, estimator).recipe


def _possible(blueprint: Blueprint, gpus: int, node: int, vary: Collection[str]) -> Iterator[Blueprint]:
    layout, train = blueprint.recipe.parallel, blueprint.recipe.train
    options: dict[str, Any] = {
        "pp": range(1, MAX_PP + 1),
        "tp": [tp for tp in range(1, node + 1) if node % tp == 0 or gpus <= node],
        "schedule": ("1f1b", "dualpipev"),
        "zero": (1, 2, 3),
    }
    for values in product(*(each if key in vary else [getattr(layout, key)] for key, each in options.items())):
        keys = dict(zip(options, values, strict=True))
        dp, spare = divmod(gpus, keys["tp"] * keys["pp"])
        pointless = (keys["pp"] == 1 and keys["schedule"] != "1f1b" and "schedule" in vary) or (
            dp == 1 and keys["zero"] > 1 and "zero" in vary
        )
        if spare or pointless or train.global_batch % dp:
            continue
        micro_batch = max(size for size in range(1, train.micro_batch + 1) if train.global_batch // dp % size == 0)
        if "sequence" in vary:
            keys["sequence"] = keys["tp"] > 1 and micro_batch * blueprint.seq_len % keys["tp"] == 0
        keys |= {"dp": dp, "split": None if "split" in vary else layout.split}
        candidate = blueprint.changed(parallel=keys, train={"micro_batch": micro_batch})
        try:
            check_recipe(candidate.recipe)
            check_row_length(candidate.recipe, blueprint.seq_len)
            check_tensor_split(blueprint.teacher or blueprint.model, keys["tp"])
        except InputError:
            continue
        yield candidate
